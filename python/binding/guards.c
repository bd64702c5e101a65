/* Checks that the Python state which a capture read is unchanged. See fusewright/core/guards.py. */
#include "binding.h"

#include <string.h>

enum {
    FETCH_OWNER,
    FETCH_ITEM,
    FETCH_ATTRIBUTE,
    FETCH_NAMESPACE,
    FETCH_CELL,
    FETCH_CONTENTS,
    FETCH_CALL,
    FETCH_APPLY
};
enum {
    TEST_SAME,
    TEST_ABSENT,
    TEST_TYPE,
    TEST_KEYS,
    TEST_LACKS,
    TEST_MEMBERS,
    TEST_FUNCTION,
    TEST_TENSOR,
    TEST_ARGUMENT,
    TEST_ALIAS,
    TEST_COUNT
};
enum { CONSTANT_OWNER = -1, ANY_LENGTH = -1, NOT_EMPTY = -2 };
/* Registers 0 and 1 hold the call's arguments and keywords. Guard n fills the register n + 2. */
enum { FIRST_REGISTER = 2, REGISTERS_ON_STACK = 256 };
enum { CHECKLIST_GUARDS, CHECKLIST_DECODED, CHECKLIST_BOUND };

/* A guard, decoded once. Its references are borrowed from the tuple beside it in a checklist. */
typedef struct guard {
    int16_t fetch, test;
    int32_t source;
    Py_ssize_t number; /* a length, a register, or the number of an argument */
    PyObject *owner, *key, *expected;
    /* The version of the dict or class when the guard last held, and the item that it fetched. */
    uint64_t version;
    PyObject *item;
} guard;

/* A number that no other dict has, nor this one with other contents; 0 if there is none. */
static uint64_t version_of_dict(PyObject *dict) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    return ((PyDictObject *)dict)->ma_version_tag;
#pragma GCC diagnostic pop
#else
    (void)dict;
    return 0;
#endif
}

/* Reads what a container holds, whatever methods its class has overridden. Borrows its result. */
static PyObject *item_of(guard *own, PyObject *container) {
    if (PyDict_Check(container)) {
        uint64_t version = version_of_dict(container);
        if (!version || version != own->version) {
            own->item = PyDict_GetItemWithError(container, own->key);
            own->version = own->item ? version : 0;
        }
        return own->item;
    }
    if (!PyList_Check(container) && !PyTuple_Check(container))
        return NULL;
    Py_ssize_t length = PySequence_Fast_GET_SIZE(container), index = PyLong_AsSsize_t(own->key);
    index += index < 0 ? length : 0;
    return index >= 0 && index < length ? PySequence_Fast_GET_ITEM(container, index) : NULL;
}

static PyObject *cell_of(PyObject *function, PyObject *position) {
    PyObject *closure = PyFunction_GetClosure(function);
    return closure ? PyTuple_GetItem(closure, PyLong_AsSsize_t(position)) : NULL;
}

/* A new reference, or NULL, with or without an exception. */
static PyObject *fetch(guard *own, PyObject *owner) {
    switch (own->fetch) {
    case FETCH_ITEM:
        return Py_XNewRef(item_of(own, owner));
    case FETCH_ATTRIBUTE:
        return PyObject_GetAttr(owner, own->key);
    case FETCH_NAMESPACE:
        return PyObject_GenericGetDict(owner, NULL);
    case FETCH_CELL:
        return Py_XNewRef(cell_of(owner, own->key));
    case FETCH_CONTENTS:
        return PyCell_Get(owner);
    case FETCH_CALL:
        return PyObject_CallNoArgs(owner);
    case FETCH_APPLY:
        return PyObject_CallOneArg(own->key, owner);
    default:
        return Py_NewRef(owner);
    }
}

static bool have_same_bits(double one, double other) {
    uint64_t first, second;
    memcpy(&first, &one, sizeof first);
    memcpy(&second, &other, sizeof second);
    return first == second;
}

