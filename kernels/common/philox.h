/* Philox4x32-10 (Salmon et al., 2011), and where in its stream an element's draw lies. */
#ifndef FW_PHILOX_H
#define FW_PHILOX_H

typedef struct fw_words {
    fw_u32 x, y, z, w;
} fw_words;

FW_INLINE fw_words fw_philox(fw_u64 key, fw_u64 counter_low, fw_u64 counter_high) {
    fw_words words = {(fw_u32)counter_low, (fw_u32)(counter_low >> 32), (fw_u32)counter_high,
                      (fw_u32)(counter_high >> 32)};
    fw_u32 key_low = (fw_u32)key, key_high = (fw_u32)(key >> 32);
    FW_UNROLL for (int round = 0; round < 10; round++) {
        fw_u64 first = (fw_u64)words.x * 0xD2511F53U, second = (fw_u64)words.z * 0xCD9E8D57U;
        words.x = (fw_u32)(second >> 32) ^ words.y ^ key_low;
        words.y = (fw_u32)second;
        words.z = (fw_u32)(first >> 32) ^ words.w ^ key_high;
        words.w = (fw_u32)first;
        key_low += 0x9E3779B9U;
        key_high += 0xBB67AE85U;
    }
    return words;
}

typedef struct fw_spot {
    fw_unsigned_index block, thread;
    int number; /* among the draws that the block gives */
} fw_spot;

/* PyTorch's CUDA kernels deal `width` elements to each of `threads` threads in turn, and a thread
 * takes `per_block` draws from each of its blocks. */
FW_INLINE fw_spot fw_spot_of(fw_unsigned_index element, fw_unsigned_index width,
                             fw_unsigned_index threads, fw_unsigned_index per_block) {
    fw_unsigned_index turn = element / width, call = turn / threads * width + element % width;
    fw_spot spot = {call / per_block, turn % threads, (int)(call % per_block)};
    return spot;
}

/* The spot `number` * `threads` elements after one that takes its block's first draw. */
FW_INLINE fw_spot fw_sibling_spot(fw_unsigned_index first, fw_unsigned_index threads, int number) {
    fw_spot spot = fw_spot_of(first, 1, threads, 4);
    spot.number = number;
    return spot;
}

FW_INLINE fw_words fw_words_at(fw_stream stream, fw_spot spot) {
    return fw_philox(stream.key, stream.counter + spot.block, spot.thread);
}

#endif
