/* What a call that changes tensors in place owes them. */
#include "binding.h"

#include <stdlib.h>

typedef struct span {
    uintptr_t start, end;
    bool is_written;
} span;

static int by_start(const void *a, const void *b) {
    uintptr_t one = ((const span *)a)->start, other = ((const span *)b)->start;
    return (one > other) - (one < other);
}

static bool are_apart(span *spans, Py_ssize_t count) {
    qsort(spans, (size_t)count, sizeof *spans, by_start);
    uintptr_t end = 0, written_end = 0;
    for (const span *next = spans; next < spans + count; next++) {
        if (next->start == next->end)
            continue;
        if (next->start < (next->is_written ? end : written_end))
            return false;
        end = next->end > end ? next->end : end;
        written_end = next->is_written && next->end > written_end ? next->end : written_end;
    }
    return true;
}

static PyObject *input_of(PyObject *call, PyObject *tensors, Py_ssize_t position) {
    PyObject *number = PyTuple_GetItem(PyTuple_GetItem(call, CALL_INPUTS), position);
    return number ? PyList_GetItem(tensors, PyLong_AsSsize_t(number)) : NULL;
}

int fwpy_writes_are_apart(PyObject *call, PyObject *tensors) {
    PyObject *written = PyTuple_GetItem(call, CALL_WRITTEN);
    Py_ssize_t count = PyTuple_Size(PyTuple_GetItem(call, CALL_INPUTS));
    if (!PyTuple_Size(written))
        return 1;
    span *spans = PyMem_Calloc((size_t)count, sizeof *spans);
    if (!spans) {
        PyErr_NoMemory();
        return -1;
    }
    bool measured = true;
    for (Py_ssize_t i = 0; i < count && measured; i++) {
        PyObject *tensor = input_of(call, tensors, i);
        measured = tensor && fwpy_span_of(tensor, &spans[i].start, &spans[i].end);
    }
    for (Py_ssize_t i = 0; i < PyTuple_Size(written) && measured; i++)
        spans[PyLong_AsSsize_t(PyTuple_GetItem(written, i))].is_written = true;
    int answer = measured ? are_apart(spans, count) : -1;
    PyMem_Free(spans);
    return answer;
}

PyObject *fwpy_admits(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *call, *tensors;
    int answer = PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &call, &PyList_Type, &tensors)
                     ? fwpy_writes_are_apart(call, tensors)
                     : -1;
    return answer < 0 ? NULL : PyBool_FromLong(answer);
}

bool fwpy_note_writes(PyObject *call, PyObject *tensors) {
    PyObject *written = PyTuple_GetItem(call, CALL_VERSIONED);
    Py_ssize_t count = PyTuple_Size(written);
    if (!count)
        return true;
    PyObject *changed = PyList_New(count);
    for (Py_ssize_t i = 0; i < count && changed; i++)
        PyList_SetItem(
            changed, i,
            Py_XNewRef(input_of(call, tensors, PyLong_AsSsize_t(PyTuple_GetItem(written, i)))));
    PyObject *done = changed ? PyObject_CallFunctionObjArgs(PyTuple_GetItem(call, CALL_NOTE_WRITES),
                                                            changed, NULL)
                             : NULL;
    Py_XDECREF(changed);
    Py_XDECREF(done);
    return done;
}
