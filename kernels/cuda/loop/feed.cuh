/* How a loop hands its first state to the loop that follows it, while both run.
 *
 * The leader marks all its results as missing, and only then has the follower launched. That reads
 * each value until it is no longer the mark, so a step needs no fence and no flag. The leader's
 * blocks are all running by then and wait for no follower, so there is no deadlock; and if the
 * driver runs the two kernels one after the other, every value is there at once. */

#define MISSING 0xffffffffU /* a NaN, which no result is stored as */

FW_INLINE void admit_follower(const fw_arguments *a, fw_index first_sample) {
    const fw_index left = FW_ROWS - first_sample;
    const int count = (int)(left < FW_SAMPLES ? left : FW_SAMPLES) * FW_WIDTH;
    FW_ROLLED for (fw_index step = blockIdx.x % FW_BLOCKS; step < FW_STEPS; step += FW_BLOCKS) {
        for (int i = (int)threadIdx.x; i < count; i += THREADS)
            results_of(a, step, first_sample + i / FW_WIDTH)[i % FW_WIDTH] =
                __uint_as_float(MISSING);
    }
    __threadfence();
    __syncthreads();
    admit_next_kernel();
}

FW_INLINE void store_state(float *place, int state, float value) {
    const fw_u32 bits = __float_as_uint(value);
    if (FW_LEADS && state == 0)
        asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(place),
                     "r"(bits - (bits == MISSING)));
    else
        *place = value;
}

#if FW_IS_FED

enum { FED = FW_SAMPLES * PADDED_WIDTH, FED_EACH = (FED + THREADS - 1) / THREADS };

/* A thread's share of what its block needs for one step. */
typedef struct feed_share {
    fw_u32 bits[FED_EACH];
} feed_share;

FW_INLINE float weight_of_feed(const fw_arguments *a, int k, int gate, int unit) {
    return FW_WIDEN_FEED(FW_FEED_WEIGHTS[k * (fw_i64)FW_FEED_DEPTH_STRIDE +
                                         (gate * FW_WIDTH + unit) * (fw_i64)FW_FEED_UNIT_STRIDE]);
}

FW_INLINE feed_share fetch_feed(const fw_arguments *a, fw_index turn, fw_index first_sample) {
    const float *states =
        FW_FEED + ((fw_i64)step_in_turn(a, turn) * FW_ROWS + first_sample) * FW_STATES * FW_WIDTH;
    feed_share fetched = {};
    FW_EACH(i, FED_EACH) {
        const int place = i * THREADS + (int)threadIdx.x;
        const int sample = place / PADDED_WIDTH, k = place % PADDED_WIDTH;
        if (place < FED && k < FW_WIDTH && first_sample + sample < FW_ROWS)
            asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];"
                         : "=r"(fetched.bits[i])
                         : "l"(states + sample * FW_STATES * FW_WIDTH + k));
    }
    return fetched;
}

FW_INLINE bool is_incomplete(feed_share fetched) {
    fw_u32 highest = 0;
    FW_EACH(i, FED_EACH) highest = max(highest, fetched.bits[i]);
    return highest == MISSING;
}

FW_INLINE void stage_feed(const fw_arguments *a, fw_index turn, fw_index first_sample,
                          feed_share fetched, float *lines) {
    while (FW_FOLLOWS && is_incomplete(fetched))
        fetched = fetch_feed(a, turn, first_sample);
    FW_EACH(i, FED_EACH) {
        const int place = i * THREADS + (int)threadIdx.x;
        if (place < FED)
            lines[place] = FW_WIDEN_FEED(FW_NARROW_FEED(__uint_as_float(fetched.bits[i])));
    }
}

#else

FW_INLINE float weight_of_feed(const fw_arguments *a, int k, int gate, int unit) {
    return 0;
}

#endif
