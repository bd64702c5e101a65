/* Runs a plan with PyTorch as its host. The GIL is free while kernels run or launch. */
#include "binding.h"

enum { STREAMS_ON_STACK = 16 };

typedef struct python_host {
    fw_host host;
    PyObject *call;
    PyObject *buffers; /* a list of tensors, None where there is none yet or any more */
    PyThreadState *thread;
    bool is_profiled;
    PyObject *range; /* of the kernel that is running, in torch.profiler's record */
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

/* Consumes the result. A fault of the profiler's does not fail the call. */
static void report_failure(PyObject *result) {
    if (!result)
        PyErr_WriteUnraisable(range_class);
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

/* No kernel fills an empty tensor, so nothing has asked for it yet. */
static bool allocate_all(python_host *self, const fw_ints *buffers) {
    for (int i = 0; i < buffers->count; i++)
        if (!tensor_for(self, buffers->items[i]))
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

static bool prepare(python_host *self, const fw_plan *plan) {
    self->host.batch = PyLong_AsLongLong(field(self, CALL_BATCH));
    if (field(self, CALL_WORKSPACE) != Py_None) {
        PyObject *workspace =
            PyObject_Call(field(self, CALL_ALLOCATE), field(self, CALL_WORKSPACE), NULL);
        bool held = workspace && PyList_Append(self->buffers, workspace) == 0 &&
                    fwpy_address_of(workspace, &self->host.workspace);
        Py_XDECREF(workspace);
        if (!held)
            return false;
    }
    if (plan->context)
        return fwpy_current_stream(plan->device, &self->host.stream);
    PyObject *threads = PyObject_CallNoArgs(field(self, CALL_THREADS));
    self->host.threads = threads ? (int)PyLong_AsLong(threads) : 0;
    Py_XDECREF(threads);
    return threads;
}

static bool execute(python_host *self, const fw_plan *plan) {
    fw_stream few[STREAMS_ON_STACK];
    fw_stream *many = NULL;
    if (plan->draws.count > STREAMS_ON_STACK &&
        !(many = PyMem_New(fw_stream, (size_t)plan->draws.count)))
        return PyErr_NoMemory();
    self->host.streams = many ? many : few;
    fw_status status = fw_plan_execute(plan, &self->host);
    self->host.streams = NULL;
    PyMem_Free(many);
    if (status != FW_OK && !PyErr_Occurred())
        fwpy_raise(status);
    return status == FW_OK && allocate_all(self, &plan->outputs);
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
                                 .after_launch = after_launch},
                        .call = call,
                        .is_profiled = PyDict_GetItem(profiler_globals, profiler_flag) == Py_True};
    const fw_plan *plan = fwpy_plan_of(field(&self, CALL_PLAN));
    self.buffers = plan ? list_buffers(&self, plan, tensors) : NULL;
    if (!self.buffers)
        return NULL;
    PyObject *results =
        prepare(&self, plan) && execute(&self, plan) && fwpy_note_writes(call, tensors)
            ? collect(&self, field(&self, CALL_OUTPUTS), tensors)
            : NULL;
    Py_DECREF(self.buffers);
    return results;
}

PyObject *fwpy_run(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *call, *tensors;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &call, &PyList_Type, &tensors))
        return NULL;
    return fwpy_run_call(call, tensors);
}
