/* What attention's passes share: the way from a step's scores to its logits, and the stores. */

/* Removes the columns past the end, and those that a causal mask hides. */
FW_INLINE void mask_edges(const fw_arguments *a, item own, fw_u32 note, float *scores) {
    const int first = first_column(note), last = first + FW_TILE_N - 1;
    const int top = THREAD / WARP * 16;
    const bool is_crossed = BY_KEYS ? first < (int)place_of_row(a, own, top + 15).row
                                    : last > (int)place_of_row(a, own, top).row;
    if (!(FW_IS_CAUSAL && is_crossed) && (FW_FILLS_BLOCKS || last < COLUMNS))
        return;
    EACH_ROW {
        const int row = (int)place_of_row(a, own, row_in_tile(r)).row;
        const int low = row - first - FIRST_OF_PAIRS;
        const int high = (FW_IS_CAUSAL && !BY_KEYS ? min(row, COLUMNS - 1) : COLUMNS - 1) - first -
                         FIRST_OF_PAIRS;
        EACH_PAIR(FW_TILE_N) EACH_LANE {
            const bool is_before = FW_IS_CAUSAL && BY_KEYS && 8 * j + lane < low;
            const bool is_after = !(BY_KEYS && FW_FILLS_BLOCKS) && 8 * j + lane > high;
            if (is_before || is_after)
                scores[SLOT] = FW_HAS_SOFTMAX && !FW_HOOKS_SLOPES ? -FW_INFINITY : 0;
        }
    }
}

/* Waits for the scores, which have so many groups of products after them. Returns the factor that
 * makes logits of what it leaves: a plain step needs nothing else, and so is spared the hook. */
template <int pending>
FW_INLINE float await_logits(const fw_arguments *a, item own, fw_u32 note, float *scores) {
    const bool is_hooked = !FW_HAS_PLAIN_STEPS || (FW_HAS_MASK && note & ROUGH);
    hook::operands held;
    if (is_hooked)
        hook::load(a, own, note, &held);
    await_products<pending, SCORES>(scores);
    if (is_hooked)
        hook::apply(a, own, note, &held, scores, nullptr);
    mask_edges(a, own, note, scores);
    return is_hooked ? 1 : FW_SCALE;
}

FW_INLINE void store_pair(stored *place, float first, float second) {
    typedef struct __align__(2 * sizeof(stored)) {
        stored lanes[2];
    }
    pair;
    *(pair *)place = {FW_EXPAND(fw_narrow_, FW_DTYPE, )(first),
                      FW_EXPAND(fw_narrow_, FW_DTYPE, )(second)};
}

/* Stores one of a thread's rows, times a factor. In half precision, neighbours first trade pairs,
 * so that each store fills whole sectors. */
template <int width>
FW_INLINE void store_row(stored *line, bool exists, const float *sums, int r, float factor) {
    if constexpr (IS_SPLIT) {
        EACH_PAIR(width) {
            const float *own = sums + 4 * j + 2 * r;
            if (exists)
                store_pair(line + 8 * j + FIRST_OF_PAIRS, own[0] * factor, own[1] * factor);
        }
    } else {
        const bool is_odd = THREAD % 2;
        const int first = 8 * is_odd + THREAD / 2 % 2 * 4;
        fw_u64 runs[TILES_IN(width, 16)];
        FW_UNROLL for (int j = 0; 16 * j < width; j++) {
            const float *own = sums + 8 * j + 2 * r;
            const fw_u32 near = FW_EXPAND(fw_pack_, FW_FACTOR, )(own[0] * factor, own[1] * factor);
            const fw_u32 far = FW_EXPAND(fw_pack_, FW_FACTOR, )(own[4] * factor, own[5] * factor);
            const fw_u32 traded = __shfl_xor_sync(~0U, is_odd ? near : far, 1);
            runs[j] = (is_odd ? traded : near) | (fw_u64)(is_odd ? far : traded) << 32;
        }
        FW_UNROLL for (int j = 0; 16 * j < width && exists; j++) {
            if (16 * j + 8 < width || !is_odd)
                *(fw_u64 *)(line + first + 16 * j) = runs[j];
        }
    }
}

FW_INLINE stored *line_at(matrix of, fw_place at) {
    return of.start + (fw_i64)at.row * of.pitch;
}
