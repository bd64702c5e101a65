/* Converts a .npy file's elements, and makes a file of a model's output. */
#include "npy.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { HEADER_ALIGNMENT = 64, PREFIX_BYTES = 10 };

/* A floating format of 16 bits. */
typedef struct half_format {
    int fraction_bits, bias;
} half_format;

static const half_format float16 = {10, 15}, bfloat16 = {7, 127};

static double from_half(half_format format, unsigned bits) {
    const unsigned fraction = bits & ((1U << format.fraction_bits) - 1);
    const int exponent = (int)((bits & 0x7fff) >> format.fraction_bits);
    const unsigned whole = exponent ? fraction | 1U << format.fraction_bits : fraction;
    const double size =
        exponent > 2 * format.bias
            ? (fraction ? NAN : INFINITY)
            : ldexp(whole, (exponent ? exponent : 1) - format.bias - format.fraction_bits);
    return bits & 0x8000 ? -size : size;
}

/* To the nearest. A carry out of the fraction lands in the exponent, as it should. */
static unsigned to_half(half_format format, double value) {
    const unsigned sign = signbit(value) ? 0x8000 : 0;
    const unsigned infinite = (unsigned)(2 * format.bias + 1) << format.fraction_bits;
    if (isnan(value))
        return 0x7fff;
    if (logb(value) > format.bias)
        return sign | infinite;
    const int exponent = (int)fmax(logb(value), 1 - format.bias);
    const unsigned whole = (unsigned)nearbyint(ldexp(fabs(value), format.fraction_bits - exponent));
    return sign | (((unsigned)(exponent + format.bias - 1) << format.fraction_bits) + whole);
}

static char kind_of(fw_dtype dtype) {
    return (char)(dtype == FW_BOOL            ? 'b'
                  : dtype == FW_U8            ? 'u'
                  : fw_dtypes[dtype].floating ? 'f'
                                              : 'i');
}

const char *npy_dtype_name(fw_arena *arena, const npy_array *array) {
    const char *stem = array->kind == 'f' ? "float" : array->kind == 'u' ? "uint" : "int";
    return array->kind == 'b' ? "bool" : fw_format(arena, "%s%d", stem, 8 * array->width);
}

bool npy_holds(const npy_array *array, fw_dtype dtype) {
    return dtype != FW_BF16 && array->kind == kind_of(dtype) &&
           array->width == fw_dtypes[dtype].bytes;
}

static uint64_t bits_at(const npy_array *array, int64_t place) {
    const unsigned char *bytes = array->data + place * array->width;
    uint64_t bits = 0;
    for (int i = 0; i < array->width; i++)
        bits = bits << 8 | bytes[array->is_big_endian ? i : array->width - 1 - i];
    return array->kind == 'b' ? bits != 0 : bits;
}

/* On x86-64 and Arm a long double holds every 64-bit integer. */
static long double value_of(const npy_array *array, uint64_t bits) {
    const uint64_t sign = UINT64_C(1) << (8 * array->width - 1);
    if (array->kind != 'f')
        return array->kind == 'i' && bits & sign ? (long double)(bits ^ sign) - sign : bits;
    const union {
        uint64_t bits;
        float single;
        double twofold;
    } as = {bits};
    return array->width == 2   ? from_half(float16, (unsigned)bits)
           : array->width == 4 ? as.single
                               : as.twofold;
}

static uint64_t bits_of(fw_dtype dtype, long double value) {
    union {
        uint64_t bits;
        float single;
        double twofold;
    } as = {0};
    if (dtype == FW_F16 || dtype == FW_BF16)
        return to_half(dtype == FW_F16 ? float16 : bfloat16, (double)value);
    if (dtype == FW_F32)
        as.single = (float)value;
    if (dtype == FW_F64)
        as.twofold = (double)value;
    if (fw_dtypes[dtype].floating)
        return as.bits;
    const bool is_signed = kind_of(dtype) == 'i';
    const long double end =
        dtype == FW_BOOL ? 2 : ldexpl(1, 8 * fw_dtypes[dtype].bytes - is_signed);
    if (value != truncl(value) || value >= end || value < (is_signed ? -end : 0))
        fw_throw(FW_INVALID, "it holds %.19Lg, which %s cannot", value, fw_dtypes[dtype].name);
    return (uint64_t)(int64_t)value;
}

/* Where a row-major element lies in a Fortran-order file. */
static int64_t reversed_place(const npy_array *array, int64_t place) {
    int64_t reversed = 0;
    for (int axis = array->rank - 1; axis >= 0; place /= array->shape[axis--])
        reversed = reversed * array->shape[axis] + place % array->shape[axis];
    return reversed;
}

void npy_convert(const npy_array *array, fw_dtype dtype, void *converted) {
    const bool is_same = npy_holds(array, dtype);
    const size_t width = (size_t)fw_dtypes[dtype].bytes;
    if (is_same && dtype != FW_BOOL && !array->is_big_endian && !array->is_fortran_order) {
        memcpy(converted, array->data, (size_t)array->elements * width);
        return;
    }
    for (int64_t place = 0; place < array->elements; place++) {
        uint64_t bits =
            bits_at(array, array->is_fortran_order ? reversed_place(array, place) : place);
        bits = is_same ? bits : bits_of(dtype, value_of(array, bits));
        memcpy((char *)converted + (size_t)place * width, &bits, width);
    }
}

unsigned char *npy_file(fw_arena *arena, const fw_port *port, const void *data, size_t *length) {
    const bool widens = port->dtype == FW_BF16;
    const int width = fw_dtypes[widens ? FW_F32 : port->dtype].bytes;
    fw_text header = fw_text_new(arena);
    fw_append(&header, "{'descr': '%c%c%d', 'fortran_order': False, 'shape': (",
              width == 1 ? '|' : '<', kind_of(port->dtype), width);
    for (int axis = 0; axis < port->tensor.rank; axis++)
        fw_append(&header, "%" PRId64 ",", port->shape[axis]);
    fw_append(&header, ")}");
    fw_append(&header, "%*s\n", (int)(-(PREFIX_BYTES + header.length + 1) % HEADER_ALIGNMENT), "");
    *length = PREFIX_BYTES + header.length + port->bytes * (1 + widens);
    unsigned char *file = fw_allocate(arena, *length),
                  *values = file + PREFIX_BYTES + header.length;
    const unsigned char prefix[] = {0x93,
                                    'N',
                                    'U',
                                    'M',
                                    'P',
                                    'Y',
                                    1,
                                    0,
                                    (unsigned char)header.length,
                                    (unsigned char)(header.length >> 8)};
    memcpy(file, prefix, sizeof prefix);
    memcpy(file + PREFIX_BYTES, header.bytes, header.length);
    if (!widens)
        memcpy(values, data, port->bytes);
    for (size_t place = 0; widens && place < port->bytes; place += 2)
        memcpy(values + 2 * place + 2, (const char *)data + place, 2);
    return file;
}
