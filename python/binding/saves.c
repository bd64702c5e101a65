/* Makes the bytes of a saved plan. */
#include "binding.h"

#include <string.h>

#include "api/saved.h"

typedef struct saving {
    fw_arena arena;
    fw_saved saved;
    PyObject *ports, *variants, *targets;
    size_t length;
    char *bytes;
} saving;

static void must_parse(int parsed) {
    if (!parsed)
        fw_throw(FW_INVALID, "an argument is malformed");
}

static void read_port(saving *in, PyObject *given) {
    fw_saved_port port = {0};
    const char *dtype;
    PyObject *extents;
    must_parse(PyArg_ParseTuple(given, "ssO!", &port.name, &dtype, &PyList_Type, &extents));
    while (port.dtype < FW_F64 && strcmp(fw_dtypes[port.dtype].name, dtype) != 0)
        port.dtype++;
    must_parse((port.shape.rank = PyList_Size(extents)) <= FW_MAX_RANK);
    for (int axis = 0; axis < port.shape.rank; axis++)
        must_parse(PyArg_ParseTuple(PyList_GetItem(extents, axis), "LL",
                                    &port.shape.extents[axis].varying,
                                    &port.shape.extents[axis].fixed));
    FW_PUSH(&in->arena, in->saved.ports, port);
}

/* Its batch sizes are narrowed to those at which its graph is valid. */
static void read_variant(saving *in, PyObject *given) {
    fw_variant variant = {0};
    fw_batches *own = &variant.batches, *all = &in->saved.batches;
    PyObject *sources;
    must_parse(PyArg_ParseTuple(given, "LLs#O!", &own->low, &own->high, &variant.text.data,
                                &variant.text.length, &PyList_Type, &sources));
    const fw_batches valid =
        fw_batches_of_graph(fw_graph_read(&in->arena, variant.text.data, variant.text.length));
    *own = (fw_batches){fw_max(own->low, valid.low), fw_min(own->high, valid.high)};
    if (in->saved.variants.count && own->high + 1 != all->low)
        return;
    *all = (fw_batches){own->low, fw_max(own->high, all->high)};
    for (Py_ssize_t i = 0; i < PyList_Size(sources); i++) {
        fw_source source;
        must_parse(
            PyArg_ParseTuple(PyList_GetItem(sources, i), "iL", &source.port, &source.offset));
        FW_PUSH(&in->arena, variant.sources, source);
    }
    FW_PUSH(&in->arena, in->saved.variants, variant);
}

static void gather(void *state) {
    saving *in = state;
    for (Py_ssize_t i = 0; i < PyList_Size(in->ports); i++)
        read_port(in, PyList_GetItem(in->ports, i));
    for (Py_ssize_t i = 0; i < PyList_Size(in->variants); i++)
        read_variant(in, PyList_GetItem(in->variants, i));
    for (Py_ssize_t i = 0; i < PyList_Size(in->targets); i++) {
        PyObject *given;
        long long batch;
        fw_target target = {0};
        const fw_target *read;
        must_parse(PyArg_ParseTuple(PyList_GetItem(in->targets, i), "OL", &given, &batch) &&
                   fwpy_read_target(given, &target, &read));
        fw_add_compiled(&in->arena, &in->saved, &target, batch);
    }
    in->length = fw_write_saved(&in->saved, NULL);
}

static void write_out(void *state) {
    saving *in = state;
    fw_write_saved(&in->saved, memset(in->bytes, 0, in->length));
}

/* save(ports, input_count, variants, weights, targets) takes the lists of saving.py. The variants
 * come with their largest batch sizes first. */
PyObject *fwpy_save(PyObject *module, PyObject *arguments) {
    (void)module;
    saving in = {0};
    fw_blob *weights = &in.saved.weights;
    if (!PyArg_ParseTuple(arguments, "O!iO!y#O!", &PyList_Type, &in.ports, &in.saved.input_count,
                          &PyList_Type, &in.variants, &weights->data, &weights->length,
                          &PyList_Type, &in.targets))
        return NULL;
    fw_status status = fw_try(gather, &in);
    PyObject *file =
        status == FW_OK ? PyBytes_FromStringAndSize(NULL, (Py_ssize_t)in.length) : NULL;
    if (file) {
        in.bytes = PyBytes_AsString(file);
        status = fw_try(write_out, &in);
    }
    fw_arena_clear(&in.arena);
    if (status != FW_OK)
        Py_CLEAR(file);
    return file || PyErr_Occurred() ? file : fwpy_raise(status);
}
