/* How the GEMV's work is cut into steps, and how its operands lie in shared memory.
 *
 * Four lanes share a line of weights, and a warp takes a group of eight lines at once. A run is the
 * part of K that those lanes load with a vector each, and a step has two runs. The left factor lies
 * run by run, with that run of every row together. */

#define THREAD ((int)threadIdx.x)
#define LANE (THREAD % WARP)
#define THREADS (FW_WARPS * WARP)
#define TILES_IN(count, size) (((count) + (size)-1) / (size))

typedef FW_EXPAND(fw_stored_, FW_FACTOR, ) factor;
#define FACTOR_BYTES ((int)sizeof(factor))
#define VECTOR_BYTES 16
#define RUN (4 * FW_WEIGHT_VECTOR)
#define RUN_BYTES (RUN * FACTOR_BYTES)
#define STEPS TILES_IN(FW_K, 2 * RUN)
#define TURNS TILES_IN(STEPS, FW_WARPS)
#define FILLS_STEPS (FW_K % (2 * RUN) == 0)

/* A partner's lines follow the product's own. */
#define LINES (FW_TILE_N << FW_IS_PAIRED)
#define GROUPS (LINES / 8)
#define WEIGHT_BYTES (GROUPS * 2 * WARP * VECTOR_BYTES)
#define LEFT_BYTES (2 * FW_MOST_M * RUN_BYTES)
#define STAGE_BYTES (WEIGHT_BYTES + (FW_COMPUTES_LEFT ? 0 : LEFT_BYTES))

#define EACH_RUN FW_UNROLL for (int run = 0; run < 2; run++)
#define EACH_GROUP FW_UNROLL for (int group = 0; group < GROUPS; group++)

/* Values are held as words, or the compiler would give each a register. */
template <int bytes> struct __align__(bytes < VECTOR_BYTES ? bytes : VECTOR_BYTES) packed {
    fw_u32 words[bytes / 4];
};
typedef packed<VECTOR_BYTES> weights;
/* A lane's part of a run, in the factors' dtype. */
typedef packed<FW_WEIGHT_VECTOR * FACTOR_BYTES> factors;

template <int count> FW_INLINE packed<count * FACTOR_BYTES> pack(const float *values) {
    packed<count * FACTOR_BYTES> made;
    FW_UNROLL for (int i = 0; i < count * FACTOR_BYTES / 4; i++) {
#if FW_IS_EXACT
        made.words[i] = __float_as_uint(values[i]);
#else
        made.words[i] = FW_EXPAND(fw_pack_, FW_FACTOR, )(values[2 * i], values[2 * i + 1]);
#endif
    }
    return made;
}

/* The byte plus 128 becomes the low bits of 2^23. */
FW_INLINE float float_of_int8(fw_u32 word, int byte) {
    return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7440 + byte)) -
           (0x1p23F + 128);
}

/* The copy arrives later. What does not exist becomes zeros. */
FW_INLINE void copy_vector(char *to, const void *from, bool exists) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                     (fw_u32)__cvta_generic_to_shared(to)),
                 "l"(from), "r"(exists ? VECTOR_BYTES : 0)
                 : "memory");
}

FW_INLINE void commit_copies(void) {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Until at most so many of the warp's committed groups of copies are under way. */
template <int pending> FW_INLINE void await_copies(void) {
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
    __syncwarp();
}

#define PREFETCH(phase, field, type, buffer, is_vector) \
    asm volatile("prefetch.global.L2 [%0];" ::"l"(a->buffer + offset_of_##field(a, at)));
