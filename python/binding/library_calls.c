/* Describes a library call to fusewright/runtime/libraries.py, which has PyTorch make it. */
#include "binding.h"

static PyObject *describe_sizes(const fw_size *sizes, int64_t count) {
    PyObject *list = PyList_New(0);
    for (int i = 0; i < count && list; i++)
        fwpy_append(&list, fwpy_describe_size(sizes[i]));
    return list;
}

static PyObject *describe_operand(const fw_operand *operand) {
    const int64_t rank = operand->shape.rank;
    return Py_BuildValue("NNN", describe_sizes(operand->shape.extents, rank),
                         describe_sizes(operand->strides, rank),
                         fwpy_describe_size(operand->offset));
}

PyObject *fwpy_describe_library_call(const fw_library_call *call) {
    if (!call)
        Py_RETURN_NONE;
    const fw_node *product = &call->product;
    PyObject *operands = PyList_New(0), *windows = PyList_New(0);
    for (int i = 0; i < product->operand_count && operands; i++)
        fwpy_append(&operands, describe_operand(&call->operands[i]));
    for (int axis = 2; product->op == FW_CONVOLUTION && axis < product->shape.rank && windows;
         axis++) {
        const fw_window *window = &product->attributes.windows[axis];
        fwpy_append(&windows,
                    Py_BuildValue("iii", window->stride, window->padding, window->dilation));
    }
    return Py_BuildValue("sisNNNiN", fw_ops[product->op].name, product->origin, call->reason,
                         operands, describe_operand(&call->result), windows,
                         product->attributes.groups,
                         PyBool_FromLong(product->attributes.transposed));
}