/* The same object, or an equal value of the same type. 0.0 is not -0.0. */
static bool is_same(PyObject *value, PyObject *expected) {
    if (value == expected)
        return true;
    if (Py_TYPE(value) != Py_TYPE(expected))
        return false;
    if (PyFloat_Check(value))
        return have_same_bits(PyFloat_AS_DOUBLE(value), PyFloat_AS_DOUBLE(expected));
    if (PyComplex_Check(value))
        return have_same_bits(PyComplex_RealAsDouble(value), PyComplex_RealAsDouble(expected)) &&
               have_same_bits(PyComplex_ImagAsDouble(value), PyComplex_ImagAsDouble(expected));
    if (PySlice_Check(value)) {
        const PySliceObject *now = (PySliceObject *)value, *then = (PySliceObject *)expected;
        return is_same(now->start, then->start) && is_same(now->stop, then->stop) &&
               is_same(now->step, then->step);
    }
    if (PyTuple_Check(value)) {
        bool same = PyTuple_GET_SIZE(value) == PyTuple_GET_SIZE(expected);
        for (Py_ssize_t i = 0; same && i < PyTuple_GET_SIZE(value); i++)
            same = is_same(PyTuple_GET_ITEM(value, i), PyTuple_GET_ITEM(expected, i));
        return same;
    }
    return (PyLong_CheckExact(value) || PyUnicode_CheckExact(value) || PyBytes_CheckExact(value) ||
            PyRange_Check(value) || PyFrozenSet_CheckExact(value) || fwpy_is_device(value)) &&
           PyObject_RichCompareBool(value, expected, Py_EQ) == 1;
}

static bool has_length(PyObject *container, Py_ssize_t expected) {
    if (expected == ANY_LENGTH)
        return true;
    Py_ssize_t length = PyDict_Check(container) ? PyDict_GET_SIZE(container) : Py_SIZE(container);
    return expected == NOT_EMPTY ? length > 0 : length == expected;
}

static bool has_keys(guard *own, PyObject *dict) {
    Py_ssize_t count = PyTuple_GET_SIZE(own->expected);
    if (!PyDict_Check(dict) || PyDict_GET_SIZE(dict) != count)
        return false;
    if (count > 1 && PyODict_Check(dict)) {
        /* An OrderedDict keeps an order of its own. */
        PyObject *keys = PyODict_Type.tp_iter(dict);
        PyObject *ordered = keys ? PySequence_Tuple(keys) : NULL;
        bool same = ordered && is_same(ordered, own->expected);
        Py_XDECREF(keys);
        Py_XDECREF(ordered);
        return same;
    }
    if (own->version && own->version == version_of_dict(dict))
        return true;
    PyObject *key;
    for (Py_ssize_t position = 0, i = 0; i < count; i++)
        if (!PyDict_Next(dict, &position, &key, NULL) ||
            !is_same(key, PyTuple_GET_ITEM(own->expected, i)))
            return false;
    own->version = version_of_dict(dict);
    return true;
}

static bool lacks_keys(guard *own, PyObject *dict) {
    uint64_t version = version_of_dict(dict);
    if (version && version == own->version)
        return true;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(own->expected); i++)
        if (PyDict_Contains(dict, PyTuple_GET_ITEM(own->expected, i)) != 0)
            return false;
    own->version = version;
    return true;
}

PyObject *fwpy_member_of(PyTypeObject *class, PyObject *name) {
    PyObject *member = _PyType_Lookup(class, name);
    return member ? member : fwpy_missing;
}

/* A class's version changes with its members and its bases'. */
static bool has_members(guard *own, PyTypeObject *class) {
    if (own->version && own->version == class->tp_version_tag)
        return true;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(own->key); i++)
        if (!is_same(fwpy_member_of(class, PyTuple_GET_ITEM(own->key, i)),
                     PyTuple_GET_ITEM(own->expected, i)))
            return false;
    own->version = class->tp_version_tag;
    return true;
}

