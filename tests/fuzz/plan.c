/* Any bytes are a saved plan or an error. They are read as they are, and again with a good header,
 * so that the checksum hides nothing. No kernel is loaded. */
#include <stdlib.h>
#include <string.h>

#include "api/saved.h"

typedef struct input {
    fw_arena arena;
    char *bytes;
    size_t length;
    fw_plan plan;
} input;

static void read_plans(void *state) {
    input *in = state;
    const fw_saved saved = fw_read_saved(&in->arena, in->bytes, in->length);
    fw_choose_variant(&saved, (fw_sizes){{3, 5}}, &(fw_choice){0});
    for (int i = 0; i < saved.compiled.count; i++) {
        const fw_compiled *compiled = &saved.compiled.items[i];
        fw_plan *plan = memset(&in->plan, 0, sizeof in->plan);
        fw_code_plan(
            &(fw_codec){&in->arena, (char *)compiled->plan.data, .length = compiled->plan.length},
            plan, compiled->layout);
        fw_bind_plan(plan, &saved, &saved.variants.items[compiled->variant]);
        for (int step = 0; step < plan->steps.count; step++) {
            const fw_kernel *kernel = &plan->steps.items[step].kernel;
            for (int n = 0; n < kernel->launches.count; n++)
                if (fw_count_at(&fw_launch_at(kernel, n)->blocks, plan->ranges.high) == INT64_MAX)
                    abort();
        }
        fw_arena_clear(&plan->arena);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    input in = {.bytes = malloc(length + !length), .length = length};
    if (!in.bytes)
        return 0;
    memcpy(in.bytes, bytes, length);
    for (int is_sealed = 0; is_sealed <= (length >= FW_HEADER_BYTES); is_sealed++) {
        if (is_sealed)
            fw_seal(in.bytes, length);
        fw_try(read_plans, &in);
        fw_arena_clear(&in.plan.arena);
        fw_arena_clear(&in.arena);
    }
    free(in.bytes);
    return 0;
}
