#include "graph/size.h"

#include "base/error.h"

static int64_t checked(int64_t value, bool overflowed) {
    if (overflowed || value > FW_MAX_ELEMENTS || value < -FW_MAX_ELEMENTS)
        fw_throw(FW_INVALID, "a size exceeds the limit of 2^48 elements");
    return value;
}

static int64_t product(int64_t a, int64_t b) {
    int64_t result;
    bool overflowed = __builtin_mul_overflow(a, b, &result);
    return checked(result, overflowed);
}

fw_size fw_size_add(fw_size a, fw_size b) {
    return (fw_size){checked(a.fixed + b.fixed, false), checked(a.per_batch + b.per_batch, false)};
}

fw_size fw_size_subtract(fw_size a, fw_size b) {
    return fw_size_add(a, (fw_size){-b.fixed, -b.per_batch});
}

fw_size fw_size_multiply(fw_size a, fw_size b) {
    if (a.per_batch && b.per_batch)
        fw_throw(FW_INVALID, "a size is not linear in the batch size");
    return (fw_size){product(a.fixed, b.fixed),
                     product(a.fixed, b.per_batch) + product(a.per_batch, b.fixed)};
}

bool fw_size_divide(fw_size size, fw_size divisor, fw_size *quotient) {
    fw_size candidate;
    if (divisor.per_batch) {
        if (divisor.fixed || size.fixed || size.per_batch % divisor.per_batch)
            return false;
        candidate = fw_fixed(size.per_batch / divisor.per_batch);
    } else {
        if (!divisor.fixed || size.fixed % divisor.fixed || size.per_batch % divisor.fixed)
            return false;
        candidate = (fw_size){size.fixed / divisor.fixed, size.per_batch / divisor.fixed};
    }
    *quotient = candidate;
    return true;
}