/* `parts` are the code, the globals, the defaults and the keywords' defaults. */
static bool is_function(PyObject *value, PyObject *parts) {
    const PyFunctionObject *function = (PyFunctionObject *)value;
    return PyFunction_Check(value) && function->func_code == PyTuple_GET_ITEM(parts, 0) &&
           function->func_globals == PyTuple_GET_ITEM(parts, 1) &&
           is_same(function->func_defaults ? function->func_defaults : Py_None,
                   PyTuple_GET_ITEM(parts, 2)) &&
           (function->func_kwdefaults ? function->func_kwdefaults : Py_None) ==
               PyTuple_GET_ITEM(parts, 3);
}

static bool has_fingerprint(PyObject *tensor, PyObject *expected, bool grad_enabled) {
    fwpy_fingerprint fingerprint;
    size_t length = fwpy_take_fingerprint(tensor, grad_enabled, &fingerprint);
    return (Py_ssize_t)length == PyBytes_GET_SIZE(expected) &&
           memcmp(&fingerprint, PyBytes_AS_STRING(expected), length) == 0;
}

static bool passes(guard *own, PyObject *value, PyObject **registers, const fwpy_invocation *call) {
    switch (own->test) {
    case TEST_SAME:
        return is_same(value, own->expected);
    case TEST_TYPE:
        return (PyObject *)Py_TYPE(value) == own->expected && has_length(value, own->number);
    case TEST_KEYS:
        return has_keys(own, value);
    case TEST_LACKS:
        return lacks_keys(own, value);
    case TEST_MEMBERS:
        return has_members(own, (PyTypeObject *)value);
    case TEST_FUNCTION:
        return is_function(value, own->expected);
    case TEST_TENSOR:
        return has_fingerprint(value, own->expected, call->grad_enabled);
    case TEST_ARGUMENT:
        return (PyObject *)Py_TYPE(value) == own->expected &&
               own->number < PyList_GET_SIZE(call->bound) &&
               value == PyList_GET_ITEM(call->bound, own->number);
    case TEST_ALIAS:
        return value == registers[own->number];
    case TEST_COUNT:
        return PyLong_CheckExact(value) && PyLong_AsSize_t(value) < (size_t)own->number;
    default:
        return false;
    }
}

/* Objects that were different at capture must be so now: the model may have compared them, or
 * changed one and read the other. Tuples and bound methods never change, and may be shared. */
static int are_distinct(const guard *guards, PyObject **values, Py_ssize_t count) {
    size_t size = 16;
    while (size < 2 * (size_t)count)
        size *= 2;
    enum { FEW = 2 * REGISTERS_ON_STACK };
    PyObject *few[FEW];
    PyObject **table = size > FEW ? PyMem_New(PyObject *, size) : few;
    if (!table) {
        PyErr_NoMemory();
        return -1;
    }
    memset(table, 0, size * sizeof(PyObject *));
    bool distinct = true;
    for (Py_ssize_t i = 0; i < count && distinct; i++) {
        int test = guards[i].test;
        if ((test != TEST_TYPE && test != TEST_ARGUMENT && test != TEST_FUNCTION) ||
            PyTuple_Check(values[i]) || PyMethod_Check(values[i]))
            continue;
        size_t place = ((uintptr_t)values[i] * UINT64_C(0x9e3779b97f4a7c15)) >> 32;
        while (table[place & (size - 1)] && table[place & (size - 1)] != values[i])
            place++;
        distinct = !table[place & (size - 1)];
        table[place & (size - 1)] = values[i];
    }
    if (table != few)
        PyMem_Free(table);
    return distinct;
}

