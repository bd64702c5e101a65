/* Runs a plan with PyTorch as its host. The GIL is free while kernels run or launch. */
#include "binding.h"

#include "runtime/cuda.h"

enum {
    STREAMS_ON_STACK = 16,
    /* A graph holds its workspace's address. So one of up to this size is kept for the next replay
     * on its stream, of any plan. A larger one comes back from PyTorch's allocator where it was. */
    MOST_KEPT_WORKSPACE_BYTES = 64 << 20,
    MOST_KEPT_WORKSPACES = 8
};

/* The fields of fusewright.runtime.graphs.GraphMemory. */
enum { GRAPH_WORKSPACES, GRAPH_BEGIN_CAPTURE };

typedef struct python_host {
    fw_host host;
    const fw_plan *plan;
    PyObject *call;
    PyObject *buffers; /* a list of tensors, None where there is none yet or any more */
    PyThreadState *thread;
    bool is_profiled;
    PyObject *range;   /* of the kernel that is running, in torch.profiler's record */
    fw_replay *replay; /* NULL if this run is to be plain launches */
    PyObject *workspace, *stream_key; /* the key is set if the workspace is to be kept */
    PyObject *end_capture;
} python_host;

static PyObject *profiler_globals, *profiler_flag, *range_class;

PyObject *fwpy_configure_profiler(PyObject *module, PyObject *arguments) {
    (void)module;
    if (!PyArg_ParseTuple(arguments, "O!UO", &PyDict_Type, &profiler_globals, &profiler_flag,
                          &range_class))
        return NULL;
    Py_INCREF(arguments);
    Py_RETURN_NONE;
}

/* Consumes the result. A fault of the profiler's, or in starting a capture, does not fail the call.
 */
static void report_failure(PyObject *result) {
    if (!result)
        PyErr_WriteUnraisable(NULL);
    Py_XDECREF(result);
}

static void before_launch(fw_host *host, const char *name) {
    python_host *self = (python_host *)host;
    if (self->is_profiled) {
        self->range = PyObject_CallFunction(range_class, "s", name);
        report_failure(self->range ? PyObject_CallMethod(self->range, "__enter__", NULL) : NULL);
    }
    self->thread = PyEval_SaveThread();
}

static void after_launch(fw_host *host) {
    python_host *self = (python_host *)host;
    PyEval_RestoreThread(self->thread);
    if (self->range)
        report_failure(
            PyObject_CallMethod(self->range, "__exit__", "OOO", Py_None, Py_None, Py_None));
    Py_CLEAR(self->range);
}

static PyObject *field(const python_host *self, int number) {
    return PyTuple_GetItem(self->call, number);
}

/* A borrowed reference. */
static PyObject *tensor_for(python_host *self, int buffer) {
    PyObject *tensor = PyList_GetItem(self->buffers, buffer);
    if (tensor != Py_None)
        return tensor;
    tensor = PyObject_Call(field(self, CALL_ALLOCATE),
                           PyTuple_GetItem(field(self, CALL_ALLOCATIONS), buffer), NULL);
    return tensor && PyList_SetItem(self->buffers, buffer, tensor) == 0 ? tensor : NULL;
}

static bool address(fw_host *host, int buffer, void **data) {
    python_host *self = (python_host *)host;
    PyObject *tensor = tensor_for(self, buffer);
    return tensor && fwpy_address_of(tensor, data);
}

static void release(fw_host *host, int buffer) {
    python_host *self = (python_host *)host;
    PyList_SetItem(self->buffers, buffer, Py_NewRef(Py_None));
}

/* No kernel fills an empty tensor, so nothing has asked for it yet. The whole workspace stands for
 * a buffer that lies in it. */
static bool allocate_all(python_host *self, const fw_ints *buffers) {
    for (const int *buffer = buffers->items; buffer < buffers->items + buffers->count; buffer++)
        if (self->plan->memory.buffers.items[*buffer].kind == FW_BUFFER_WORKSPACE)
            PyList_SetItem(self->buffers, *buffer, Py_NewRef(self->workspace));
        else if (!tensor_for(self, *buffer))
            return false;
    return true;
}

static bool run_external(fw_host *host, const fw_plan_step *step) {
    python_host *self = (python_host *)host;
    PyObject *external = PyTuple_GetItem(field(self, CALL_EXTERNALS), step->external);
    PyObject *done = allocate_all(self, &step->buffers)
                         ? PyObject_CallFunctionObjArgs(external, self->buffers, NULL)
                         : NULL;
    Py_XDECREF(done);
    return done;
}

