/* Any bytes are an array, which converts to every dtype or says why not, or an error. */
#include "npy.h"

typedef struct input {
    fw_arena arena;
    const uint8_t *bytes;
    size_t length;
    fw_dtype dtype;
} input;

static void convert(void *state) {
    input *in = state;
    const npy_array array = npy_parse(in->bytes, in->length);
    npy_convert(
        &array, in->dtype,
        fw_allocate(&in->arena, (size_t)array.elements * (size_t)fw_dtypes[in->dtype].bytes));
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    input in = {.bytes = bytes, .length = length};
    for (in.dtype = FW_BOOL; in.dtype <= FW_F64; in.dtype++)
        fw_try(convert, &in);
    fw_arena_clear(&in.arena);
    return 0;
}
