/* The extension module fusewright._native. libtorch is not linked: tensors are read through
 * PyTorch's DLPack exchange table. */
#ifndef FW_BINDING_H
#define FW_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "compile/compile.h"
#include "runtime/replay.h"

/* tensors.c */

/* Takes the exchange table's capsule, the two tensor types that may be fused, the type of devices,
 * and is_grad_enabled. */
PyObject *fwpy_configure(PyObject *module, PyObject *arguments);
bool fwpy_is_tensor(PyObject *object);
bool fwpy_is_plain_tensor(PyObject *object);
bool fwpy_is_device(PyObject *object);
/* -1 on an error. */
int fwpy_is_grad_enabled(void);
bool fwpy_address_of(PyObject *tensor, void **data);
/* From its first byte to just past its last. */
bool fwpy_span_of(PyObject *tensor, uintptr_t *start, uintptr_t *end);
bool fwpy_current_stream(int device, void **stream);
PyObject *fwpy_count_steps(PyObject *module, PyObject *steps);

/* All that a plan assumes of a tensor. A tensor that cannot be fused has rank -1. */
typedef struct fwpy_fingerprint {
    int32_t rank, device_type, device_id;
    uint8_t dtype_code, dtype_bits, alignment, needs_grad;
    int64_t sizes[2 * FW_MAX_RANK]; /* extents, then strides */
} fwpy_fingerprint;

/* Returns how many of the fingerprint's bytes count. */
size_t fwpy_take_fingerprint(PyObject *tensor, bool grad_enabled, fwpy_fingerprint *fingerprint);
PyObject *fwpy_fingerprint_bytes(PyObject *module, PyObject *arguments);

/* arguments.c */

/* A list in which each tensor is once. */
PyObject *fwpy_tensors_among(PyObject *arguments, PyObject *keywords);
PyObject *fwpy_argument_tensors(PyObject *module, PyObject *pair);

/* guards.c */

/* What a fused model was called with. */
typedef struct fwpy_invocation {
    PyObject *arguments, *keywords;
    PyObject *bound; /* a list of the arguments' tensors, to which guards that hold add theirs */
    bool grad_enabled;
} fwpy_invocation;

/* Pairs a tuple of guards with their decoded form. */
PyObject *fwpy_checklist(PyObject *module, PyObject *arguments);
/* Returns 1 if all hold, 0 if not, or -1. */
int fwpy_guards_hold(PyObject *checklist, const fwpy_invocation *call);
PyObject *fwpy_check_guards(PyObject *module, PyObject *arguments);
/* A borrowed reference, to fwpy_missing if the class has no such member. */
PyObject *fwpy_member_of(PyTypeObject *class, PyObject *name);

/* frames.c */