static bool reserve(fw_host *host, uint64_t blocks, bool capturing, fw_stream *stream) {
    python_host *self = (python_host *)host;
    PyObject *count = PyLong_FromUnsignedLongLong(blocks);
    PyObject *answer = count ? PyObject_CallFunctionObjArgs(field(self, CALL_RESERVE), count,
                                                            capturing ? Py_True : Py_False, NULL)
                             : NULL;
    Py_XDECREF(count);
    PyObject *jump = Py_None;
    unsigned long long key = 0, counter = 0;
    void *jump_address = NULL;
    bool reserved = answer && PyArg_ParseTuple(answer, "KKO", &key, &counter, &jump) &&
                    (jump == Py_None || (PyList_Append(self->buffers, jump) == 0 &&
                                         fwpy_address_of(jump, &jump_address)));
    *stream = (fw_stream){key, counter, jump_address};
    Py_XDECREF(answer);
    return reserved;
}

static PyObject *list_buffers(const python_host *self, const fw_plan *plan, PyObject *tensors) {
    PyObject *buffers = PyList_New(plan->memory.buffers.count), *inputs = field(self, CALL_INPUTS);
    for (int i = 0; i < plan->memory.buffers.count && buffers; i++) {
        PyObject *tensor = Py_None;
        if (i < plan->input_count)
            tensor = PyList_GetItem(tensors, PyLong_AsSsize_t(PyTuple_GetItem(inputs, i)));
        if (tensor)
            PyList_SetItem(buffers, i, Py_NewRef(tensor));
        else
            Py_CLEAR(buffers);
    }
    return buffers;
}

static PyObject *graph_memory(const python_host *self, int number) {
    return PyTuple_GetItem(field(self, CALL_GRAPH_MEMORY), number);
}

