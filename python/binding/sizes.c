/* Sizes between C and fusewright/core/sizes.py. */
#include "binding.h"

int fwpy_read_sizes(PyObject *given, void *address) {
    fw_sizes *sizes = address;
    if (!PyTuple_Check(given) || PyTuple_GET_SIZE(given) > FW_MOST_SYMBOLS) {
        PyErr_Format(PyExc_ValueError, "fusewright: a plan has at most %d run-time sizes",
                     FW_MOST_SYMBOLS);
        return 0;
    }
    for (Py_ssize_t symbol = 0; symbol < FW_MOST_SYMBOLS; symbol++)
        sizes->of[symbol] = symbol < PyTuple_GET_SIZE(given)
                                ? PyLong_AsLongLong(PyTuple_GET_ITEM(given, symbol))
                                : 1;
    return !PyErr_Occurred();
}

PyObject *fwpy_describe_size(fw_size size) {
    fw_polynomial expanded;
    fw_expand(size, &expanded);
    PyObject *list = PyList_New(0);
    for (int i = 0; i < expanded.count && list; i++) {
        char factors[FW_MOST_SYMBOLS * FW_MOST_POWER];
        Py_ssize_t count = 0;
        for (int symbol = 0; symbol < FW_MOST_SYMBOLS; symbol++)
            for (int n = fw_power_of(expanded.items[i].powers, symbol); n > 0; n--)
                factors[count++] = (char)symbol;
        fwpy_append(&list,
                    Py_BuildValue("y#L", factors, count, (long long)expanded.items[i].coefficient));
    }
    return list;
}

int fwpy_read_size(PyObject *terms, fw_size *size) {
    fw_polynomial sum;
    fw_make_zero(&sum);
    for (Py_ssize_t i = 0; i < PyList_Size(terms); i++) {
        const unsigned char *factors;
        Py_ssize_t count;
        fw_monomial term = {0};
        if (!PyArg_ParseTuple(PyList_GetItem(terms, i), "y#L", &factors, &count, &term.coefficient))
            return 0;
        while (count--)
            term.powers += fw_powers_of_symbol(factors[count] % FW_MOST_SYMBOLS);
        fw_add_monomial(&sum, term);
    }
    *size = fw_size_of(&sum);
    return !PyErr_Occurred();
}
