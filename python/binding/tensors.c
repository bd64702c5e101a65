/* Reads PyTorch's tensors. */
#include "binding.h"

#include <dlpack.h>
#include <string.h>

/* The public header promises this, and does not include dlpack.h. */
#define LIES_AS(ours, theirs) (offsetof(fw_tensor, ours) == offsetof(DLTensor, theirs))
_Static_assert(sizeof(fw_tensor) == sizeof(DLTensor) && LIES_AS(data, data) &&
                   LIES_AS(device_type, device.device_type) &&
                   LIES_AS(device_id, device.device_id) && LIES_AS(rank, ndim) &&
                   LIES_AS(dtype_code, dtype.code) && LIES_AS(dtype_bits, dtype.bits) &&
                   LIES_AS(dtype_lanes, dtype.lanes) && LIES_AS(shape, shape) &&
                   LIES_AS(strides, strides) && LIES_AS(byte_offset, byte_offset) &&
                   (int)FW_DEVICE_CPU == kDLCPU && (int)FW_DEVICE_CUDA == kDLCUDA,
               "fw_tensor is laid out as DLTensor");

static const DLPackExchangeAPI *exchange;
static PyObject *tensor_type, *parameter_type, *device_type, *is_grad_enabled;
static PyObject *requires_grad_name, *is_neg;

PyObject *fwpy_configure(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *capsule;
    if (!PyArg_ParseTuple(arguments, "OOOOO", &capsule, &tensor_type, &parameter_type, &device_type,
                          &is_grad_enabled))
        return NULL;
    Py_INCREF(arguments);
    requires_grad_name = PyUnicode_InternFromString("requires_grad");
    is_neg = PyObject_GetAttrString(tensor_type, "is_neg");
    exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!exchange || !requires_grad_name || !is_neg)
        return NULL;
    while (exchange && exchange->header.version.major != DLPACK_MAJOR_VERSION)
        exchange = (const DLPackExchangeAPI *)exchange->header.prev_api;
    if (!exchange || !exchange->dltensor_from_py_object_no_sync)
        return PyErr_Format(PyExc_ImportError,
                            "this PyTorch has no DLPack exchange table of version 1");
    Py_RETURN_NONE;
}

bool fwpy_is_tensor(PyObject *object) {
    return PyObject_TypeCheck(object, (PyTypeObject *)tensor_type);
}

bool fwpy_is_device(PyObject *object) {
    return (PyObject *)Py_TYPE(object) == device_type;
}

bool fwpy_is_plain_tensor(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == tensor_type || type == parameter_type;
}

/* Consumes the answer. */
static int truth_of(PyObject *answer) {
    int truth = answer ? answer == Py_True : -1;
    Py_XDECREF(answer);
    return truth;
}

int fwpy_is_grad_enabled(void) {
    return truth_of(PyObject_CallNoArgs(is_grad_enabled));
}

bool fwpy_address_of(PyObject *tensor, void **data) {
    DLTensor view;
    if (exchange->dltensor_from_py_object_no_sync(tensor, &view) != 0)
        return false;
    *data = view.data ? (char *)view.data + view.byte_offset : NULL;
    return true;
}

bool fwpy_span_of(PyObject *tensor, uintptr_t *start, uintptr_t *end) {
    DLTensor view;
    if (exchange->dltensor_from_py_object_no_sync(tensor, &view) != 0)
        return false;
    int64_t elements = 1;
    for (int axis = 0; axis < view.ndim && elements; axis++)
        elements = view.shape[axis] ? elements + (view.shape[axis] - 1) * view.strides[axis] : 0;
    *start = (uintptr_t)view.data + view.byte_offset;
    *end = *start + (uintptr_t)elements * view.dtype.bits / 8;
    return true;
}

bool fwpy_current_stream(int device, void **stream) {
    return exchange->current_work_stream(kDLCUDA, device, stream) == 0;
}

/* Adds one to each of a list of an optimizer's counters, which are scalars. Returns those that are
 * not float32 on the CPU, for PyTorch to count. */
PyObject *fwpy_count_steps(PyObject *module, PyObject *steps) {
    (void)module;
    PyObject *others = PyList_New(0);
    for (Py_ssize_t i = 0; others && i < PyList_Size(steps); i++) {
        PyObject *step = PyList_GET_ITEM(steps, i);
        DLTensor view;
        if (exchange->dltensor_from_py_object_no_sync(step, &view) != 0)
            Py_CLEAR(others);
        else if (view.device.device_type == kDLCPU && view.dtype.bits == 32 &&
                 view.dtype.code == kDLFloat && !view.ndim)
            *(float *)((char *)view.data + view.byte_offset) += 1;
        else
            fwpy_append(&others, Py_NewRef(step));
    }
    return others;
}

/* Autograd stands for a gradient of zeros by a tensor that has elements and no memory. */
static bool lacks_memory(const DLTensor *view) {
    bool lacks = !view->data;
    for (int axis = 0; axis < view->ndim && lacks; axis++)
        lacks = view->shape[axis] != 0;
    return lacks;
}

size_t fwpy_take_fingerprint(PyObject *tensor, bool grad_enabled, fwpy_fingerprint *fingerprint) {
    const size_t head_bytes = offsetof(fwpy_fingerprint, sizes);
    memset(fingerprint, 0, head_bytes);
    fingerprint->rank = -1;
    DLTensor view;
    /* A lazily negated tensor's memory holds the opposite of its values. */
    if (!fwpy_is_plain_tensor(tensor) ||
        exchange->dltensor_from_py_object_no_sync(tensor, &view) != 0 || view.ndim > FW_MAX_RANK ||
        lacks_memory(&view) || truth_of(PyObject_CallOneArg(is_neg, tensor)) != 0) {
        PyErr_Clear();
        return head_bytes;
    }
    uintptr_t address = ((uintptr_t)view.data + view.byte_offset) | FW_VECTOR_BYTES;
    fingerprint->rank = view.ndim;
    fingerprint->device_type = view.device.device_type;
    fingerprint->device_id = view.device.device_id;
    fingerprint->dtype_code = view.dtype.code;
    fingerprint->dtype_bits = view.dtype.bits;
    fingerprint->alignment = (uint8_t)(address & (~address + 1));
    fingerprint->needs_grad =
        grad_enabled && truth_of(PyObject_GetAttr(tensor, requires_grad_name));
    for (int axis = 0; axis < view.ndim; axis++) {
        fingerprint->sizes[axis] = view.shape[axis];
        fingerprint->sizes[view.ndim + axis] = view.strides[axis];
    }
    return head_bytes + 2 * (size_t)view.ndim * sizeof(int64_t);
}

PyObject *fwpy_fingerprint_bytes(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *tensor;
    int grad_enabled = 0;
    if (!PyArg_ParseTuple(arguments, "O|p", &tensor, &grad_enabled))
        return NULL;
    fwpy_fingerprint fingerprint;
    size_t length = fwpy_take_fingerprint(tensor, grad_enabled, &fingerprint);
    return PyBytes_FromStringAndSize((const char *)&fingerprint, (Py_ssize_t)length);
}
