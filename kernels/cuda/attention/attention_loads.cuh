/* How attention's operands reach shared memory. The loader is a warp that has TMA fill the stages,
 * or in float32 a warpgroup that splits each value on its way there. A warpgroup fetches its own
 * tiles itself. */
#include "attention_products.cuh"

/* In each pair, the first operand gives the scores, and the second has the values' width. */
template <int which> constexpr int WIDTH = which ? FW_VALUE_WIDTH : FW_WIDTH;

template <int which>
FW_INLINE matrix operand_of(const fw_arguments *a, fw_u32 number, bool is_keys) {
    if (is_keys)
        return which ? values_of(a, number) : keys_of(a, number);
#if FW_PASS != FORWARD
    if (which)
        return gradients_of(a, number);
#endif
    return queries_of(a, number);
}

/* A warpgroup copies a tile in chunks of 8 values. `line_of` gives a row's address, and whether it
 * exists or is zeros. `await_room` is called before the first store. Half precision arrives later.
 */
template <int rows, int width, typename Lines, typename Wait>
FW_INLINE void copy_tile(fw_u32 to, Lines line_of, Wait await_room) {
    constexpr fw_u32 in_a_row = TILES_IN(width, 16) * 2, chunks = rows * in_a_row, at_once = 4;
    typedef FW_VECTOR_OF(f32, 4) vector;
    FW_UNROLL for (fw_u32 first = 0; first < chunks; first += at_once * WARPGROUP) {
        vector read[at_once][2] = {};
        fw_u32 places[at_once];
#define EACH_CHUNK                                                              \
    FW_UNROLL for (fw_u32 i = 0; i < at_once && first + i * WARPGROUP < chunks; \
                   i++) if (chunks % WARPGROUP == 0 ||                          \
                            first + i * WARPGROUP + THREAD % WARPGROUP < chunks)
        EACH_CHUNK {
            const fw_u32 number = first + i * WARPGROUP + THREAD % WARPGROUP;
            const fw_u32 row = number / in_a_row, chunk = number % in_a_row;
            bool exists;
            const stored *line = line_of((int)row, &exists);
            exists &= width % 16 == 0 || 8 * chunk < width;
            line += exists ? 8 * chunk : 0;
            places[i] = to + (chunk / 8 * rows + row) * FW_BOX_LINE_BYTES + (chunk ^ row) % 8 * 16;
            if (!IS_SPLIT)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(places[i]),
                             "l"(line), "r"(exists ? 16 : 0)
                             : "memory");
            FW_UNROLL for (int half = 0; IS_SPLIT && half < 2 && exists; half++) {
                read[i][half] = ((const vector *)line)[half];
            }
        }
        if (first == 0)
            await_room();
        if constexpr (IS_SPLIT) {
            EACH_CHUNK {
                fw_u32 pieces[3][4];
                FW_UNROLL for (int k = 0; k < 4; k++) {
                    const float *pair = read[i][k / 2].lanes + k % 2 * 2;
                    split_pair(pair[0], pair[1], &pieces[0][k], 4);
                }
                FW_UNROLL for (int p = 0; p < 3; p++) {
                    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(
                                     places[i] + p * PIECE_BYTES(rows, width)),
                                 "r"(pieces[p][0]), "r"(pieces[p][1]), "r"(pieces[p][2]),
                                 "r"(pieces[p][3])
                                 : "memory");
                }
            }
        }
    }
}

/* Into the L2 cache. */
template <int rows, int width, typename Lines> FW_INLINE void prefetch_tile(Lines line_of) {
    constexpr fw_u32 run = FW_BOX_LINE_BYTES / sizeof(stored), runs = TILES_IN(width, run);
    FW_ROLLED for (fw_u32 i = THREAD % WARPGROUP; i < rows * runs; i += WARPGROUP) {
        bool exists;
        const stored *line = line_of((int)(i / runs), &exists);
        asm volatile("prefetch.global.L2 [%0];" ::"l"(line + i % runs * run));
    }
}

template <int which> FW_INLINE auto own_lines(const fw_arguments *a, item own, int group) {
    return [=](int row, bool *exists) -> const stored * {
        const fw_place at = place_of_row(a, own, group * GROUP_ROWS + row);
        const matrix from = operand_of<which>(a, (fw_u32)at.matrix, BY_KEYS);
        *exists = has_row(a, own, group * GROUP_ROWS + row);
        return from.start + (fw_i64)at.row * from.pitch;
    };
}

#define SECOND_OWN_TILE TILE_BYTES(GROUP_ROWS, FW_WIDTH)

FW_INLINE void sync_group(int group) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(WARPGROUP) : "memory");
}

FW_INLINE void copy_own_tiles(const fw_arguments *a, item own, int group, fw_u32 to) {
    copy_tile<GROUP_ROWS, FW_WIDTH>(to, own_lines<0>(a, own, group), [] {});
    if (FW_PASS != FORWARD)
        copy_tile<GROUP_ROWS, FW_VALUE_WIDTH>(to + SECOND_OWN_TILE, own_lines<1>(a, own, group),
                                              [] {});
}