/* checklist(guards, bound): the registers in `bound` are handed to the call. */
PyObject *fwpy_checklist(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *guards, *bound;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &guards, &PyTuple_Type, &bound))
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(guards);
    PyObject *decoded = PyByteArray_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(guard));
    for (Py_ssize_t i = 0; i < count && decoded; i++) {
        guard own = {0};
        if (PyArg_ParseTuple(PyTuple_GET_ITEM(guards, i), "hhOOOin", &own.fetch, &own.test,
                             &own.owner, &own.key, &own.expected, &own.source, &own.number))
            memcpy(PyByteArray_AS_STRING(decoded) + i * sizeof own, &own, sizeof own);
        else
            Py_CLEAR(decoded);
    }
    return decoded ? Py_BuildValue("ONO", guards, decoded, bound) : NULL;
}

/* Fills registers for as long as the guards hold. Returns how many held. */
static Py_ssize_t run_guards(guard *guards, Py_ssize_t count, PyObject **registers,
                             const fwpy_invocation *call) {
    for (Py_ssize_t i = 0; i < count; i++) {
        guard *own = &guards[i];
        PyObject *value =
            fetch(own, own->source == CONSTANT_OWNER ? own->owner : registers[own->source]);
        bool holds = value ? passes(own, value, registers, call) : own->test == TEST_ABSENT;
        if ((!value || !holds) && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
            PyErr_Clear();
        if (!holds || (!value && PyErr_Occurred())) {
            Py_XDECREF(value);
            return i;
        }
        registers[FIRST_REGISTER + i] = value;
    }
    return count;
}

static int bind(PyObject *numbers, PyObject **registers, PyObject *bound) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(numbers); i++)
        if (PyList_Append(bound, registers[PyLong_AsSsize_t(PyTuple_GET_ITEM(numbers, i))]) < 0)
            return -1;
    return 1;
}

static int check(PyObject *checklist, const fwpy_invocation *call, Py_ssize_t *held) {
    PyObject *decoded = PyTuple_GET_ITEM(checklist, CHECKLIST_DECODED), *few[REGISTERS_ON_STACK];
    guard *guards = (guard *)PyByteArray_AS_STRING(decoded);
    Py_ssize_t count = PyByteArray_GET_SIZE(decoded) / (Py_ssize_t)sizeof(guard);
    size_t room = FIRST_REGISTER + (size_t)count;
    PyObject **registers = room > REGISTERS_ON_STACK ? PyMem_New(PyObject *, room) : few;
    if (!registers) {
        PyErr_NoMemory();
        return -1;
    }
    registers[0] = call->arguments;
    registers[1] = call->keywords;
    *held = run_guards(guards, count, registers, call);
    int holds = *held == count ? are_distinct(guards, registers + FIRST_REGISTER, count)
                               : -(PyErr_Occurred() != NULL);
    if (holds > 0)
        holds = bind(PyTuple_GET_ITEM(checklist, CHECKLIST_BOUND), registers, call->bound);
    for (Py_ssize_t i = 0; i < *held; i++)
        Py_XDECREF(registers[FIRST_REGISTER + i]);
    if (registers != few)
        PyMem_Free(registers);
    return holds;
}

int fwpy_guards_hold(PyObject *checklist, const fwpy_invocation *call) {
    Py_ssize_t held;
    return check(checklist, call, &held);
}

/* check_guards(checklist, arguments, keywords, tensors) gives the tensors followed by what the
 * guards bind, or else how many guards held. */
PyObject *fwpy_check_guards(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *checklist, *tensors;
    fwpy_invocation call;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O", &PyTuple_Type, &checklist, &PyTuple_Type,
                          &call.arguments, &PyDict_Type, &call.keywords, &tensors))
        return NULL;
    int grad_enabled = fwpy_is_grad_enabled();
    call.grad_enabled = grad_enabled;
    call.bound = grad_enabled < 0 ? NULL : PySequence_List(tensors);
    Py_ssize_t held = 0;
    int holds = call.bound ? check(checklist, &call, &held) : -1;
    if (holds > 0)
        return call.bound;
    Py_XDECREF(call.bound);
    return holds ? NULL : PyLong_FromSsize_t(held);
}
