/* NumPy's .npy files. These throw. */
#ifndef FW_TOOLS_NPY_H
#define FW_TOOLS_NPY_H

#include "graph/graph.h"

typedef struct npy_array {
    char kind; /* 'b', 'i', 'u' or 'f' */
    int width; /* of an element, in bytes */
    bool is_big_endian, is_fortran_order;
    int rank;
    int64_t shape[FW_MAX_RANK], elements;
    const unsigned char *data; /* within the file's bytes */
} npy_array;

/* Format versions 1 to 3. */
npy_array npy_parse(const unsigned char *bytes, size_t length);

/* NumPy's name for the dtype. */
const char *npy_dtype_name(fw_arena *arena, const npy_array *array);
/* Whether the elements are of that dtype already. */
bool npy_holds(const npy_array *array, fw_dtype dtype);
/* Writes the elements in row-major order. One that an integer dtype cannot hold is an error. */
void npy_convert(const npy_array *array, fw_dtype dtype, void *converted);

/* A whole file. NumPy has no bfloat16, so that is written as float32. */
unsigned char *npy_file(fw_arena *arena, const fw_port *port, const void *data, size_t *length);

#endif
