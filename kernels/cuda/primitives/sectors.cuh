/* Stores a product's rows where they start anywhere in a 32-byte sector. The L2 cache takes a part
 * of one many times more slowly, so a row's four threads trade values until each store fills one.
 */

/* Written out, since the compiler would make two stores of it. */
FW_INLINE void store_pair_if(int is_stored, float *place, const float *pair) {
    asm volatile(
        "{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(
            is_stored),
        "l"(place), "f"(pair[0]), "f"(pair[1]));
}

/* `values` are every other pair of a thread's sums, as in hopper.cuh. */
FW_INLINE void store_in_sectors(float *start, int columns, const float *values) {
    const int own = (int)(threadIdx.x % 4), into = (int)((fw_u64)start / 4 % 8),
              is_odd = FW_N % 2 ? into % 2 : 0;
    /* A late thread's pair lies in the next sector, and so waits for the next store. */
    const bool is_late = 2 * own - is_odd + into >= 8;
    const int first = 2 * own - is_odd - 8 * is_late, room = columns - 1 - first;
    float before[2] = {0, 0}, last = 0;
    FW_UNROLL for (int j = 0; j <= FW_TILE / 8; j++) {
        const float *held = values + 4 * min(j, FW_TILE / 8 - 1);
        const float sent = own == 3 ? values[4 * max(j - 1, 0) + 1] : held[1];
        const float received = FW_N % 2 ? __shfl_sync(~0U, sent, own + 3, 4) : 0;
        const float next[] = {is_odd ? received : held[0], is_odd ? held[0] : held[1]};
        const float pair[] = {is_late ? before[0] : next[0], is_late ? before[1] : next[1]};
        store_pair_if((j > 0 || first >= 0) && 8 * j < room, start + first + 8 * j, pair);
        last = 8 * j == room ? pair[0] : last;
        before[0] = next[0];
        before[1] = next[1];
    }
    if (FW_N % 2 && first == -1 && !is_late && columns > 0)
        start[0] = values[0];
    if (FW_N % 2 && room % 8 == 0 && columns > 0)
        start[columns - 1] = last;
}
