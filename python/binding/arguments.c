/* Finds the tensors among a call's arguments. Their layouts are the call's key, and only they can
 * have run-time sizes. A tensor that the search does not reach is guarded as a weight is. */
#include "binding.h"

enum { MOST_DEPTH = 32, MOST_OBJECTS = 4096 };

typedef struct search {
    PyObject *tensors;
    PyObject *path[MOST_DEPTH];
    int depth, objects;
} search;

static int visit(PyObject *object, void *state);

static int add_tensor(PyObject *tensors, PyObject *tensor) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tensors); i++)
        if (PyList_GET_ITEM(tensors, i) == tensor)
            return 0;
    return PyList_Append(tensors, tensor);
}

static int visit_contents(PyObject *object, search *in) {
    int status = 0;
    if (PyTuple_Check(object) || PyList_Check(object)) {
        Py_ssize_t count = Py_MIN(PySequence_Fast_GET_SIZE(object), MOST_OBJECTS);
        for (Py_ssize_t i = 0; i < count && !status; i++)
            status = visit(PySequence_Fast_GET_ITEM(object, i), in);
    } else if (PyDict_Check(object)) {
        PyObject *value;
        for (Py_ssize_t position = 0;
             !status && position < MOST_OBJECTS && PyDict_Next(object, &position, NULL, &value);)
            status = visit(value, in);
    } else {
        status = Py_TYPE(object)->tp_traverse(object, visit, in);
    }
    return status;
}

/* Modules, functions, classes and iterators lead to a whole program, not to the call's data. */
static bool holds_data(PyObject *object) {
    return PyObject_IS_GC(object) && !Py_TYPE(object)->tp_call && !PyModule_Check(object) &&
           !PyIter_Check(object) && !PyFrame_Check(object) && !fwpy_is_tensor(object);
}

static int visit(PyObject *object, void *state) {
    search *in = state;
    if (in->objects == MOST_OBJECTS)
        return 0;
    in->objects++;
    if (fwpy_is_plain_tensor(object))
        return add_tensor(in->tensors, object);
    if (in->depth == MOST_DEPTH || !holds_data(object))
        return 0;
    for (int i = 0; i < in->depth; i++)
        if (in->path[i] == object)
            return 0;
    in->path[in->depth++] = object;
    int status = visit_contents(object, in);
    in->depth--;
    return status;
}

PyObject *fwpy_tensors_among(PyObject *arguments, PyObject *keywords) {
    search in;
    in.tensors = PyList_New(0);
    in.depth = in.objects = 0;
    if (in.tensors && (visit(arguments, &in) || visit(keywords, &in)))
        Py_CLEAR(in.tensors);
    return in.tensors;
}

PyObject *fwpy_argument_tensors(PyObject *module, PyObject *pair) {
    (void)module;
    PyObject *arguments, *keywords;
    return PyArg_ParseTuple(pair, "OO", &arguments, &keywords)
               ? fwpy_tensors_among(arguments, keywords)
               : NULL;
}
