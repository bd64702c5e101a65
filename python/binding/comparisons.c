/* Compares outputs with their references. */
#include "binding.h"

#include "judge/compare.h"

static bool address_or_null(PyObject *tensor, void *address) {
    return tensor == Py_None || fwpy_address_of(tensor, address);
}

/* compare((output, eager, exact), aside, partials, count, are_integers, scale, tolerance, gpu)
 * gives the fields of fw_distance. The tensors are contiguous. */
PyObject *fwpy_compare(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *output, *eager, *exact, *aside, *partials;
    fw_compared slice = {0};
    int gpu;
    void *stream = NULL;
    if (!PyArg_ParseTuple(arguments, "(OOO)OOLLddi", &output, &eager, &exact, &aside, &partials,
                          &slice.count, &slice.are_integers, &slice.scale, &slice.tolerance,
                          &gpu) ||
        !address_or_null(output, &slice.output) || !address_or_null(eager, &slice.eager) ||
        !address_or_null(exact, &slice.exact) || !address_or_null(aside, &slice.aside) ||
        !address_or_null(partials, &slice.partials) ||
        (gpu >= 0 && !fwpy_current_stream(gpu, &stream)))
        return NULL;
    fw_distance found;
    PyThreadState *thread = PyEval_SaveThread();
    fw_status status = fw_compare(&slice, gpu, stream, &found);
    PyEval_RestoreThread(thread);
    return status == FW_OK
               ? Py_BuildValue("dddddd", found.error, found.eager_error, found.size,
                               found.largest_difference, found.mismatches, found.not_close)
               : fwpy_raise(status);
}