/* Returns their address. The next item's are then on their way: to the other buffer if there is
 * one, and otherwise to the L2 cache. */
FW_INLINE fw_u32 await_own_tiles(const fw_arguments *a, ring at, int group, item own, item next,
                                 int buffer, bool is_first) {
    const fw_u32 buffers = at.address + FW_OWN_OFFSET + group * FW_OWN_BUFFERS * FW_OWN_BYTES;
    if (FW_OWN_BUFFERS == 1 && !is_first)
        sync_group(group);
    if (FW_OWN_BUFFERS == 1 || is_first)
        copy_own_tiles(a, own, group, buffers);
    if (!IS_SPLIT)
        asm volatile("cp.async.wait_all;" ::: "memory");
    publish_to_tensor_cores();
    sync_group(group);
    if (is_item(a, next) && FW_OWN_BUFFERS > 1) {
        copy_own_tiles(a, next, group, buffers + (buffer ^ 1) * FW_OWN_BYTES);
    } else if (is_item(a, next)) {
        prefetch_tile<GROUP_ROWS, FW_WIDTH>(own_lines<0>(a, next, group));
        if (FW_PASS != FORWARD)
            prefetch_tile<GROUP_ROWS, FW_VALUE_WIDTH>(own_lines<1>(a, next, group));
    }
    return buffers + buffer * FW_OWN_BYTES;
}

/* The steps of an item that this block takes, and that the mask leaves. */
typedef struct walk {
    int next, end;
    int surveyed; /* the first of the steps that the bits stand for */
    fw_u32 live, rough;
} walk;

FW_INLINE walk walk_of(const fw_arguments *a, item own) {
    walk steps = {(int)(blockIdx.x % FW_SPLITS), BLOCKS * STEP_SHARING};
    if (FW_IS_CAUSAL && BY_KEYS)
        steps.next += (int)own.tile * TILE_M / FW_TILE_N * STEP_SHARING;
    else if (FW_IS_CAUSAL)
        steps.end = min(steps.end, (int)place_of_row(a, own, TILE_M - 1).row / FW_TILE_N + 1);
    return steps;
}

FW_INLINE fw_u32 next_note(const fw_arguments *a, item own, walk *steps) {
#if FW_HAS_MASK
    for (; !steps->live && steps->next < steps->end; steps->next += WARP * FW_SPLITS) {
        const int count = min(TILES_IN(steps->end - steps->next, FW_SPLITS), WARP);
        const fw_u32 spoiled = masks::spoiled_steps(a, own, steps->next, count);
        const masks::survey found = masks::survey_steps(a, own, steps->next, count);
        const fw_u32 all = ~0U >> (WARP - count);
        /* A finite mask leaves weights in a row that has nothing else. */
        const bool may_skip =
            FW_SKIPS && (!FW_MASK_IS_FAINT || found.live == all || masks::is_covered(a, own));
        *steps = {steps->next, steps->end, steps->next, may_skip ? found.live | spoiled : all,
                  found.rough};
    }
    if (!steps->live)
        return EMPTY;
    const int bit = __ffs((int)steps->live) - 1;
    steps->live &= steps->live - 1;
    return (steps->surveyed + bit * FW_SPLITS) << NOTE_FLAGS | (steps->rough >> bit & ROUGH);
#else
    steps->next += FW_SPLITS;
    return steps->next - FW_SPLITS < steps->end ? (steps->next - FW_SPLITS) << NOTE_FLAGS : EMPTY;
#endif
}

FW_INLINE fw_u32 streamed_matrix(item own, fw_u32 note) {
    return own.stack * FW_SHARING + matrix_in_stack(note);
}

template <int which> FW_INLINE auto streamed_lines(const fw_arguments *a, item own, fw_u32 note) {
    const matrix from = operand_of<which>(a, streamed_matrix(own, note), !BY_KEYS);
    return [=](int row, bool *exists) -> const stored * {
        *exists = FW_FILLS_BLOCKS || first_column(note) + row < COLUMNS;
        return from.start + (*exists ? first_column(note) + row : 0) * from.pitch;
    };
}

/* Calls `take` with the corner of each box of a stage, and its offset there. */
template <int which, typename Take>
FW_INLINE void each_box(const fw_arguments *a, item own, fw_u32 note, Take take) {
    const matrix from = operand_of<which>(a, streamed_matrix(own, note), !BY_KEYS);
    FW_UNROLL for (int column = 0; column < WIDTH<which>; column += BOX_COLUMNS) {
        take(stacked_corner{column, first_column(note), (int)from.digits[0], (int)from.digits[1]},
             column / BOX_COLUMNS * FW_TILE_N * FW_BOX_LINE_BYTES);
    }
}

/* Returns what finishes the copy, once the stage is free. A loader that splits has the terms in its
 * registers by then. Otherwise the stage's barrier waits for them. */
