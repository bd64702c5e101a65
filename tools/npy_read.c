/* Reads a .npy file's header, which is a Python dict. */
#include "npy.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

enum { MAGIC_BYTES = 6, MOST_HEADER_BYTES = 1 << 16, MOST_TEXT = 16 };

typedef struct reader {
    const unsigned char *next, *end;
} reader;

static _Noreturn void refuse(void) {
    fw_throw(FW_INVALID, "its header is malformed");
}

static bool accept(reader *in, const char *token) {
    while (in->next < in->end && isspace(*in->next))
        in->next++;
    size_t length = strlen(token);
    if ((size_t)(in->end - in->next) < length || memcmp(in->next, token, length) != 0)
        return false;
    in->next += length;
    return true;
}

static void expect(reader *in, const char *token) {
    if (!accept(in, token))
        refuse();
}

static void read_text(reader *in, char text[MOST_TEXT]) {
    if (!accept(in, "'"))
        expect(in, "\"");
    const unsigned char quote = in->next[-1];
    int length = 0;
    for (; in->next < in->end && *in->next != quote && length + 1 < MOST_TEXT; in->next++)
        text[length++] = isprint(*in->next) ? (char)*in->next : '?';
    text[length] = 0;
    expect(in, quote == '"' ? "\"" : "'");
}

static void read_dtype(reader *in, npy_array *array) {
    if (accept(in, "["))
        fw_throw(FW_INVALID, "it holds records, and not numbers");
    char text[MOST_TEXT] = {0};
    read_text(in, text);
    const char *code = text + (*text && strchr("<>|=", *text));
    const char *const known[] = {"b1", "i1", "i2", "i4", "i8", "u1",
                                 "u2", "u4", "u8", "f2", "f4", "f8"};
    for (int i = 0; i < FW_COUNT(known); i++)
        if (strcmp(code, known[i]) == 0) {
            array->kind = code[0];
            array->width = code[1] - '0';
            array->is_big_endian = *text == '>';
            return;
        }
    fw_throw(FW_INVALID, "its dtype '%s' is no boolean, integer or float of up to 8 bytes", text);
}

static int64_t read_extent(reader *in) {
    accept(in, "");
    const unsigned char *start = in->next;
    int64_t extent = 0;
    for (; in->next < in->end && isdigit(*in->next); in->next++)
        if ((extent = 10 * extent + (*in->next - '0')) > FW_MAX_ELEMENTS)
            fw_throw(FW_INVALID, "an extent is over the limit of 2^48");
    if (in->next == start)
        refuse();
    accept(in, "L"); /* as Python 2 wrote it */
    return extent;
}

static void read_shape(reader *in, npy_array *array) {
    expect(in, "(");
    array->rank = 0;
    for (bool goes_on = true; !accept(in, ")"); goes_on = accept(in, ",")) {
        if (!goes_on)
            refuse();
        if (array->rank == FW_MAX_RANK)
            fw_throw(FW_INVALID, "its rank is over the limit of %d", FW_MAX_RANK);
        array->shape[array->rank++] = read_extent(in);
    }
}

static npy_array read_header(reader *in) {
    npy_array array = {.rank = -1};
    bool has_order = false;
    expect(in, "{");
    for (bool goes_on = true; !accept(in, "}"); goes_on = accept(in, ",")) {
        char key[MOST_TEXT];
        read_text(in, key);
        expect(in, ":");
        if (goes_on && strcmp(key, "descr") == 0) {
            read_dtype(in, &array);
        } else if (goes_on && strcmp(key, "shape") == 0) {
            read_shape(in, &array);
        } else if (goes_on && strcmp(key, "fortran_order") == 0) {
            has_order = true;
            if (!(array.is_fortran_order = accept(in, "True")))
                expect(in, "False");
        } else {
            refuse();
        }
    }
    if (!array.kind || array.rank < 0 || !has_order)
        refuse();
    return array;
}

npy_array npy_parse(const unsigned char *bytes, size_t length) {
    if (length >= 2 && memcmp(bytes, "PK", 2) == 0)
        fw_throw(FW_INVALID, "it is a .npz archive: save each array with numpy.save");
    if (length < MAGIC_BYTES + 2 || memcmp(bytes, "\x93NUMPY", MAGIC_BYTES) != 0)
        fw_throw(FW_INVALID, "it is not a .npy file");
    const int version = bytes[MAGIC_BYTES];
    if (version < 1 || version > 3)
        fw_throw(FW_INVALID, "it has format version %d, and this release reads 1 to 3", version);
    const size_t start = MAGIC_BYTES + 2 + (version == 1 ? 2 : 4);
    size_t header_bytes = 0;
    for (size_t place = start; place > MAGIC_BYTES + 2 && start <= length; place--)
        header_bytes = header_bytes << 8 | bytes[place - 1];
    if (header_bytes > MOST_HEADER_BYTES)
        fw_throw(FW_INVALID, "its header is over the limit of 64 KiB");
    if (start + header_bytes > length)
        fw_throw(FW_INVALID, "it is cut short, within its header");
    npy_array array = read_header(&(reader){bytes + start, bytes + start + header_bytes});
    array.data = bytes + start + header_bytes;
    array.elements = 1;
    for (int axis = 0; axis < array.rank; axis++)
        array.elements =
            fw_size_multiply(fw_fixed(array.elements), fw_fixed(array.shape[axis])).fixed;
    const size_t given = length - start - header_bytes;
    if (given != (size_t)(array.elements * array.width))
        fw_throw(FW_INVALID, "it has %zu bytes of data, and its shape needs %" PRId64, given,
                 array.elements * array.width);
    return array;
}
