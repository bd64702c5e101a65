/* Checks that the Python state which a capture read is unchanged. See fusewright/guards.py. */
#include "binding.h"

#include <string.h>

enum { GUARD_FETCH, GUARD_TEST, GUARD_OWNER, GUARD_KEY, GUARD_EXPECTED };
enum { FETCH_OWNER, FETCH_ITEM, FETCH_ATTRIBUTE, FETCH_CALL };
enum { TEST_SAME, TEST_ABSENT, TEST_KEYS, TEST_LENGTH, TEST_TENSOR, TEST_BOUND };

/* A new reference, or NULL, with or without an exception. */
static PyObject *fetch(PyObject *guard) {
    PyObject *owner = PyTuple_GetItem(guard, GUARD_OWNER), *key = PyTuple_GetItem(guard, GUARD_KEY);
    switch (PyLong_AsLong(PyTuple_GetItem(guard, GUARD_FETCH))) {
    case FETCH_ITEM:
        return PyDict_CheckExact(owner) ? Py_XNewRef(PyDict_GetItemWithError(owner, key))
                                        : PyObject_GetItem(owner, key);
    case FETCH_ATTRIBUTE:
        return PyObject_GetAttr(owner, key);
    case FETCH_CALL:
        return PyObject_CallNoArgs(owner);
    default:
        return Py_NewRef(owner);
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

static bool has_keys(PyObject *dict, PyObject *keys) {
    Py_ssize_t count = PyTuple_Size(keys);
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

static bool has_fingerprint(PyObject *tensor, PyObject *expected, bool grad_enabled) {
    fwpy_fingerprint fingerprint;
    size_t length = fwpy_take_fingerprint(tensor, grad_enabled, &fingerprint);
    return (Py_ssize_t)length == PyBytes_Size(expected) &&
           memcmp(&fingerprint, PyBytes_AsString(expected), length) == 0;
}

int fwpy_guards_hold(PyObject *guards, bool grad_enabled, PyObject *tensors) {
    Py_ssize_t first_bound = PyList_Size(tensors), count = PyTuple_Size(guards);
    bool holds = true;
    for (Py_ssize_t i = 0; i < count && holds; i++) {
        PyObject *guard = PyTuple_GetItem(guards, i), *value = fetch(guard);
        PyObject *expected = PyTuple_GetItem(guard, GUARD_EXPECTED);
        long test = PyLong_AsLong(PyTuple_GetItem(guard, GUARD_TEST));
        if (!value || test == TEST_ABSENT)
            holds = !value && test == TEST_ABSENT;
        else if (test == TEST_SAME)
            holds = is_same(value, expected);
        else if (test == TEST_KEYS)
            holds = has_keys(value, expected);
        else if (test == TEST_LENGTH)
            holds = PyObject_Size(value) == PyLong_AsSsize_t(expected);
        else if (test == TEST_TENSOR)
            holds = has_fingerprint(value, expected, grad_enabled) &&
                    PyList_Append(tensors, value) == 0;
        else
            holds = value == PyList_GetItem(tensors, first_bound + PyLong_AsSsize_t(expected));
        Py_XDECREF(value);
        if ((!value || !holds) && PyErr_Occurred()) {
            if (!PyErr_ExceptionMatches(PyExc_Exception))
                return -1;
            PyErr_Clear();
        }
    }
    return holds ? 1 : PyList_SetSlice(tensors, first_bound, PY_SSIZE_T_MAX, NULL);
}

PyObject *fwpy_check_guards(PyObject *module, PyObject *guards) {
    (void)module;
    int grad_enabled = fwpy_is_grad_enabled();
    PyObject *tensors = grad_enabled < 0 ? NULL : PyList_New(0);
    int holds = tensors ? fwpy_guards_hold(guards, grad_enabled, tensors) : -1;
    if (holds > 0)
        return tensors;
    Py_XDECREF(tensors);
    return holds ? NULL : Py_NewRef(Py_None);
}
