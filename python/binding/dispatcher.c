/* The callable that stands for a fused model. It finds the call prepared for these arguments and
 * this state, and runs it without entering Python. Anything else goes to fusewright/fused.py. */
#include "binding.h"

#include <string.h>

/* Dispatcher(calls, target, miss, flatten, modes) */
enum { PART_CALLS, PART_TARGET, PART_MISS, PART_FLATTEN, PART_MODES };
enum { KEY_BYTES_ON_STACK = 2048 };

typedef struct dispatcher {
    PyObject ob_base;
    PyObject *parts;
} dispatcher;

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    PyObject *part;
    if (!PyArg_ParseTuple(arguments, "O!OOOO!", &PyDict_Type, &part, &part, &part, &part,
                          &PyTuple_Type, &part))
        return NULL;
    dispatcher *self = (dispatcher *)PyType_GenericAlloc(type, 0);
    if (self)
        self->parts = Py_NewRef(arguments);
    return (PyObject *)self;
}

static int traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(((dispatcher *)self)->parts);
    return 0;
}

static void destroy(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    Py_CLEAR(((dispatcher *)self)->parts);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static char *put(char *end, const void *bytes, size_t length) {
    memcpy(end, bytes, length);
    return end + length;
}

/* Each mode's answer is a singleton (a bool, a dtype, a small int), so its address stands for it.
 */
static char *put_modes(char *end, PyObject *modes) {
    for (Py_ssize_t i = 0, count = PyTuple_Size(modes); i < count; i++) {
        PyObject *answer = PyObject_CallNoArgs(PyTuple_GetItem(modes, i));
        if (!answer)
            return NULL;
        uintptr_t address = (uintptr_t)answer;
        end = put(end, &address, sizeof address);
        Py_DECREF(answer);
    }
    return end;
}

static PyObject *signature_of(PyObject *modes, PyObject *tensors, bool grad_enabled) {
    Py_ssize_t count = PyList_Size(tensors);
    size_t most = 1 + (size_t)PyTuple_Size(modes) * sizeof(uintptr_t) +
                  (size_t)count * (sizeof(fwpy_fingerprint) + sizeof(Py_ssize_t));
    char few[KEY_BYTES_ON_STACK], *many = most > sizeof few ? PyMem_Malloc(most) : NULL;
    if (most > sizeof few && !many)
        return PyErr_NoMemory();
    char *start = many ? many : few, *end = put_modes(put(start, &grad_enabled, 1), modes);
    for (Py_ssize_t i = 0; i < count && end; i++) {
        PyObject *tensor = PyList_GetItem(tensors, i);
        /* f(x, x) is not f(x, y): the model may ask `is`, or change one in place. */
        Py_ssize_t first = 0;
        while (PyList_GetItem(tensors, first) != tensor)
            first++;
        fwpy_fingerprint fingerprint;
        size_t length = fwpy_take_fingerprint(tensor, grad_enabled, false, &fingerprint);
        end = put(put(end, &first, sizeof first), &fingerprint, length);
    }
    PyObject *signature = end ? PyBytes_FromStringAndSize(start, end - start) : NULL;
    PyMem_Free(many);
    return signature;
}

static bool are_only_tensors(PyObject *arguments, PyObject *keywords) {
    for (Py_ssize_t i = PyTuple_Size(arguments) - 1; i >= 0; i--)
        if (!fwpy_is_plain_tensor(PyTuple_GetItem(arguments, i)))
            return false;
    return !keywords || PyDict_Size(keywords) == 0;
}

/* Lists the argument tensors, and returns the key of their calls. */
static PyObject *key_of(PyObject *parts, PyObject *arguments, PyObject *keywords, bool grad_enabled,
                        PyObject **tensors) {
    PyObject *modes = PyTuple_GetItem(parts, PART_MODES);
    if (are_only_tensors(arguments, keywords)) {
        *tensors = PySequence_List(arguments);
        return *tensors ? signature_of(modes, *tensors, grad_enabled) : NULL;
    }
    PyObject *flat = PyObject_CallFunctionObjArgs(PyTuple_GetItem(parts, PART_FLATTEN), arguments,
                                                  keywords ? keywords : Py_None, NULL);
    PyObject *structure, *listed, *key = NULL;
    if (flat && PyArg_ParseTuple(flat, "OO!", &structure, &PyList_Type, &listed)) {
        *tensors = Py_NewRef(listed);
        key = Py_BuildValue("NO", signature_of(modes, listed, grad_enabled), structure);
    }
    Py_XDECREF(flat);
    return key;
}

/* A new reference to the call that fits, or NULL, with an exception only on an error. */
static PyObject *find_call(PyObject *table, PyObject *key, bool grad_enabled, PyObject *tensors) {
    PyObject *calls = Py_XNewRef(PyDict_GetItemWithError(table, key)), *found = NULL;
    for (Py_ssize_t i = 0; calls && i < PyTuple_Size(calls); i++) {
        PyObject *call = PyTuple_GetItem(calls, i);
        int holds = fwpy_guards_hold(PyTuple_GetItem(call, CALL_CHECKLIST), grad_enabled, tensors);
        if (holds > 0 && fwpy_writes_are_apart(call, tensors) > 0)
            found = Py_NewRef(call);
        if (holds)
            break;
    }
    Py_XDECREF(calls);
    return found;
}

static PyObject *dispatch(PyObject *self, PyObject *arguments, PyObject *keywords) {
    PyObject *parts = ((dispatcher *)self)->parts, *tensors = NULL, *results = NULL;
    int grad_enabled = fwpy_is_grad_enabled();
    PyObject *key =
        grad_enabled < 0 ? NULL : key_of(parts, arguments, keywords, grad_enabled, &tensors);
    PyObject *call =
        key ? find_call(PyTuple_GetItem(parts, PART_CALLS), key, grad_enabled, tensors) : NULL;
    if (call && PyTuple_GetItem(call, CALL_THROUGH) != Py_None)
        results = PyObject_CallFunctionObjArgs(PyTuple_GetItem(call, CALL_THROUGH), tensors, NULL);
    else if (call && PyTuple_GetItem(call, CALL_PLAN) != Py_None)
        results = fwpy_run_call(call, tensors);
    else if (call)
        results = PyObject_Call(PyTuple_GetItem(parts, PART_TARGET), arguments, keywords);
    else if (key && !PyErr_Occurred())
        results = PyObject_CallFunctionObjArgs(PyTuple_GetItem(parts, PART_MISS), key, arguments,
                                               keywords ? keywords : Py_None, NULL);
    Py_XDECREF(call);
    Py_XDECREF(key);
    Py_XDECREF(tensors);
    return results;
}

static PyType_Slot slots[] = {{Py_tp_new, create},
                              {Py_tp_traverse, traverse},
                              {Py_tp_dealloc, destroy},
                              {Py_tp_call, dispatch},
                              {0, NULL}};

PyType_Spec fwpy_dispatcher_spec = {"fusewright._native.Dispatcher", sizeof(dispatcher), 0,
                                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
                                    slots};
