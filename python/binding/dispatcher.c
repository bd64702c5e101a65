/* The callable that stands for a fused model. It finds the call prepared for these arguments and
 * this state, and runs it without entering Python. Anything else goes to
 * fusewright/runtime/fused.py. */
#include "binding.h"

#include <string.h>

/* Dispatcher(calls, miss, modes, hits). `hits` holds the 64-bit count of calls that ran a plan. */
enum { PART_CALLS, PART_MISS, PART_MODES, PART_HITS };
enum { KEY_BYTES_ON_STACK = 2048 };

typedef struct dispatcher {
    PyObject ob_base;
    PyObject *parts;
} dispatcher;

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    PyObject *part;
    if (!PyArg_ParseTuple(arguments, "O!OO!O!", &PyDict_Type, &part, &part, &PyTuple_Type, &part,
                          &PyByteArray_Type, &part))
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

/* The key of a call: PyTorch's modes, and the layouts of the tensors among its arguments. */
static PyObject *key_of(PyObject *modes, PyObject *tensors, bool grad_enabled) {
    Py_ssize_t count = PyList_GET_SIZE(tensors);
    size_t most = 1 + (size_t)PyTuple_GET_SIZE(modes) * sizeof(uintptr_t) +
                  (size_t)count * sizeof(fwpy_fingerprint);
    char few[KEY_BYTES_ON_STACK], *many = most > sizeof few ? PyMem_Malloc(most) : NULL;
    if (most > sizeof few && !many)
        return PyErr_NoMemory();
    char *start = many ? many : few, *end = put_modes(put(start, &grad_enabled, 1), modes);
    for (Py_ssize_t i = 0; i < count && end; i++) {
        fwpy_fingerprint fingerprint;
        size_t length =
            fwpy_take_fingerprint(PyList_GET_ITEM(tensors, i), grad_enabled, &fingerprint);
        end = put(end, &fingerprint, length);
    }
    PyObject *key = end ? PyBytes_FromStringAndSize(start, end - start) : NULL;
    PyMem_Free(many);
    return key;
}

/* A new reference to the call that fits, or NULL, with an exception only on an error. */
static PyObject *find_call(PyObject *table, PyObject *key, const fwpy_invocation *invocation) {
    PyObject *calls = Py_XNewRef(PyDict_GetItemWithError(table, key)), *found = NULL;
    for (Py_ssize_t i = 0; calls && i < PyTuple_GET_SIZE(calls); i++) {
        PyObject *call = PyTuple_GET_ITEM(calls, i);
        int holds = fwpy_guards_hold(PyTuple_GET_ITEM(call, CALL_CHECKLIST), invocation);
        if (holds > 0 && fwpy_writes_are_apart(call, invocation->bound) > 0)
            found = Py_NewRef(call);
        if (holds)
            break;
    }
    Py_XDECREF(calls);
    return found;
}

/* A kernel knows only that a value was bad. The model itself raises what eager does for it. */
static void raise_as_eager(PyObject *model, const fwpy_invocation *invocation) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *results = PyObject_Call(model, invocation->arguments, invocation->keywords);
    if (results) {
        Py_DECREF(results);
        PyErr_Restore(type, value, traceback);
        return;
    }
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
}

static PyObject *run(PyObject *parts, PyObject *call, const fwpy_invocation *invocation) {
    PyObject *through = PyTuple_GET_ITEM(call, CALL_THROUGH);
    PyObject *instead = PyTuple_GET_ITEM(call, CALL_INSTEAD);
    if (PyTuple_GET_ITEM(call, CALL_PLAN) != Py_None) {
        ++*(int64_t *)PyByteArray_AS_STRING(PyTuple_GET_ITEM(parts, PART_HITS));
        PyObject *results = through != Py_None ? PyObject_CallOneArg(through, invocation->bound)
                                               : fwpy_run_call(call, invocation->bound);
        PyObject *model = PyTuple_GET_ITEM(call, CALL_DIAGNOSE);
        if (!results && model != Py_None && PyErr_ExceptionMatches(fwpy_bad_value))
            raise_as_eager(model, invocation);
        if (results || instead == Py_None || !PyErr_ExceptionMatches(PyExc_Exception))
            return results;
        PyErr_Clear();
    }
    return PyObject_Call(instead, invocation->arguments, invocation->keywords);
}

/* What `miss` answers is a prepared call, and the objects that it takes. */
static PyObject *prepare(PyObject *parts, PyObject *key, fwpy_invocation *invocation) {
    PyObject *answer = PyObject_CallFunctionObjArgs(
        PyTuple_GET_ITEM(parts, PART_MISS), key, invocation->arguments, invocation->keywords, NULL);
    PyObject *call = NULL, *bound;
    if (answer && PyArg_ParseTuple(answer, "O!O!", &PyTuple_Type, &call, &PyList_Type, &bound)) {
        Py_INCREF(call);
        Py_SETREF(invocation->bound, Py_NewRef(bound));
    } else {
        call = NULL;
    }
    Py_XDECREF(answer);
    return call;
}

static PyObject *dispatch(PyObject *self, PyObject *arguments, PyObject *keywords) {
    PyObject *parts = ((dispatcher *)self)->parts, *key = NULL, *call = NULL;
    int grad_enabled = fwpy_is_grad_enabled();
    fwpy_invocation invocation = {arguments, keywords ? Py_NewRef(keywords) : PyDict_New(), NULL,
                                  grad_enabled};
    if (grad_enabled >= 0 && invocation.keywords)
        invocation.bound = fwpy_tensors_among(arguments, invocation.keywords);
    if (invocation.bound)
        key = key_of(PyTuple_GET_ITEM(parts, PART_MODES), invocation.bound, grad_enabled);
    if (key)
        call = find_call(PyTuple_GET_ITEM(parts, PART_CALLS), key, &invocation);
    if (key && !call && !PyErr_Occurred())
        call = prepare(parts, key, &invocation);
    PyObject *results = call ? run(parts, call, &invocation) : NULL;
    Py_XDECREF(call);
    Py_XDECREF(key);
    Py_XDECREF(invocation.bound);
    Py_XDECREF(invocation.keywords);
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
