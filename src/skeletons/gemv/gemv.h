/* What the GEMV's files share. kernels/cuda/gemv/gemv.cuh explains the kernel. */
#ifndef FW_SKELETONS_GEMV_GEMV_H
#define FW_SKELETONS_GEMV_GEMV_H

#include "skeletons/gemm/shape.h"

/* A thread's vector of a left factor that is computed. */
enum { FW_PROLOGUE_VECTOR = 8 };

/* tiling.c */

typedef struct fw_gemv_tiling {
    int64_t n; /* columns of a tile; 0 if none fits */
    int64_t most_m, weight_vector;
    int64_t warps, stages, resident_blocks;
    int64_t prologue_lanes, prologue_vectors; /* for each row; and of each of those lanes */
    int64_t warp_bytes, left_offset, exchange_offset, shared_bytes;
} fw_gemv_tiling;

fw_gemv_tiling fw_tile_gemv(const fw_offer *offer);
/* In which a tile of `n` columns holds all that a product's epilogue reads, or 0 if it cannot. */
int64_t fw_gemv_pieces(const fw_group *product, int64_t n);

/* prologues.c */

/* Whether the right factor is likely to be converted in the kernel, before its program is known. */
bool fw_may_convert_weights(const fw_offer *offer);
bool fw_gemv_takes_prologue(const fw_offer *offer, int side, int *weight_bytes);
/* The load that reads the weights of a right factor's program, or -1. */
int fw_find_weights(const fw_program *program);

#endif
