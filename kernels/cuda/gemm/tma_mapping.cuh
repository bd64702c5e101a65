/* The TMA GEMM's mapping. Each multiplying warpgroup maps its rows of a stage where they lie, while
 * the tensor cores work on the stage before. A thread keeps to one chunk of channels. */

#define CHUNKS_IN_A_LINE (FW_BOX_LINE_BYTES / CHUNK_BYTES)
#define CHUNK_CHANNELS (TILE_K / CHUNKS_IN_A_LINE)

FW_INLINE void prefetch_channels(const fw_arguments *a, int first_step, int steps) {
    const int end = min((first_step + steps) * TILE_K, FW_K);
    FW_ROLLED for (int channel = first_step * TILE_K + THREAD * CHUNK_CHANNELS; channel < end;
                   channel += MULTIPLYING_THREADS * CHUNK_CHANNELS) {
        mapping::prefetch_channels(a, channel);
    }
}

/* It waits for the stage to be full. Channels past K stay zeros. */
FW_INLINE void map_stage(const fw_arguments *a, job own, int step, ring at, int group) {
    typedef FW_VECTOR_OF(f32, CHUNK_CHANNELS) floats;
    struct __align__(CHUNK_BYTES) chunk {
        FW_EXPAND(fw_stored_, FW_FACTOR, ) lanes[CHUNK_CHANNELS];
    };
    const int thread = THREAD % WARPGROUP, place = thread % CHUNKS_IN_A_LINE;
    const int channel = step * TILE_K + place * CHUNK_CHANNELS;
    const bool has_channels = FW_K % TILE_K == 0 || channel < FW_K;
    mapping::fw_tile tile;
    mapping::load_channels(a, has_channels ? channel : 0, &tile);
    barrier_wait(full_barrier(at), at.parity);
    FW_UNROLL for (int top = 0; top < GROUP_ROWS; top += WARPGROUP / CHUNKS_IN_A_LINE) {
        const int row = group * GROUP_ROWS + top + thread / CHUNKS_IN_A_LINE;
        if (!has_channels || (FW_LEFT_LINES < FW_TILE_M && row >= FW_LEFT_LINES))
            continue;
        chunk *const own_chunk =
            (chunk *)(at.start + at.stage * STAGE_BYTES + row * FW_BOX_LINE_BYTES) +
            (place ^ thread / CHUNKS_IN_A_LINE % 8);
        chunk held = *own_chunk;
        floats values;
        FW_EACH(lane, CHUNK_CHANNELS) {
            values.lanes[lane] = FW_EXPAND(fw_widen_, FW_FACTOR, )(held.lanes[lane]);
        }
        mapping::map(a, &tile, {(fw_index)min(own.row + row, FW_M - 1), (fw_index)channel},
                     values.lanes);
        FW_EACH(lane, CHUNK_CHANNELS) {
            const float value = values.lanes[lane];
            held.lanes[lane] = FW_EXPAND(fw_narrow_, FW_FACTOR, )(
                CHUNK_CHANNELS == 4 ? round_to_tf32(value) : value);
        }
        *own_chunk = held;
    }
    publish_to_tensor_cores();
    barrier_arrive(ready_barrier(at));
    barrier_wait(ready_barrier(at), at.parity);
}