static bool begin_capture(fw_host *host, void **stream) {
    python_host *self = (python_host *)host;
    PyObject *answer = PyObject_CallNoArgs(graph_memory(self, GRAPH_BEGIN_CAPTURE)), *end;
    unsigned long long address;
    const bool begins =
        answer && answer != Py_None && PyArg_ParseTuple(answer, "KO", &address, &end);
    if (begins) {
        *stream = (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
        self->end_capture = Py_NewRef(end);
    }
    report_failure(answer);
    return begins;
}

/* A step's error means only that it cannot be captured, but an interruption ends the run. */
static bool end_capture(fw_host *host) {
    python_host *self = (python_host *)host;
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear();
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *done = PyObject_CallNoArgs(self->end_capture);
    Py_CLEAR(self->end_capture);
    Py_XDECREF(done);
    if (type)
        PyErr_Restore(type, value, traceback);
    return done && !type;
}

/* Takes the stream's kept workspace if that is large enough. No other run can then have it. */
static bool take_kept_workspace(python_host *self, int64_t bytes) {
    PyObject *workspaces = graph_memory(self, GRAPH_WORKSPACES);
    self->stream_key = PyLong_FromVoidPtr(self->host.stream);
    PyObject *kept =
        self->stream_key ? Py_XNewRef(PyDict_GetItemWithError(workspaces, self->stream_key)) : NULL;
    uintptr_t start = 0, end = 0;
    if (kept && PyDict_DelItem(workspaces, self->stream_key) == 0 &&
        fwpy_span_of(kept, &start, &end) && end - start >= (uintptr_t)bytes)
        self->workspace = Py_NewRef(kept);
    Py_XDECREF(kept);
    return !PyErr_Occurred();
}

static bool keep_workspace(const python_host *self) {
    if (self->workspace && !self->plan->context)
        return fwpy_keep_spare(self->plan, self->workspace, self->host.workspace,
                               fw_size_at(self->plan->memory.workspace_bytes, self->host.sizes));
    PyObject *workspaces = self->stream_key ? graph_memory(self, GRAPH_WORKSPACES) : NULL;
    return !workspaces || PyDict_GET_SIZE(workspaces) >= MOST_KEPT_WORKSPACES ||
           PyDict_SetItem(workspaces, self->stream_key, self->workspace) == 0;
}

static bool find_workspace(python_host *self, const fw_plan *plan) {
    if (field(self, CALL_WORKSPACE) == Py_None)
        return true;
    const int64_t bytes = fw_size_at(plan->memory.workspace_bytes, self->host.sizes);
    if (self->replay && bytes <= MOST_KEPT_WORKSPACE_BYTES && !take_kept_workspace(self, bytes))
        return false;
    if (!plan->context)
        self->workspace = fwpy_take_spare(bytes);
    if (!self->workspace)
        self->workspace =
            PyObject_Call(field(self, CALL_ALLOCATE), field(self, CALL_WORKSPACE), NULL);
    if (!self->workspace || !fwpy_address_of(self->workspace, &self->host.workspace))
        return false;
    if (!plan->context)
        fwpy_ask_for_huge_pages(self->host.workspace, bytes);
    return true;
}

static bool prepare(python_host *self, const fw_plan *plan) {
    if (!fwpy_read_sizes(field(self, CALL_SIZES), &self->host.sizes))
        return false;
    if (plan->context) {
        if (!fwpy_current_stream(plan->device, &self->host.stream))
            return false;
        /* A profile names each kernel, and a caller's own graph takes the launches themselves. */
        self->replay = self->is_profiled ? NULL : fwpy_replay_of(field(self, CALL_REPLAY));
        if (self->replay && fw_cuda_is_capturing(self->host.stream))
            self->replay = NULL;
        return find_workspace(self, plan);
    }
    PyObject *threads = PyObject_CallNoArgs(field(self, CALL_THREADS));
    self->host.threads = threads ? (int)PyLong_AsLong(threads) : 0;
    Py_XDECREF(threads);
    return threads && find_workspace(self, plan);
}

static bool execute(python_host *self, const fw_plan *plan) {
    fw_stream few[STREAMS_ON_STACK];
    fw_stream *many = NULL;
    if (plan->draws.count > STREAMS_ON_STACK &&
        !(many = PyMem_New(fw_stream, (size_t)plan->draws.count)))
        return PyErr_NoMemory();
    self->host.streams = many ? many : few;
    fw_status status = self->replay ? fw_replay_execute(self->replay, &self->host)
                                    : fw_plan_execute(plan, &self->host);
    self->host.streams = NULL;
    PyMem_Free(many);
    if (status != FW_OK && !PyErr_Occurred())
        fwpy_raise(status);
    return status == FW_OK && keep_workspace(self) && allocate_all(self, &plan->outputs);
}

/* `outputs` is a buffer's number, a function of the buffers and the tensors, or a tuple of such. */
static PyObject *collect(const python_host *self, PyObject *outputs, PyObject *tensors) {
    if (PyLong_CheckExact(outputs))
        return Py_XNewRef(PyList_GetItem(self->buffers, PyLong_AsSsize_t(outputs)));
    if (!PyTuple_CheckExact(outputs))
        return PyObject_CallFunctionObjArgs(outputs, self->buffers, tensors, NULL);
    Py_ssize_t count = PyTuple_Size(outputs);
    PyObject *results = PyTuple_New(count);
    for (Py_ssize_t i = 0; i < count && results; i++) {
        PyObject *item = collect(self, PyTuple_GetItem(outputs, i), tensors);
        if (item)
            PyTuple_SetItem(results, i, item);
        else
            Py_CLEAR(results);
    }
    return results;
}

PyObject *fwpy_run_call(PyObject *call, PyObject *tensors) {
    python_host self = {.host = {.address = address,
                                 .release = release,
                                 .run_external = run_external,
                                 .reserve = reserve,
                                 .before_launch = before_launch,
                                 .after_launch = after_launch,
                                 .begin_capture = begin_capture,
                                 .end_capture = end_capture},
                        .call = call,
                        .is_profiled = PyDict_GetItem(profiler_globals, profiler_flag) == Py_True};
    const fw_plan *plan = self.plan = fwpy_plan_of(field(&self, CALL_PLAN));
    self.buffers = plan ? list_buffers(&self, plan, tensors) : NULL;
    if (!self.buffers)
        return NULL;
    PyObject *results =
        prepare(&self, plan) && execute(&self, plan) && fwpy_note_writes(call, tensors)
            ? collect(&self, field(&self, CALL_OUTPUTS), tensors)
            : NULL;
    Py_DECREF(self.buffers);
    Py_XDECREF(self.workspace);
    Py_XDECREF(self.stream_key);
    return results;
}

PyObject *fwpy_run(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *call, *tensors;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &call, &PyList_Type, &tensors))
        return NULL;
    return fwpy_run_call(call, tensors);
}
