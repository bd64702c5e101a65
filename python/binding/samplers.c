/* Compiles and runs samplers. */
#include "binding.h"

#include "mcmc/sampler.h"

static const char capsule_name[] = "fusewright.sampler";

static void destroy_sampler(PyObject *capsule) {
    fw_sampler_destroy(PyCapsule_GetPointer(capsule, capsule_name));
}

static PyObject *describe(fw_sampler *sampler) {
    PyObject *capsule = PyCapsule_New(sampler, capsule_name, destroy_sampler);
    if (!capsule) {
        fw_sampler_destroy(sampler);
        return NULL;
    }
    const fw_sampler_shape *shape = &sampler->shape;
    return Py_BuildValue("NziLLLsz", capsule, sampler->prologue, sampler->data_count,
                         (long long)sampler->built.scratch_bytes,
                         (long long)fw_watched_chains(shape) * fw_report_length(shape),
                         (long long)fw_adaptation_length(shape), sampler->built.source,
                         sampler->notes);
}

/* make_sampler(text, gpu, (method, is_double, chains, dimensions, values, is_dense, is_precise),
 * inspected) gives the fields of mcmc.kernels.Sampler. A density that cannot be compiled raises
 * ValueError(reason, origin, external). */
PyObject *fwpy_make_sampler(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *text;
    Py_ssize_t length;
    int is_double, is_dense, is_precise;
    long long chains, dimensions, values;
    PyObject *inspected;
    fw_target target;
    fw_sampler_options options = {0};
    if (!PyArg_ParseTuple(arguments, "z#i(ipLLLpp)O", &text, &length, &options.gpu,
                          &options.shape.method, &is_double, &chains, &dimensions, &values,
                          &is_dense, &is_precise, &inspected) ||
        !fwpy_read_target(inspected, &target, &options.inspected))
        return NULL;
    options.shape = (fw_sampler_shape){
        options.shape.method, is_double ? FW_F64 : FW_F32, chains, dimensions, values, is_dense};
    options.is_precise = is_precise;
    fw_graph *graph = NULL;
    fw_sampler *sampler = NULL;
    fw_obstacle obstacle = {FW_NO_ORIGIN, -1};
    PyThreadState *thread = PyEval_SaveThread();
    fw_status status = text ? fw_graph_parse(text, (size_t)length, &graph) : FW_OK;
    if (status == FW_OK)
        status = fw_sampler_create(graph, &options, &sampler, &obstacle);
    fw_graph_destroy(graph);
    PyEval_RestoreThread(thread);
    if (status != FW_INVALID)
        return status == FW_OK ? describe(sampler) : fwpy_raise(status);
    PyObject *why = Py_BuildValue("sii", fw_last_error(), obstacle.origin, obstacle.external);
    if (why)
        PyErr_SetObject(PyExc_ValueError, why);
    Py_XDECREF(why);
    return NULL;
}

typedef struct evaluator {
    PyObject *function;
    const fw_sampler *sampler;
    bool failed;
} evaluator;

static void evaluate(void *host, int output, const void *points, void *results) {
    evaluator *in = host;
    if (in->failed)
        return;
    const fw_sampler_shape *shape = &in->sampler->shape;
    Py_ssize_t chains = in->sampler->built.tile_chains;
    Py_ssize_t row_bytes = chains * fw_dtypes[shape->dtype].bytes;
    Py_ssize_t bytes = row_bytes * shape->dimensions;
    Py_ssize_t result_bytes = output == FW_LOG_DENSITY ? chains * (Py_ssize_t)sizeof(double)
                              : output == FW_GRADIENT  ? bytes
                                                       : row_bytes * shape->values;
    PyObject *answer = PyObject_CallFunction(
        in->function, "iNN", output, PyMemoryView_FromMemory((char *)points, bytes, PyBUF_WRITE),
        PyMemoryView_FromMemory(results, result_bytes, PyBUF_WRITE));
    in->failed = !answer;
    Py_XDECREF(answer);
}

static bool read_addresses(PyObject *tensors, void **addresses, Py_ssize_t count) {
    if (PyTuple_Size(tensors) != count) {
        PyErr_Format(PyExc_ValueError, "the sampler takes %zd tensors here", count);
        return false;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *tensor = PyTuple_GetItem(tensors, i);
        if (tensor != Py_None && !fwpy_address_of(tensor, &addresses[i]))
            return false;
    }
    return true;
}

/* In the order of mcmc.chains.Buffers. */
static bool read_buffers(PyObject *tensors, fw_run *run) {
    void *addresses[11] = {0}, **next = addresses;
    if (!read_addresses(tensors, addresses, FW_COUNT(addresses)))
        return false;
    run->arguments.position = *next++;
    run->arguments.tallies = *next++;
    run->arguments.kept = *next++;
    run->arguments.statistics = *next++;
    run->arguments.moments = *next++;
    run->tuning = *next++;
    run->adaptation = *next++;
    run->arguments.gradient = *next++;
    run->arguments.scale = *next++;
    run->arguments.reports = *next++;
    run->arguments.scratch = *next;
    return true;
}

/* advance(sampler, (seed, first_chain, warmup, thin, draws, target_acceptance), buffers, data,
 * evaluate, gpu, threads, step, seconds) returns the steps done, or -1 if warm-up has stalled. With
 * no seconds, it starts the run. */
PyObject *fwpy_advance(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *capsule, *buffers, *data;
    long long step;
    double seconds;
    int gpu;
    evaluator host = {0};
    fw_run run = {.is_abandoned = &host.failed};
    fw_sampler_arguments *given = &run.arguments;
    if (!PyArg_ParseTuple(arguments, "O(KLLLLd)O!O!OiiLd", &capsule, &given->seed,
                          &given->first_chain, &given->warmup, &given->thin, &given->draws,
                          &run.target_acceptance, &PyTuple_Type, &buffers, &PyTuple_Type, &data,
                          &host.function, &gpu, &run.threads, &step, &seconds))
        return NULL;
    host.sampler = PyCapsule_GetPointer(capsule, capsule_name);
    if (!host.sampler || !read_buffers(buffers, &run) ||
        !read_addresses(data, (void **)given->data, host.sampler->data_count) ||
        (gpu >= 0 && !fwpy_current_stream(gpu, &run.stream)))
        return NULL;
    run.step = step;
    given->host = &host;
    given->evaluate = host.function == Py_None ? NULL : evaluate;
    PyThreadState *thread = given->evaluate ? NULL : PyEval_SaveThread();
    fw_status status = seconds > 0 ? fw_sampler_advance(host.sampler, &run, seconds)
                                   : fw_sampler_start(host.sampler, &run);
    if (thread)
        PyEval_RestoreThread(thread);
    if (host.failed)
        return NULL;
    return status == FW_OK ? PyLong_FromLongLong(run.has_stalled ? -1 : run.step)
                           : fwpy_raise(status);
}
