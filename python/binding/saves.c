/* Makes the bytes of a saved plan. */
#include "binding.h"

#include <string.h>

#include "api/saved.h"

typedef struct saving {
    fw_arena arena;
    fw_saved saved;
    PyObject *named_sizes, *ports, *variants, *targets;
    size_t length;
    char *bytes;
} saving;

static void must_parse(int parsed) {
    if (!parsed)
        fw_throw(FW_INVALID, "an argument is malformed");
}

static fw_shape read_shape(PyObject *extents) {
    fw_shape shape = {.rank = PyList_Size(extents)};
    must_parse(shape.rank >= 0 && shape.rank <= FW_MAX_RANK);
    for (int axis = 0; axis < shape.rank; axis++)
        must_parse(fwpy_read_size(PyList_GetItem(extents, axis), &shape.extents[axis]));
    return shape;
}

static void read_port(saving *in, PyObject *given) {
    fw_saved_port port = {0};
    const char *dtype;
    PyObject *extents;
    must_parse(PyArg_ParseTuple(given, "ssO", &port.name, &dtype, &extents));
    while (port.dtype < FW_F64 && strcmp(fw_dtypes[port.dtype].name, dtype) != 0)
        port.dtype++;
    port.shape = read_shape(extents);
    FW_PUSH(&in->arena, in->saved.ports, port);
}

static fw_formula read_formula(saving *in, PyObject *terms, PyObject *symbols) {
    fw_formula formula = {0};
    for (Py_ssize_t i = 0; i < PyList_Size(terms); i++) {
        fw_formula_term term;
        must_parse(PyArg_ParseTuple(PyList_GetItem(terms, i), "iiid", &term.kind, &term.left,
                                    &term.right, &term.number));
        FW_PUSH(&in->arena, formula.terms, term);
    }
    for (Py_ssize_t i = 0; i < PyList_Size(symbols); i++)
        FW_PUSH(&in->arena, formula.symbols, (int)PyLong_AsLong(PyList_GetItem(symbols, i)));
    fw_code_formula(&(fw_codec){0}, &formula);
    return formula;
}

/* Narrows its batch sizes to those at which its graph is valid. Returns false if that leaves a gap.
 */
static bool join_batches(saving *in, fw_variant *variant) {
    fw_batches *own = &variant->batches, *all = &in->saved.batches;
    if (!variant->formula.terms.count) {
        const fw_batches valid = fw_batches_of_graph(
            fw_graph_read(&in->arena, variant->text.data, variant->text.length));
        *own = (fw_batches){fw_max(own->low, valid.low), fw_min(own->high, valid.high)};
        if (in->saved.variants.count && own->high + 1 != all->low)
            return false;
    }
    *all = (fw_batches){own->low, fw_max(own->high, all->high)};
    return true;
}

static void read_variant(saving *in, PyObject *given) {
    fw_variant variant = {.shapes = FW_NEW(&in->arena, fw_shape, in->saved.ports.count)};
    PyObject *sources, *terms, *symbols, *shapes;
    must_parse(PyArg_ParseTuple(given, "(LL)s#O!O!O!O!", &variant.batches.low,
                                &variant.batches.high, &variant.text.data, &variant.text.length,
                                &PyList_Type, &sources, &PyList_Type, &terms, &PyList_Type,
                                &symbols, &PyList_Type, &shapes) &&
               PyList_Size(shapes) == in->saved.ports.count);
    for (Py_ssize_t i = 0; i < PyList_Size(sources); i++) {
        fw_source source;
        must_parse(
            PyArg_ParseTuple(PyList_GetItem(sources, i), "iL", &source.port, &source.offset));
        FW_PUSH(&in->arena, variant.sources, source);
    }
    variant.formula = read_formula(in, terms, symbols);
    for (int i = 0; i < in->saved.ports.count; i++)
        variant.shapes[i] = read_shape(PyList_GetItem(shapes, i));
    if (join_batches(in, &variant))
        FW_PUSH(&in->arena, in->saved.variants, variant);
}

/* A GPU gets kernels that are tuned to each size, and further ones for the whole range round it,
 * which may have to be served with no compiler at hand. */
static void compile_all(saving *in, bool is_tuned) {
    for (Py_ssize_t i = 0; i < PyList_Size(in->targets); i++) {
        PyObject *given;
        fw_sizes sizes;
        fw_target target = {0};
        const fw_target *read;
        must_parse(PyArg_ParseTuple(PyList_GetItem(in->targets, i), "OO&", &given, fwpy_read_sizes,
                                    &sizes) &&
                   fwpy_read_target(given, &target, &read));
        if (is_tuned || target.is_gpu)
            fw_add_compiled(&in->arena, &in->saved, &target, sizes, is_tuned);
    }
}

static void gather(void *state) {
    saving *in = state;
    for (Py_ssize_t i = 0; i < PyList_Size(in->named_sizes); i++) {
        fw_named_size size;
        must_parse(
            PyArg_ParseTuple(PyList_GetItem(in->named_sizes, i), "sL", &size.name, &size.exported));
        FW_PUSH(&in->arena, in->saved.named_sizes, size);
    }
    for (Py_ssize_t i = 0; i < PyList_Size(in->ports); i++)
        read_port(in, PyList_GetItem(in->ports, i));
    for (Py_ssize_t i = 0; i < PyList_Size(in->variants); i++)
        read_variant(in, PyList_GetItem(in->variants, i));
    compile_all(in, true);
    compile_all(in, false);
    in->length = fw_write_saved(&in->saved, NULL);
}

static void write_out(void *state) {
    saving *in = state;
    fw_write_saved(&in->saved, memset(in->bytes, 0, in->length));
}

/* save(named_sizes, ports, input_count, variants, weights, targets) takes the lists of
 * exporting/saved_plans.py. The variants come with their largest batch sizes first. */
PyObject *fwpy_save(PyObject *module, PyObject *arguments) {
    (void)module;
    saving in = {0};
    fw_blob *weights = &in.saved.weights;
    if (!PyArg_ParseTuple(arguments, "O!O!iO!y#O!", &PyList_Type, &in.named_sizes, &PyList_Type,
                          &in.ports, &in.saved.input_count, &PyList_Type, &in.variants,
                          &weights->data, &weights->length, &PyList_Type, &in.targets))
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
