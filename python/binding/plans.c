/* Compiles plans, and describes them to Python. */
#include "binding.h"

#include <string.h>

#include "jit/jit.h"

static const char capsule_name[] = "fusewright.plan";

const fw_plan *fwpy_plan_of(PyObject *capsule) {
    return PyCapsule_GetPointer(capsule, capsule_name);
}

static void destroy_plan(PyObject *capsule) {
    fw_plan *plan = PyCapsule_GetPointer(capsule, capsule_name);
    fwpy_drop_spare(plan);
    fw_plan_destroy(plan);
}

PyObject *fwpy_bad_value;

PyObject *fwpy_raise(fw_status status) {
    PyObject *type = status == FW_INVALID         ? PyExc_ValueError
                     : status == FW_OUT_OF_RANGE  ? fwpy_bad_value
                     : status == FW_OUT_OF_MEMORY ? PyExc_MemoryError
                                                  : PyExc_RuntimeError;
    return PyErr_Format(type, "fusewright: %s", fw_last_error());
}

void fwpy_append(PyObject **list, PyObject *item) {
    if (!item || PyList_Append(*list, item) < 0)
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

PyObject *fwpy_list_of(const fw_ints *numbers) {
    PyObject *list = PyList_New(0);
    for (int i = 0; i < numbers->count && list; i++)
        fwpy_append(&list, PyLong_FromLong(numbers->items[i]));
    return list;
}

static PyObject *describe_kernels(const fw_plan *plan, fw_sizes sizes) {
    PyObject *list = PyList_New(0);
    for (int i = 0; i < plan->steps.count && list; i++) {
        const fw_plan_step *step = &plan->steps.items[i];
        if (step->kernel.source)
            fwpy_append(&list, Py_BuildValue("sNsis", step->kernel.name,
                                             fwpy_list_of(&step->origins), step->kernel.source,
                                             (int)fw_launch_count(&step->kernel, sizes),
                                             step->notes ? step->notes : ""));
    }
    return list;
}

static PyObject *describe_externals(const fw_plan *plan) {
    PyObject *list = PyList_New(0);
    for (int i = 0; i < plan->steps.count && list; i++) {
        const fw_plan_step *step = &plan->steps.items[i];
        if (step->kind == FW_STEP_EXTERNAL)
            fwpy_append(&list,
                        Py_BuildValue("iNNNN", step->external,
                                      PyBool_FromLong(step->callee != FW_LIBRARY),
                                      fwpy_list_of(&step->buffers), fwpy_list_of(&step->results),
                                      fwpy_describe_library_call(step->library)));
    }
    return list;
}

static bool is_read_from_c(const fw_plan *plan, int buffer) {
    for (int i = 0; i < plan->steps.count; i++)
        if ((plan->steps.items[i].kernel.source || plan->steps.items[i].callee == FW_LIBRARY) &&
            fw_ints_find(&plan->steps.items[i].buffers, buffer) >= 0)
            return true;
    return false;
}

static PyObject *describe_buffers(const fw_plan *plan) {
    static const char *const kinds[] = {"input", "hosted", "result", "workspace"};
    PyObject *list = PyList_New(0);
    for (int i = 0; i < plan->memory.buffers.count && list; i++) {
        const fw_buffer *buffer = &plan->memory.buffers.items[i];
        fwpy_append(&list,
                    Py_BuildValue("ssNNN", kinds[buffer->kind], fw_dtypes[buffer->dtype].name,
                                  fwpy_describe_size(buffer->elements),
                                  fwpy_describe_size(buffer->offset),
                                  PyBool_FromLong(is_read_from_c(plan, i))));
    }
    return list;
}

bool fwpy_read_target(PyObject *given, fw_target *target, const fw_target **inspected) {
    *inspected = given == Py_None ? NULL : target;
    if (*inspected &&
        !PyArg_ParseTuple(given, "iii", &target->architecture, &target->multiprocessors,
                          &target->threads_per_multiprocessor))
        return false;
    target->is_gpu = *inspected && target->architecture;
    return true;
}

/* compile(text, gpu, sizes, inspected, preference, compiles, hosts_libraries, lends_workspace):
 * `gpu` is a device number or -1. */
PyObject *fwpy_compile(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *text;
    Py_ssize_t length;
    PyObject *inspected;
    int preference, compiles = 1, hosts_libraries = 0, lends_workspace = 0;
    fw_target target = {0};
    fw_plan_options options = {.has_host = true};
    if (!PyArg_ParseTuple(arguments, "s#iO&Oi|ppp", &text, &length, &options.device,
                          fwpy_read_sizes, &options.sizes, &inspected, &preference, &compiles,
                          &hosts_libraries, &lends_workspace) ||
        !fwpy_read_target(inspected, &target, &options.inspected))
        return NULL;
    options.device_type = options.device < 0 ? FW_DEVICE_CPU : FW_DEVICE_CUDA;
    options.hosts_libraries = hosts_libraries;
    options.lends_workspace = lends_workspace;
    options.skips_compiler = options.inspected && !compiles;
    options.preference = (fw_preference)preference;

    fw_graph *graph;
    fw_plan *plan = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    fw_status status = fw_graph_parse(text, (size_t)length, &graph);
    if (status == FW_OK)
        status = fw_plan_create(graph, &options, &plan);
    fw_graph_destroy(graph);
    PyEval_RestoreThread(thread);
    if (status != FW_OK)
        return fwpy_raise(status);
    PyObject *capsule = PyCapsule_New(plan, capsule_name, destroy_plan);
    if (!capsule) {
        fw_plan_destroy(plan);
        return NULL;
    }
    return Py_BuildValue("NNNNNNi", capsule, describe_kernels(plan, options.sizes),
                         describe_externals(plan), describe_buffers(plan),
                         fwpy_list_of(&plan->outputs),
                         fwpy_describe_size(plan->memory.workspace_bytes), plan->compiled_count);
}

PyObject *fwpy_serves(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *capsule;
    fw_sizes sizes;
    if (!PyArg_ParseTuple(arguments, "OO&", &capsule, fwpy_read_sizes, &sizes))
        return NULL;
    const fw_plan *plan = fwpy_plan_of(capsule);
    return plan ? PyBool_FromLong(fw_plan_serves(plan, sizes)) : NULL;
}

/* locate(name) says where "cc", "nvrtc" or "cache" is, or raises what is wrong. */
PyObject *fwpy_locate(PyObject *module, PyObject *name) {
    (void)module;
    if (PyUnicode_CompareWithASCIIString(name, "cache") == 0) {
        fw_path folder;
        fw_status status = fw_cache_folder(&folder);
        return status == FW_OK ? PyUnicode_DecodeFSDefault(folder.text) : fwpy_raise(status);
    }
    fw_identity identity;
    fw_target target = {.is_gpu = PyUnicode_CompareWithASCIIString(name, "nvrtc") == 0};
    fw_status status = fw_identify(&target, &identity);
    if (status != FW_OK)
        return fwpy_raise(status);
    return PyUnicode_DecodeFSDefaultAndSize(identity.text,
                                            (Py_ssize_t)strcspn(identity.text, "\n"));
}

/* gpus() gives each typical card's architecture, multiprocessors, and threads of each. */
PyObject *fwpy_gpus(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *list = PyList_New(0);
    for (int i = 0; i < fw_gpu_count && list; i++) {
        const fw_target *card = &fw_gpus[i].typical;
        fwpy_append(&list, Py_BuildValue("iii", card->architecture, card->multiprocessors,
                                         card->threads_per_multiprocessor));
    }
    return list;
}
