/* Makes the replays that calls.c runs. */
#include "binding.h"

#include "runtime/cuda_graph.h"

static const char capsule_name[] = "fusewright.replay";

fw_replay *fwpy_replay_of(PyObject *capsule) {
    return capsule == Py_None ? NULL : PyCapsule_GetPointer(capsule, capsule_name);
}

static void destroy_replay(PyObject *capsule) {
    fw_replay_destroy(fwpy_replay_of(capsule));
    Py_XDECREF(PyCapsule_GetContext(capsule));
}

/* make_replay(plan, sizes, capturable, most_inner_bytes), as fw_replay_create. It may give None. */
PyObject *fwpy_make_replay(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *handle, *numbers;
    fw_sizes sizes;
    long long most_inner_bytes;
    if (!PyArg_ParseTuple(arguments, "OO&O!L", &handle, fwpy_read_sizes, &sizes, &PyList_Type,
                          &numbers, &most_inner_bytes))
        return NULL;
    const fw_plan *plan = fwpy_plan_of(handle);
    fw_ints capturable = {PyMem_New(int, (size_t)PyList_GET_SIZE(numbers)), 0, 0};
    if (!capturable.items)
        return PyErr_NoMemory();
    while (capturable.count < PyList_GET_SIZE(numbers)) {
        const int place = capturable.count++;
        capturable.items[place] = (int)PyLong_AsLong(PyList_GET_ITEM(numbers, place));
    }
    fw_replay *replay = NULL;
    const fw_status status =
        PyErr_Occurred() ? FW_OK
                         : fw_replay_create(plan, sizes, &capturable, most_inner_bytes, &replay);
    PyMem_Free(capturable.items);
    if (status != FW_OK)
        return fwpy_raise(status);
    if (!replay)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    PyObject *capsule = PyCapsule_New(replay, capsule_name, destroy_replay);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(handle));
    else
        fw_replay_destroy(replay);
    return capsule;
}

/* count_replays(replay) gives the fields of fw_replay_counts. */
PyObject *fwpy_count_replays(PyObject *module, PyObject *capsule) {
    (void)module;
    const fw_replay *replay = PyCapsule_GetPointer(capsule, capsule_name);
    if (!replay)
        return NULL;
    const fw_replay_counts counts = fw_count_replays(replay);
    return Py_BuildValue("LLLL", (long long)counts.runs, (long long)counts.captured,
                         (long long)counts.launched, (long long)counts.failed);
}

/* new_stream() gives the address of a stream of the current context that PyTorch never hands out.
 */
PyObject *fwpy_new_stream(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    void *stream = NULL;
    const fw_status status = fw_cuda_has_graphs()
                                 ? fw_cuda_new_stream(&stream)
                                 : fw_fail(FW_UNAVAILABLE, "the driver is too old");
    return status == FW_OK ? PyLong_FromVoidPtr(stream) : fwpy_raise(status);
}
