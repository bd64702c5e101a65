/* Keeps a large workspace on the CPU for the next call, of any plan. malloc would map it afresh,
 * and its first writes would then fault page by page. The GIL guards it. */
#include "binding.h"

#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20, MOST_REUSED_BY_MALLOC = 32 << 20 };

static struct {
    PyObject *tensor;
    uintptr_t bytes;
    const fw_plan *owner; /* that used it last */
} spare;

static void advise(char *memory, int64_t bytes, int advice) {
    const size_t gap = -(uintptr_t)memory % HUGE_PAGE;
    if (bytes >= MOST_REUSED_BY_MALLOC)
        madvise(memory + gap, ((size_t)bytes - gap) / HUGE_PAGE * HUGE_PAGE, advice);
}

PyObject *fwpy_take_spare(int64_t bytes) {
    if (bytes < MOST_REUSED_BY_MALLOC)
        return NULL;
    PyObject *taken = spare.tensor;
    spare.tensor = NULL;
    if (spare.bytes < (uintptr_t)bytes)
        Py_CLEAR(taken);
    return taken;
}

void fwpy_ask_for_huge_pages(void *workspace, int64_t bytes) {
    advise(workspace, bytes, MADV_HUGEPAGE);
}

bool fwpy_keep_spare(const fw_plan *plan, PyObject *workspace, void *memory, int64_t used) {
    uintptr_t start, end;
    if (used < MOST_REUSED_BY_MALLOC)
        return true;
    if (!fwpy_span_of(workspace, &start, &end))
        return false;
    /* The system may take its pages back whenever it is short of memory. */
    advise(memory, used, MADV_FREE);
    spare.bytes = end - start;
    spare.owner = plan;
    Py_XSETREF(spare.tensor, Py_NewRef(workspace));
    return true;
}

void fwpy_drop_spare(const fw_plan *plan) {
    if (spare.owner == plan)
        Py_CLEAR(spare.tensor);
}