/* Stands for what is not there. No model has this object, as it may have None or NotImplemented. */
extern PyObject *fwpy_missing;
PyObject *fwpy_slots(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *fwpy_set_slot(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *fwpy_observe_frame(PyObject *module, PyObject *object);
PyObject *fwpy_unobserved(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *fwpy_traced(PyObject *module, PyObject *arguments);
PyObject *fwpy_member(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *fwpy_has_plain_attributes(PyObject *module, PyObject *class);
PyObject *fwpy_namespace(PyObject *module, PyObject *object);

/* plans.c */

const fw_plan *fwpy_plan_of(PyObject *capsule);
/* For a bad index or divisor, for which PyTorch raises IndexError or RuntimeError: it is both. */
extern PyObject *fwpy_bad_value;
PyObject *fwpy_raise(fw_status status);
/* Appends and consumes `item`. On an error, consumes the list too. */
void fwpy_append(PyObject **list, PyObject *item);
PyObject *fwpy_list_of(const fw_ints *numbers);
/* Reads None, or (architecture, multiprocessors, threads of each) with architecture 0 for a CPU. */
bool fwpy_read_target(PyObject *given, fw_target *target, const fw_target **inspected);
PyObject *fwpy_compile(PyObject *module, PyObject *arguments);
PyObject *fwpy_serves(PyObject *module, PyObject *arguments);
PyObject *fwpy_locate(PyObject *module, PyObject *name);
PyObject *fwpy_gpus(PyObject *module, PyObject *unused);

/* sizes.c */

/* A converter for "O&", from a tuple to an fw_sizes. */
int fwpy_read_sizes(PyObject *given, void *address);
/* For each term: a byte for each of its factors' symbols, and its coefficient. */
PyObject *fwpy_describe_size(fw_size size);
/* The reverse. Throws. */
int fwpy_read_size(PyObject *terms, fw_size *size);

/* library_calls.c */

/* None for NULL. */
PyObject *fwpy_describe_library_call(const fw_library_call *call);

/* replays.c */

/* NULL for None. */
fw_replay *fwpy_replay_of(PyObject *capsule);
PyObject *fwpy_make_replay(PyObject *module, PyObject *arguments);
PyObject *fwpy_count_replays(PyObject *module, PyObject *capsule);
PyObject *fwpy_new_stream(PyObject *module, PyObject *unused);

/* spare_workspace.c */

/* A new reference, or NULL if no tensor of so many bytes is kept. No other run can then have it. */
PyObject *fwpy_take_spare(int64_t bytes);
void fwpy_ask_for_huge_pages(void *workspace, int64_t bytes);
/* For a workspace whose contents are dead. It is kept until `plan` is dropped, at the latest. */
bool fwpy_keep_spare(const fw_plan *plan, PyObject *workspace, void *memory, int64_t used);
void fwpy_drop_spare(const fw_plan *plan);

/* launches.c */

PyObject *fwpy_launches(PyObject *module, PyObject *arguments);
PyObject *fwpy_ingredients(PyObject *module, PyObject *unused);

/* saves.c */

PyObject *fwpy_save(PyObject *module, PyObject *arguments);

/* calls.c */

/* The fields of fusewright.runtime.calls.Call. */
enum {
    CALL_CHECKLIST,
    CALL_PLAN,
    CALL_SIZES,
    CALL_INPUTS,
    CALL_ALLOCATE,
    CALL_ALLOCATIONS,
    CALL_WORKSPACE,
    CALL_EXTERNALS,
    CALL_RESERVE,
    CALL_THREADS,
    CALL_OUTPUTS,
    CALL_WRITTEN,
    CALL_VERSIONED,
    CALL_NOTE_WRITES,
    CALL_REPLAY,
    CALL_GRAPH_MEMORY,
    CALL_THROUGH,
    CALL_INSTEAD,
    CALL_DIAGNOSE
};

/* Takes the profiler's globals, the name of its flag there, and the class of a range in it. */
PyObject *fwpy_configure_profiler(PyObject *module, PyObject *arguments);
PyObject *fwpy_run_call(PyObject *call, PyObject *tensors);
PyObject *fwpy_run(PyObject *module, PyObject *arguments);

/* writes.c */

/* Whether no tensor that the call changes shares memory with another that it uses; -1 on an error.
 */
int fwpy_writes_are_apart(PyObject *call, PyObject *tensors);
PyObject *fwpy_admits(PyObject *module, PyObject *arguments);
/* Tells autograd. */
bool fwpy_note_writes(PyObject *call, PyObject *tensors);

/* generators.c */

PyObject *fwpy_reserve_offsets(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

/* samplers.c */

PyObject *fwpy_make_sampler(PyObject *module, PyObject *arguments);
PyObject *fwpy_advance(PyObject *module, PyObject *arguments);

/* confinements.c */

PyObject *fwpy_confine(PyObject *module, PyObject *arguments);

/* comparisons.c */

PyObject *fwpy_compare(PyObject *module, PyObject *arguments);

/* dispatcher.c */

extern PyType_Spec fwpy_dispatcher_spec;

#endif
