#include "lower/stride.h"

#include "base/integer.h"

int64_t fw_known_factor(fw_size size, fw_alignment *alignment) {
    if (size.varying % FW_ALIGNED_SIZE == 0)
        return fw_gcd(size.fixed, size.varying);
    const unsigned symbols = fw_symbols_dividing(size);
    alignment->matters |= symbols;
    return fw_gcd(size.fixed, size.varying * (alignment->aligned & symbols ? FW_ALIGNED_SIZE : 1));
}

static fw_stride term_stride(const fw_indexes *indexes, const fw_term *term, int variable,
                             fw_alignment *alignment) {
    fw_stride source = {.step = fw_fixed(term->source == variable)};
    if (term->source >= 0)
        source = fw_index_stride(indexes, term->source, variable, alignment);
    fw_stride still = {fw_fixed(0), source.period, fw_known_factor(term->scale, alignment)};
    if (fw_size_is(source.step, 0))
        return still;
    if (!fw_size_is(source.step, 1))
        return (fw_stride){fw_fixed(0), 1, 1};
    int64_t in_phase = fw_gcd(source.period, source.alignment);
    if (!fw_size_is(term->divisor, 1)) {
        still.period = fw_gcd(in_phase, fw_known_factor(term->divisor, alignment));
        return still;
    }
    fw_stride moving = {term->scale, source.period, source.alignment};
    if (term->kind == FW_GUARD || fw_term_wraps(indexes, term))
        moving.alignment = moving.period =
            fw_gcd(in_phase, fw_known_factor(term->extent, alignment));
    if (!fw_size_is(term->scale, 1))
        moving.alignment = 1;
    return moving;
}

fw_stride fw_index_stride(const fw_indexes *indexes, int index, int variable,
                          fw_alignment *alignment) {
    const fw_index *whole = fw_index_at(indexes, index);
    fw_stride total = {0};
    if (!(variable == FW_ROW ? whole->uses_row : whole->uses_column))
        return total;
    total.alignment = fw_known_factor(whole->offset, alignment);
    for (int i = 0; i < whole->term_count; i++) {
        fw_stride part = term_stride(indexes, &whole->terms[i], variable, alignment);
        total.step = fw_size_add(total.step, part.step);
        total.period = fw_gcd(total.period, part.period);
        total.alignment = fw_gcd(total.alignment, part.alignment);
    }
    return total;
}
