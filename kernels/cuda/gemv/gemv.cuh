/* The GEMV: products of a few rows, which take the time that their weights need to come from
 * memory.
 *
 * A block has a few columns of one product, and its warps take the steps of K in turn. Each warp
 * copies its weights into a ring of stages of its own. It starts on that before the kernel ahead
 * has ended, and lets the next kernel start once it has asked for the last. So memory stays busy
 * while the kernels wait for each other. */

FW_INLINE int step_of(int turn) {
    return turn * FW_WARPS + THREAD / WARP;
}

FW_INLINE bool has_turn(int turn) {
    return turn < STEPS / FW_WARPS || step_of(turn) < STEPS;
}

/* Of the lane's vector. */
FW_INLINE int depth_of(int turn, int run) {
    return (2 * step_of(turn) + run) * RUN + LANE % 4 * FW_WEIGHT_VECTOR;
}

FW_INLINE char *stage_of(char *shared, int turn) {
    return shared + THREAD / WARP * FW_WARP_BYTES + (fw_u32)turn % FW_STAGES * STAGE_BYTES;
}

/* A lane copies the very weights that it will multiply. */
FW_INLINE char *own_vector(char *stage, int group, int run) {
    return stage + ((group * 2 + run) * WARP + LANE) * VECTOR_BYTES;
}

template <typename Product>
FW_INLINE void copy_weights(const fw_arguments *a, const Product *own, char *shared, int turn) {
    EACH_GROUP EACH_RUN {
        const int k = depth_of(turn, run);
        const bool exists = FILLS_STEPS || k < FW_K;
        copy_vector(own_vector(stage_of(shared, turn), group, run),
                    own->weights_at(a, group, exists ? k : 0), exists);
    }
}

FW_INLINE void copy_left(const fw_arguments *a, char *shared, int turn) {
#if !FW_COMPUTES_LEFT
    constexpr int in_a_run = RUN_BYTES / VECTOR_BYTES, count = LEFT_BYTES / VECTOR_BYTES;
    FW_UNROLL for (int first = 0; first < count; first += WARP) {
        const int number = first + LANE, line = number / in_a_run, row = line % FW_MOST_M;
        const int k = (2 * step_of(turn) + line / FW_MOST_M) * RUN +
                      number % in_a_run * (VECTOR_BYTES / FACTOR_BYTES);
        const bool exists = row < FW_M && (FILLS_STEPS || k < FW_K);
        if (number < count)
            copy_vector(stage_of(shared, turn) + WEIGHT_BYTES + number * VECTOR_BYTES,
                        FW_LEFT + (exists ? row * FW_LEFT_PITCH + k : 0), exists);
    }
#endif
}

template <typename Product>
FW_INLINE void multiply_step(const fw_arguments *a, const Product *own, char *shared, int turn,
                             sums *all) {
    char *stage = stage_of(shared, turn);
    const char *left = FW_COMPUTES_LEFT ? shared + FW_LEFT_OFFSET + step_of(turn) * LEFT_BYTES
                                        : stage + WEIGHT_BYTES;
    EACH_RUN {
        const auto right = [&](int group) {
            return own->convert(a, group, depth_of(turn, run),
                                *(const weights *)own_vector(stage, group, run));
        };
        add_run(a, run, left + run * FW_MOST_M * RUN_BYTES, right, all);
    }
}

template <typename Product>
FW_INLINE void start(const fw_arguments *a, Product *own, char *shared) {
    if (!FW_READS_EARLY)
        await_kernels_ahead();
    own->prefetch_operands(a);
#if FW_COMPUTES_LEFT
    prologue::prefetch(a);
#endif
    FW_UNROLL for (int turn = 0; turn < FW_STAGES; turn++) {
        if (has_turn(turn))
            copy_weights(a, own, shared, turn);
        commit_copies();
    }
    if (FW_STAGES == TURNS)
        admit_next_kernel();
    await_kernels_ahead();
    FW_UNROLL for (int turn = 0; turn < FW_STAGES; turn++) {
        if (has_turn(turn))
            copy_left(a, shared, turn);
    }
    own->load_operands(a);
#if FW_COMPUTES_LEFT
    prologue::compute(a, shared);
#else
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

template <typename Product>
FW_INLINE void take_tile(const fw_arguments *a, Product own, char *shared) {
    start(a, &own, shared);
    sums all = {};
    FW_ROLLED for (int turn = 0; turn < TURNS - FW_STAGES; turn++) {
        await_copies<FW_STAGES - 1>();
        multiply_step(a, &own, shared, turn, &all);
        __syncwarp();
        if (has_turn(turn + FW_STAGES)) {
            copy_weights(a, &own, shared, turn + FW_STAGES);
            copy_left(a, shared, turn + FW_STAGES);
        }
        commit_copies();
    }
    admit_next_kernel();
    FW_UNROLL for (int turn = TURNS - FW_STAGES; turn < TURNS; turn++) {
        await_copies<FW_STAGES - 1>();
        if (has_turn(turn))
            multiply_step(a, &own, shared, turn, &all);
        commit_copies();
    }
    /* Each warp leaves its sums where its ring was. They are added in the warps' order. */
    const auto sums_of = [=](int warp) { return (float(*)[LINES])(shared + warp * FW_WARP_BYTES); };
    __syncwarp();
    store_sums(&all, sums_of(THREAD / WARP));
    __syncthreads();
    own.finish(a, [=](int row, int line) {
        float sum = sums_of(0)[row][line];
        FW_UNROLL for (int warp = 1; warp < FW_WARPS; warp++) {
            sum += sums_of(warp)[row][line];
        }
        return sum;
    });
}

/* FW_PRODUCTS lists the products that share the left factor, each with its first tile and its last.
 */
extern "C" __global__ void __launch_bounds__(THREADS, FW_RESIDENT_BLOCKS)
    FW_KERNEL(const __grid_constant__ fw_arguments arguments) {
    extern __shared__ __attribute__((aligned(128))) char shared[];
#define TAKE(number, first, last) \
    if (blockIdx.x <= (last))     \
        return take_tile(&arguments, product##number::product((int)blockIdx.x - (first)), shared);
    FW_PRODUCTS(TAKE)
}
