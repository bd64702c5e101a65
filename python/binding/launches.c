/* What it takes to build and launch a plan's kernels without this library. */
#include "binding.h"

#include "jit/compilers.h"
#include "jit/embedded.h"

/* Each buffer's number, its offset if it is in the workspace, and its bytes if it goes by value. */
static PyObject *describe_arguments(const fw_plan *plan, const fw_plan_step *step, fw_sizes sizes) {
    PyObject *list = PyList_New(0);
    for (int i = 0; i < step->buffers.count && list; i++) {
        const fw_buffer *buffer = &plan->memory.buffers.items[step->buffers.items[i]];
        fwpy_append(&list, Py_BuildValue("iLi", step->buffers.items[i],
                                         (long long)fw_size_at(buffer->offset, sizes),
                                         buffer->bytes_by_value));
    }
    return list;
}

/* Each as a TensorMap of fusewright/exporting/launchers.py. */
static PyObject *describe_maps(const fw_kernel *kernel, fw_sizes sizes) {
    PyObject *list = PyList_New(0);
    for (int i = 0; i < kernel->maps.count && list; i++) {
        const fw_tensor_map *map = &kernel->maps.items[i];
        const int bytes = fw_dtypes[map->dtype].bytes;
        PyObject *extents = PyList_New(0), *strides = PyList_New(0), *box = PyList_New(0);
        for (int axis = 0; axis < map->rank && extents && strides && box; axis++) {
            fwpy_append(&extents, PyLong_FromLongLong(fw_size_at(map->extents[axis], sizes)));
            fwpy_append(&box, PyLong_FromLong(fw_box_extent(map, axis)));
            if (axis)
                fwpy_append(&strides,
                            PyLong_FromLongLong(fw_size_at(map->strides[axis - 1], sizes)));
        }
        PyObject *windows = PyList_New(0);
        for (int axis = 0; map->windows->size && axis < map->rank - 2 && windows; axis++) {
            const fw_window window = map->windows[axis];
            fwpy_append(&windows, Py_BuildValue("iii", window.stride, -window.padding,
                                                fw_upper_corner(window)));
        }
        fwpy_append(&list,
                    Py_BuildValue("iiNLNNNN", map->buffer, bytes, PyBool_FromLong(map->rounds),
                                  (long long)fw_size_at(map->offset, sizes), extents, strides, box,
                                  windows));
    }
    return list;
}

static PyObject *describe_kernel(const fw_plan *plan, const fw_plan_step *step, fw_sizes sizes) {
    const fw_kernel *kernel = &step->kernel;
    const int64_t scratch =
        step->scratch == FW_NO_SCRATCH
            ? 0
            : fw_size_at(plan->memory.buffers.items[step->scratch].offset, sizes);
    PyObject *launches = PyList_New(0);
    for (int64_t place = 0; place < fw_launch_count(kernel, sizes) && launches; place++) {
        const fw_launch *launch = fw_launch_at(kernel, place);
        fwpy_append(&launches, Py_BuildValue("sLiiii", launch->entry,
                                             (long long)fw_count_at(&launch->blocks, sizes),
                                             launch->splits, launch->threads, launch->shared_bytes,
                                             launch->cluster[0] > FW_LARGEST_PORTABLE_CLUSTER));
    }
    return Py_BuildValue("NNLNNN", describe_arguments(plan, step, sizes),
                         fwpy_list_of(&step->draws), (long long)scratch, launches,
                         describe_maps(kernel, sizes),
                         PyBool_FromLong(fw_cpu_threads(fw_kernel_ops(kernel, sizes), 2) > 1));
}

static PyObject *describe_draws(const fw_plan *plan, const fw_plan_step *step, fw_sizes sizes) {
    PyObject *list = PyList_New(0);
    for (int i = 0; i < step->draws.count && list; i++) {
        unsigned long long blocks = fw_draw_blocks(&plan->draws.items[step->draws.items[i]], sizes);
        fwpy_append(&list, Py_BuildValue("iK", step->draws.items[i], blocks));
    }
    return list;
}

/* launches(plan, sizes) gives each step's kind, what it does, and the buffers that it ends. */
PyObject *fwpy_launches(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *capsule;
    fw_sizes sizes;
    const fw_plan *plan = PyArg_ParseTuple(arguments, "OO&", &capsule, fwpy_read_sizes, &sizes)
                              ? fwpy_plan_of(capsule)
                              : NULL;
    PyObject *list = plan ? PyList_New(0) : NULL;
    for (int i = 0; list && i < plan->steps.count; i++) {
        const fw_plan_step *step = &plan->steps.items[i];
        PyObject *ended = fwpy_list_of(&step->expired);
        if (step->kind == FW_STEP_EXTERNAL)
            fwpy_append(&list, Py_BuildValue("siN", "external", step->external, ended));
        else if (step->kernel.source)
            fwpy_append(&list,
                        Py_BuildValue("sNN", "kernel", describe_kernel(plan, step, sizes), ended));
        else
            fwpy_append(&list,
                        Py_BuildValue("sNN", "seed", describe_draws(plan, step, sizes), ended));
    }
    return list;
}

/* ingredients() gives the skeletons' files, and the C compiler's flags for each attempt. */
PyObject *fwpy_ingredients(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *files = PyList_New(0), *attempts = PyList_New(0);
    for (int i = 0; i < fw_embedded_count && files; i++)
        fwpy_append(&files, Py_BuildValue("ss", fw_embedded[i].name, fw_embedded[i].text));
    const char *flags[FW_MOST_CC_FLAGS];
    for (int attempt = 0; attempts && fw_cc_flags(attempt, flags); attempt++) {
        PyObject *list = PyList_New(0);
        for (const char **flag = flags; *flag && list; flag++)
            fwpy_append(&list, PyUnicode_FromString(*flag));
        fwpy_append(&attempts, list);
    }
    return Py_BuildValue("NN", files, attempts);
}
