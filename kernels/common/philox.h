/* Philox4x32-10 (Salmon et al., 2011), and where in its stream an element's draw lies. */
#ifndef FW_PHILOX_H
#define FW_PHILOX_H

typedef struct fw_words {
    fw_u32 x, y, z, w;
} fw_words;

typedef struct fw_halves {
    fw_u32 low, high;
} fw_halves;

FW_INLINE fw_halves fw_wide_product(fw_u32 a, fw_u32 b) {
#ifdef __CUDA_ARCH__
    /* The assembler joins the two, where a 64-bit product would cost a second instruction. */
    fw_halves halves = {a * b, __umulhi(a, b)};
    return halves;
#else
    return (fw_halves){(fw_u32)((fw_u64)a * b), (fw_u32)((fw_u64)a * b >> 32)};
#endif
}

FW_INLINE fw_words fw_philox(fw_u64 key, fw_u64 counter_low, fw_u64 counter_high) {
    fw_words words = {(fw_u32)counter_low, (fw_u32)(counter_low >> 32), (fw_u32)counter_high,
                      (fw_u32)(counter_high >> 32)};
    fw_u32 key_low = (fw_u32)key, key_high = (fw_u32)(key >> 32);
    FW_UNROLL for (int round = 0; round < 10; round++) {
        fw_halves first = fw_wide_product(words.x, 0xD2511F53U);
        fw_halves second = fw_wide_product(words.z, 0xCD9E8D57U);
        words.x = second.high ^ words.y ^ key_low;
        words.y = second.low;
        words.z = first.high ^ words.w ^ key_high;
        words.w = first.low;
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

/* The spot `count` elements on, within one block. Spelt out, so that the lanes share the block. */
FW_INLINE fw_spot fw_spot_after(fw_spot spot, fw_index count) {
    spot.number += (int)count;
    return spot;
}

FW_INLINE fw_words fw_words_at(fw_stream stream, fw_spot spot) {
    return fw_philox(stream.key, stream.counter + spot.block, spot.thread);
}

#endif
