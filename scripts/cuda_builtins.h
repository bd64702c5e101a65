/* What NVRTC knows by itself, declared so that clang-tidy can read a kernel as plain C++. */
#include <math.h>
#include <string.h>

#define __CUDACC__
#define __CUDA_ARCH__ 900
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) alignas(bytes)
#define asm(...)
#define volatile(...) ("")

extern const struct fw_dimensions { unsigned x, y; } threadIdx, blockIdx, gridDim;

template <typename T> T __shfl_sync(unsigned mask, T value, int lane, int width = 32);
template <typename T> T __shfl_xor_sync(unsigned mask, T value, int distance);
int __all_sync(unsigned mask, int holds);
template <typename T> T __ldg(const T *address);
template <typename T> T __shfl_up_sync(unsigned mask, T value, unsigned distance);
unsigned __match_any_sync(unsigned mask, int value);
int __any_sync(unsigned mask, int holds);
unsigned __ballot_sync(unsigned mask, int holds);
unsigned __reduce_or_sync(unsigned mask, unsigned value);
unsigned __byte_perm(unsigned low, unsigned high, unsigned selector);
template <typename T> T min(T a, T b);
template <typename T> T max(T a, T b);
size_t __cvta_generic_to_shared(const void *address);
__attribute__((const)) bool __isGlobal(const void *address);
unsigned __activemask();
void __syncwarp(unsigned mask = ~0U);
void __threadfence();
void __syncthreads();
int __syncthreads_or(int holds);
int __ffs(int bits);
int __popc(unsigned bits);
unsigned __umulhi(unsigned a, unsigned b);
float __int_as_float(int bits);
unsigned __float_as_uint(float value);
float __uint_as_float(unsigned bits);
float rsqrtf(float x);
double rsqrt(double x);
void sincospi(double x, double *sine, double *cosine);