template <int which> FW_INLINE auto start_terms(const fw_arguments *a, item own, fw_u32 note) {
#if HAS_TERMS
    constexpr int threads = IS_SPLIT ? WARPGROUP : WARP, turns = TILES_IN(FW_TILE_N, threads);
    const float *terms =
        (which ? FW_CENTERS : FW_LOGSUMEXPS) + (fw_i64)streamed_matrix(own, note) * FW_QUERIES;
    const int first = first_column(note) + THREAD % threads;
    float held[turns] = {};
    FW_UNROLL for (int turn = 0; IS_SPLIT && turn < turns; turn++) {
        if (first + turn * threads < FW_QUERIES)
            held[turn] = terms[first + turn * threads];
    }
    return [=](ring at) {
        FW_UNROLL for (int turn = 0; turn < turns; turn++) {
            const int i = turn * threads + THREAD % threads, query = first + turn * threads;
            if (i < FW_TILE_N && IS_SPLIT)
                ((float *)(at.start + terms_offset(at)))[i] = held[turn];
            if (i < FW_TILE_N && !IS_SPLIT)
                asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(
                                 at.address + terms_offset(at) + 4 * i),
                             "l"(terms + min(query, FW_QUERIES - 1)),
                             "r"(query < FW_QUERIES ? 4 : 0)
                             : "memory");
        }
        if (!IS_SPLIT)
            asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(full_barrier(at))
                         : "memory");
    };
#else
    return [](ring) {};
#endif
}

template <int which>
FW_INLINE void fill_stage(const fw_arguments *a, const fw_encoded_map *maps, item own, fw_u32 note,
                          ring *at) {
    const auto copy_terms = start_terms<which>(a, own, note);
    const auto await_room = [&] {
        barrier_wait(empty_barrier(*at), at->parity ^ 1);
        if (THREAD % WARPGROUP == 0)
            *note_of(*at) = note;
        if (!(note & EMPTY))
            copy_terms(*at);
        __syncwarp();
    };
    if (note & EMPTY) {
        await_room();
        if (IS_SPLIT || THREAD % WARP == 0)
            barrier_arrive(full_barrier(*at));
    } else if constexpr (IS_SPLIT) {
        copy_tile<FW_TILE_N, WIDTH<which>>(stage_address(*at), streamed_lines<which>(a, own, note),
                                           await_room);
        publish_to_tensor_cores();
        barrier_arrive(full_barrier(*at));
    } else {
        await_room();
        if (is_elected()) {
            barrier_expect(full_barrier(*at), PIECE_BYTES(FW_TILE_N, WIDTH<which>));
            each_box<which>(a, own, note, [&](stacked_corner corner, int offset) {
                load_stacked_box(stage_address(*at) + offset, maps + which, corner,
                                 full_barrier(*at));
            });
        }
    }
    advance(at);
}

/* Into the L2 cache, which is safe even before the kernel ahead has ended. */
template <int which>
FW_INLINE void prefetch_stage(const fw_arguments *a, const fw_encoded_map *maps, item own,
                              fw_u32 note) {
    if constexpr (IS_SPLIT)
        prefetch_tile<FW_TILE_N, WIDTH<which>>(streamed_lines<which>(a, own, note));
    else if (is_elected())
        each_box<which>(a, own, note, [&](stacked_corner corner, int) {
            prefetch_stacked_box(maps + which, corner);
        });
}

/* Few queries, whose keys several blocks share, read a cache that the kernel ahead hardly touches.
 */
FW_INLINE void prepare_stream(const fw_arguments *a, const fw_encoded_map *maps) {
    if (!IS_SPLIT && THREAD % WARP < 2)
        prefetch_map(maps + THREAD % WARP);
    __syncwarp();
    const item own = first_item(a);
    const walk steps = walk_of(a, own);
    if (FW_SPLITS > 1 && is_item(a, own) && steps.next < steps.end) {
        prefetch_stage<0>(a, maps, own, steps.next << NOTE_FLAGS);
        prefetch_stage<1>(a, maps, own, steps.next << NOTE_FLAGS);
    }
}

FW_INLINE void stream_items(const fw_arguments *a, const fw_encoded_map *maps, ring at) {
    prepare_stream(a, maps);
    await_previous_kernel();
    FW_ROLLED for (item own = first_item(a); is_item(a, own); own = next_item(a, own)) {
        walk steps = walk_of(a, own);
        fw_u32 note = next_note(a, own, &steps);
        /* A query that is NaN spoils even a row that is masked whole. One step shows that. */
        if (FW_HAS_MASK && !BY_KEYS && note & EMPTY && blockIdx.x % FW_SPLITS == 0)
            note = ROUGH;
        if (note & EMPTY)
            fill_stage<0>(a, maps, own, EMPTY, &at);
        FW_ROLLED while (!(note & EMPTY)) {
            const fw_u32 next = next_note(a, own, &steps);
            /* Threads have few loads under way, and so could not hide the memory's latency. */
            if (IS_SPLIT)
                prefetch_stage<1>(a, maps, own, note);
            fill_stage<0>(a, maps, own, note | (next & EMPTY ? LAST : 0), &at);
            if (IS_SPLIT && !(next & EMPTY))
                prefetch_stage<0>(a, maps, own, next);
            fill_stage<1>(a, maps, own, note, &at);
            note = next;
        }
    }
}
