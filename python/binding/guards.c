/* Checks that the Python state which a capture read is unchanged. See fusewright/guards.py. */
#include "binding.h"

#include <string.h>

enum { FETCH_OWNER, FETCH_ITEM, FETCH_ATTRIBUTE, FETCH_CALL };
enum { TEST_SAME, TEST_ABSENT, TEST_KEYS, TEST_LENGTH, TEST_TENSOR, TEST_BOUND };

/* A guard, decoded once. Its references are borrowed from the tuple beside it in a checklist. */
typedef struct guard {
    long fetch, test;
    PyObject *owner, *key, *expected;
    Py_ssize_t number; /* that is expected, or the expected keys' or bytes' count */
} guard;

/* A new reference, or NULL, with or without an exception. */
static PyObject *fetch(const guard *own) {
    switch (own->fetch) {
    case FETCH_ITEM:
        return PyDict_CheckExact(own->owner)
                   ? Py_XNewRef(PyDict_GetItemWithError(own->owner, own->key))
                   : PyObject_GetItem(own->owner, own->key);
    case FETCH_ATTRIBUTE:
        return PyObject_GetAttr(own->owner, own->key);
    case FETCH_CALL:
        return PyObject_CallNoArgs(own->owner);
    default:
        return Py_NewRef(own->owner);
    }
}

static bool is_same(PyObject *value, PyObject *expected) {
    if (value == expected)
        return true;
    if (Py_TYPE(value) != Py_TYPE(expected))
        return false;
    if (PyFloat_CheckExact(value)) {
        const union {
            double real;
            uint64_t bits;
        } now = {PyFloat_AsDouble(value)}, then = {PyFloat_AsDouble(expected)};
        return now.bits == then.bits;
    }
    return (PyLong_CheckExact(value) || PyUnicode_CheckExact(value) || PyBytes_CheckExact(value)) &&
           PyObject_RichCompareBool(value, expected, Py_EQ) == 1;
}

static bool has_keys(PyObject *dict, PyObject *keys, Py_ssize_t count) {
    if (PyDict_Size(dict) != count)
        return false;
    if (count > 1 && !PyDict_CheckExact(dict)) {
        /* An OrderedDict keeps an order of its own. */
        PyObject *ordered = PySequence_Tuple(dict);
        bool equal = ordered && PyObject_RichCompareBool(ordered, keys, Py_EQ) == 1;
        Py_XDECREF(ordered);
        return equal;
    }
    PyObject *key;
    for (Py_ssize_t position = 0, i = 0; i < count; i++)
        if (!PyDict_Next(dict, &position, &key, NULL) || !is_same(key, PyTuple_GetItem(keys, i)))
            return false;
    return true;
}

static bool has_fingerprint(PyObject *tensor, const guard *own, bool grad_enabled) {
    fwpy_fingerprint fingerprint;
    size_t length =
        fwpy_take_fingerprint(tensor, grad_enabled, own->fetch == FETCH_OWNER, &fingerprint);
    return (Py_ssize_t)length == own->number &&
           memcmp(&fingerprint, PyBytes_AsString(own->expected), length) == 0;
}

PyObject *fwpy_checklist(PyObject *module, PyObject *guards) {
    (void)module;
    Py_ssize_t count = PyTuple_Size(guards);
    PyObject *decoded =
        count < 0 ? NULL : PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(guard));
    for (Py_ssize_t i = 0; i < count && decoded; i++) {
        guard own = {0};
        if (PyArg_ParseTuple(PyTuple_GetItem(guards, i), "llOOO", &own.fetch, &own.test, &own.owner,
                             &own.key, &own.expected)) {
            if (own.test == TEST_KEYS || own.test == TEST_TENSOR)
                own.number = PyObject_Size(own.expected);
            else if (own.test == TEST_LENGTH || own.test == TEST_BOUND)
                own.number = PyLong_AsSsize_t(own.expected);
        }
        memcpy(PyBytes_AsString(decoded) + i * sizeof own, &own, sizeof own);
        if (PyErr_Occurred())
            Py_CLEAR(decoded);
    }
    return decoded ? Py_BuildValue("ON", guards, decoded) : NULL;
}

int fwpy_guards_hold(PyObject *checklist, bool grad_enabled, PyObject *tensors) {
    char *decoded;
    Py_ssize_t first_bound = PyList_Size(tensors), bytes;
    PyObject *second = PyTuple_GetItem(checklist, 1);
    if (!second || PyBytes_AsStringAndSize(second, &decoded, &bytes) < 0)
        return -1;
    bool holds = true;
    for (const guard *own = (const guard *)decoded; (const char *)own < decoded + bytes && holds;
         own++) {
        PyObject *value = fetch(own), *expected = own->expected;
        long test = own->test;
        if (!value || test == TEST_ABSENT)
            holds = !value && test == TEST_ABSENT;
        else if (test == TEST_SAME)
            holds = is_same(value, expected);
        else if (test == TEST_KEYS)
            holds = has_keys(value, expected, own->number);
        else if (test == TEST_LENGTH)
            holds = PyObject_Size(value) == own->number;
        else if (test == TEST_TENSOR)
            holds = has_fingerprint(value, own, grad_enabled) && PyList_Append(tensors, value) == 0;
        else
            holds = value == PyList_GetItem(tensors, first_bound + own->number);
        Py_XDECREF(value);
        if ((!value || !holds) && PyErr_Occurred()) {
            if (!PyErr_ExceptionMatches(PyExc_Exception))
                return -1;
            PyErr_Clear();
        }
    }
    return holds ? 1 : PyList_SetSlice(tensors, first_bound, PY_SSIZE_T_MAX, NULL);
}

PyObject *fwpy_check_guards(PyObject *module, PyObject *checklist) {
    (void)module;
    int grad_enabled = fwpy_is_grad_enabled();
    PyObject *tensors = grad_enabled < 0 ? NULL : PyList_New(0);
    int holds = tensors ? fwpy_guards_hold(checklist, grad_enabled, tensors) : -1;
    if (holds > 0)
        return tensors;
    Py_XDECREF(tensors);
    return holds ? NULL : Py_NewRef(Py_None);
}
