/* Reads or writes a saved plan's fields, so that one function states a layout for both. Each number
 * is 8 bytes, little-endian. A reader throws at the first that is missing or out of range. */
#ifndef FW_API_CODEC_H
#define FW_API_CODEC_H

#include "api/batches.h"
#include "graph/graph.h"

typedef struct fw_codec {
    fw_arena *arena; /* a reader's; NULL for a writer */
    char *bytes;     /* NULL for a writer that only counts */
    size_t length, place;
    bool is_linear; /* its sizes have no forms, as in format version 1 */
} fw_codec;

/* Bytes with a NUL after them. Those that were read lie in the codec's own, aligned to 64. */
typedef struct fw_blob {
    const char *data;
    size_t length;
} fw_blob;

int64_t fw_code_number(fw_codec *codec, int64_t value, int64_t low, int64_t high);
void fw_code_blob(fw_codec *codec, fw_blob *blob);
void fw_code_text(fw_codec *codec, const char **text);
void fw_code_batches(fw_codec *codec, fw_batches *batches);
/* Nowhere in the ranges is it too large to be a count of bytes. */
void fw_code_signed_size(fw_codec *codec, fw_size *size, const fw_ranges *ranges);
/* Nor, if it has no form, is it negative. */
void fw_code_size(fw_codec *codec, fw_size *size, const fw_ranges *ranges);
/* Each is below `bound`. */
void fw_code_ints(fw_codec *codec, fw_ints *list, int bound);
/* Codes a list's count, and returns its items, which a reader allocates. */
void *fw_code_room(fw_codec *codec, void *items, int *count, size_t item_bytes);

#define FW_CODE(codec, field, low, high) \
    ((field) = (__typeof__(field))fw_code_number(codec, (int64_t)(field), low, high))
#define FW_CODE_LIST(codec, list) \
    ((list).items = fw_code_room(codec, (list).items, &(list).count, sizeof *(list).items))

#endif
