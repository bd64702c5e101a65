/* Confines the process of one of the judge's candidates. */
#include "binding.h"

#include "judge/confine.h"

/* confine([(path as bytes, access), ...], for_profiler). With None, it only raises if it cannot. */
PyObject *fwpy_confine(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *listed;
    int for_profiler;
    if (!PyArg_ParseTuple(arguments, "Op", &listed, &for_profiler))
        return NULL;
    const Py_ssize_t count = listed == Py_None ? 0 : PyList_Size(listed);
    fw_grant *grants = count < 0 ? NULL : PyMem_New(fw_grant, count + 1);
    if (!grants)
        return count < 0 ? NULL : PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        int access;
        if (!PyArg_ParseTuple(PyList_GET_ITEM(listed, i), "yi", &grants[i].path, &access)) {
            PyMem_Free(grants);
            return NULL;
        }
        grants[i].access = (fw_access)(access & FW_MAY_OWN);
    }
    const fw_status status =
        listed == Py_None ? fw_can_confine() : fw_confine(grants, (int)count, for_profiler);
    PyMem_Free(grants);
    return status == FW_OK ? Py_NewRef(Py_None) : fwpy_raise(status);
}
