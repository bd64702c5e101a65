/* Lets fusewright/capture/python/observer.py watch Python code as it runs. This file alone knows
 * how CPython lays out a frame. The caller works out the stack's depth from the bytecode, since the
 * interpreter keeps it in a register. */
#define Py_BUILD_CORE_MODULE 1
#include "binding.h"

#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#endif

PyObject *fwpy_missing;

/* A borrowed reference, or NULL for an empty slot. */
static PyObject *slot_at(PyFrameObject *frame, Py_ssize_t index) {
#if PY_VERSION_HEX >= 0x030E0000
    _PyStackRef slot = frame->f_frame->localsplus[index];
    return PyStackRef_IsNull(slot) || PyStackRef_IsTaggedInt(slot)
               ? NULL
               : PyStackRef_AsPyObjectBorrow(slot);
#else
    return frame->f_frame->localsplus[index];
#endif
}

static void set_slot(PyFrameObject *frame, Py_ssize_t index, PyObject *value) {
#if PY_VERSION_HEX >= 0x030E0000
    _PyStackRef old = frame->f_frame->localsplus[index];
    frame->f_frame->localsplus[index] = PyStackRef_FromPyObjectNew(value);
    PyStackRef_XCLOSE(old);
#else
    Py_XSETREF(frame->f_frame->localsplus[index], Py_NewRef(value));
#endif
}

static PyFrameObject *as_frame(PyObject *object) {
    if (PyFrame_Check(object))
        return (PyFrameObject *)object;
    PyErr_SetString(PyExc_TypeError, "expected a frame");
    return NULL;
}

/* Parses (frame, index, other), and checks that `index` is within the frame. */
static PyFrameObject *frame_and_index(PyObject *const *arguments, Py_ssize_t count,
                                      Py_ssize_t *index) {
    if (count != 3)
        return (PyFrameObject *)PyErr_Format(PyExc_TypeError, "expected three arguments");
    PyFrameObject *frame = as_frame(arguments[0]);
    if (!frame)
        return NULL;
    PyCodeObject *code = PyFrame_GetCode(frame);
    Py_ssize_t slots = code->co_nlocalsplus + code->co_stacksize;
    Py_DECREF(code);
    *index = PyLong_AsSsize_t(arguments[1]);
    if (*index < 0 || *index > slots)
        return (PyFrameObject *)PyErr_Format(PyExc_IndexError, "the frame has no such slot");
    return frame;
}

/* slots(frame, start, stop) counts from the first variable on through the stack. An empty slot
 * gives MISSING. */
PyObject *fwpy_slots(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Py_ssize_t start = 0;
    PyFrameObject *frame = frame_and_index(arguments, count, &start);
    Py_ssize_t stop = frame ? PyLong_AsSsize_t(arguments[2]) : -1;
    PyObject *values = stop < 0 ? NULL : PyTuple_New(stop - start);
    for (Py_ssize_t i = start; values && i < stop; i++) {
        PyObject *value = slot_at(frame, i);
        PyTuple_SET_ITEM(values, i - start, Py_NewRef(value ? value : fwpy_missing));
    }
    return values;
}

PyObject *fwpy_set_slot(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Py_ssize_t index = 0;
    PyFrameObject *frame = frame_and_index(arguments, count, &index);
    if (!frame)
        return NULL;
    set_slot(frame, index, arguments[2]);
    Py_RETURN_NONE;
}

/* Marks a frame as observed, and returns the function that it runs. */
PyObject *fwpy_observe_frame(PyObject *module, PyObject *object) {
    (void)module;
    PyFrameObject *frame = as_frame(object);
    if (!frame)
        return NULL;
    frame->f_trace_opcodes = 1;
#if PY_VERSION_HEX >= 0x030E0000
    return PyStackRef_AsPyObjectNew(frame->f_frame->f_funcobj);
#elif PY_VERSION_HEX >= 0x030C0000
    return Py_NewRef(frame->f_frame->f_funcobj);
#else
    return Py_NewRef((PyObject *)frame->f_frame->f_func);
#endif
}

/* unobserved(function, *arguments) calls at full speed, with no events. */
PyObject *fwpy_unobserved(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count < 1)
        return PyErr_Format(PyExc_TypeError, "expected a function");
    PyThreadState *thread = PyThreadState_Get();
    PyThreadState_EnterTracing(thread);
    PyObject *result = PyObject_Vectorcall(arguments[0], arguments + 1, (size_t)count - 1, NULL);
    PyThreadState_LeaveTracing(thread);
    return result;
}

/* Unlike a function given to sys.settrace, this one stays in place after it raises. */
static int on_event(PyObject *handlers, PyFrameObject *frame, int event, PyObject *unused) {
    (void)unused;
    if (event != PyTrace_CALL && event != PyTrace_OPCODE)
        return 0;
    PyObject *done =
        PyObject_CallOneArg(PyTuple_GET_ITEM(handlers, event == PyTrace_OPCODE), (PyObject *)frame);
    Py_XDECREF(done);
    return done ? 0 : -1;
}

/* traced((on_start, on_instruction), function) is for Python 3.11, which has no sys.monitoring. */
PyObject *fwpy_traced(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *handlers, *function, *on_start, *on_instruction;
    if (!PyArg_ParseTuple(arguments, "O!O", &PyTuple_Type, &handlers, &function) ||
        !PyArg_ParseTuple(handlers, "OO", &on_start, &on_instruction))
        return NULL;
    PyThreadState *thread = PyThreadState_Get();
    Py_tracefunc outer = thread->c_tracefunc;
    PyObject *outer_state = Py_XNewRef(thread->c_traceobj);
    PyEval_SetTrace(on_event, handlers);
    PyObject *result = PyObject_CallNoArgs(function), *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyEval_SetTrace(outer, outer_state);
    PyErr_Restore(type, value, traceback);
    Py_XDECREF(outer_state);
    return result;
}

/* The member of a class or of its bases, with no descriptor applied; or else MISSING. */
PyObject *fwpy_member(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count != 2 || !PyType_Check(arguments[0]) || !PyUnicode_Check(arguments[1]))
        return PyErr_Format(PyExc_TypeError, "expected a class and a name");
    return Py_NewRef(fwpy_member_of((PyTypeObject *)arguments[0], arguments[1]));
}

/* Whether a class finds its instances' attributes as `object` does. */
PyObject *fwpy_has_plain_attributes(PyObject *module, PyObject *class) {
    (void)module;
    return PyBool_FromLong(PyType_Check(class) &&
                           ((PyTypeObject *)class)->tp_getattro == PyObject_GenericGetAttr);
}

/* An object's __dict__, whatever its class has made of that name; or else None. */
PyObject *fwpy_namespace(PyObject *module, PyObject *object) {
    (void)module;
    PyObject *namespace = PyObject_GenericGetDict(object, NULL);
    if (namespace || !PyErr_ExceptionMatches(PyExc_AttributeError))
        return namespace;
    PyErr_Clear();
    Py_RETURN_NONE;
}
