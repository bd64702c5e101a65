#include "binding.h"

#define FAST(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

static PyMethodDef functions[] = {
    {"configure", fwpy_configure, METH_VARARGS, NULL},
    {"configure_profiler", fwpy_configure_profiler, METH_VARARGS, NULL},
    {"argument_tensors", fwpy_argument_tensors, METH_VARARGS, NULL},
    {"slots", FAST(fwpy_slots), NULL},
    {"set_slot", FAST(fwpy_set_slot), NULL},
    {"observe_frame", fwpy_observe_frame, METH_O, NULL},
    {"unobserved", FAST(fwpy_unobserved), NULL},
    {"traced", fwpy_traced, METH_VARARGS, NULL},
    {"member", FAST(fwpy_member), NULL},
    {"has_plain_attributes", fwpy_has_plain_attributes, METH_O, NULL},
    {"namespace", fwpy_namespace, METH_O, NULL},
    {"fingerprint", fwpy_fingerprint_bytes, METH_VARARGS, NULL},
    {"checklist", fwpy_checklist, METH_VARARGS, NULL},
    {"check_guards", fwpy_check_guards, METH_VARARGS, NULL},
    {"compile", fwpy_compile, METH_VARARGS, NULL},
    {"serves", fwpy_serves, METH_VARARGS, NULL},
    {"locate", fwpy_locate, METH_O, NULL},
    {"launches", fwpy_launches, METH_VARARGS, NULL},
    {"ingredients", fwpy_ingredients, METH_NOARGS, NULL},
    {"make_replay", fwpy_make_replay, METH_VARARGS, NULL},
    {"count_replays", fwpy_count_replays, METH_O, NULL},
    {"new_stream", fwpy_new_stream, METH_NOARGS, NULL},
    {"gpus", fwpy_gpus, METH_NOARGS, NULL},
    {"save", fwpy_save, METH_VARARGS, NULL},
    {"admits", fwpy_admits, METH_VARARGS, NULL},
    {"run", fwpy_run, METH_VARARGS, NULL},
    {"reserve_offsets", FAST(fwpy_reserve_offsets), NULL},
    {"count_steps", fwpy_count_steps, METH_O, NULL},
    {"make_sampler", fwpy_make_sampler, METH_VARARGS, NULL},
    {"advance", fwpy_advance, METH_VARARGS, NULL},
    {"confine", fwpy_confine, METH_VARARGS, NULL},
    {"compare", fwpy_compare, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "fusewright._native",
                                        .m_size = -1, .m_methods = functions};

static PyObject *new_bad_value(void) {
    PyObject *bases = PyTuple_Pack(2, PyExc_IndexError, PyExc_RuntimeError);
    PyObject *class =
        bases ? PyErr_NewException("fusewright._native.BadValueError", bases, NULL) : NULL;
    Py_XDECREF(bases);
    return class;
}

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *dispatcher = module ? PyType_FromSpec(&fwpy_dispatcher_spec) : NULL;
    fwpy_missing = dispatcher ? PyObject_CallNoArgs((PyObject *)&PyBaseObject_Type) : NULL;
    fwpy_bad_value = fwpy_missing ? new_bad_value() : NULL;
    if (!fwpy_bad_value || PyModule_AddObjectRef(module, "Dispatcher", dispatcher) < 0 ||
        PyModule_AddObjectRef(module, "MISSING", fwpy_missing) < 0 ||
        PyModule_AddObjectRef(module, "BadValueError", fwpy_bad_value) < 0 ||
        PyModule_AddStringConstant(module, "VERSION", FW_PACKAGE_VERSION) < 0)
        Py_CLEAR(module);
    Py_XDECREF(dispatcher);
    return module;
}
