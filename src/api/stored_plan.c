/* A plan's steps and kernels in a file, so that loading it needs no planning and no compiler. */
#include "api/saved.h"

enum { MOST_LAUNCHES = 64, MOST_FACTOR = 1 << 24 };

static void code_matrices(fw_codec *codec, fw_matrices *laid, const fw_ranges *ranges) {
    fw_code_size(codec, &laid->offset, ranges);
    fw_code_size(codec, &laid->stride, ranges);
    fw_code_size(codec, &laid->pitch, ranges);
    FW_CODE(codec, laid->is_transposed, 0, 1);
}

static void code_window(fw_codec *codec, fw_window *window, int64_t most) {
    FW_CODE(codec, window->size, 0, most);
    FW_CODE(codec, window->stride, 0, most);
    FW_CODE(codec, window->padding, 0, most);
    FW_CODE(codec, window->dilation, 0, most);
}

/* Only oneDNN's are saved, whose input and result are dense. */
static void code_convolution(fw_codec *codec, const fw_plan *plan, fw_plan_step *step) {
    fw_library_call *call = step->library;
    fw_attributes *attributes = &call->product.attributes;
    fw_operand *input = &call->operands[0], *weights = &call->operands[1];
    call->product.op = FW_CONVOLUTION;
    FW_CODE(codec, attributes->groups, 1, INT32_MAX);
    FW_CODE(codec, call->runs, 1, INT32_MAX);
    FW_CODE(codec, attributes->transposed, 0, 1);
    const int64_t rank = FW_CODE(codec, call->product.shape.rank, 3, 2 + FW_SPACE);
    input->shape.rank = weights->shape.rank = rank;
    fw_code_size(codec, &weights->offset, &plan->ranges);
    for (int axis = 0; axis < rank; axis++) {
        fw_size *sizes[] = {&input->shape.extents[axis], &weights->shape.extents[axis],
                            &weights->strides[axis], &call->product.shape.extents[axis]};
        for (int i = 0; i < 4; i++)
            fw_code_size(codec, sizes[i], &plan->ranges);
        code_window(codec, &attributes->windows[axis], INT32_MAX);
    }
    fw_code_ints(codec, &step->results, plan->memory.buffers.count);
    if (step->buffers.count != 2 || step->results.count != 1)
        fw_throw(FW_INVALID, "a convolution's buffers are not its operands and its result");
}

static void code_product(fw_codec *codec, const fw_plan *plan, fw_plan_step *step, int layout) {
    fw_gemm_call *product = &step->library->gemm;
    FW_CODE(codec, product->dtype, FW_F16, FW_F64);
    fw_size *sizes[] = {&product->count, &product->m, &product->k, &product->n};
    for (int i = 0; i < 4; i++)
        fw_code_size(codec, sizes[i], &plan->ranges);
    code_matrices(codec, &product->left, &plan->ranges);
    code_matrices(codec, &product->right, &plan->ranges);
    fw_code_ints(codec, &step->results, plan->memory.buffers.count);
    if (layout > 1) {
        FW_CODE(codec, product->addend_kind, FW_NO_ADDEND, FW_ADDED_MATRICES);
        code_matrices(codec, &product->addend, &plan->ranges);
        FW_CODE(codec, product->allows_tf32, 0, 1);
        FW_CODE(codec, product->is_side_by_side, 0, 1);
        FW_CODE(codec, product->scratch_bytes, 0, FW_MAX_ELEMENTS);
    }
    if (step->buffers.count != 2 + (product->addend_kind != FW_NO_ADDEND) ||
        step->results.count != 1)
        fw_throw(FW_INVALID, "a product's buffers are not its operands and its result");
}

static void code_call(fw_codec *codec, const fw_plan *plan, fw_plan_step *step, int layout) {
    if (codec->arena)
        step->library = FW_NEW(codec->arena, fw_library_call, 1);
    step->callee = FW_LIBRARY;
    if (layout > 1 && fw_code_number(codec, fw_convolves(step), 0, 1))
        code_convolution(codec, plan, step);
    else
        code_product(codec, plan, step, layout);
}

static void code_count(fw_codec *codec, fw_count *count, const fw_ranges *ranges) {
    fw_code_size(codec, &count->items, ranges);
    FW_CODE(codec, count->tile_items, 1, INT64_MAX / 4);
    const int64_t tiles = fw_size_magnitude(count->items, ranges) / count->tile_items + 1;
    FW_CODE(codec, count->tile_units, 1, fw_min(INT64_MAX / 4 / tiles, INT32_MAX));
    FW_CODE(codec, count->block_units, 1, FW_MAX_ELEMENTS);
    FW_CODE(codec, count->most, 0, INT32_MAX);
}

static void code_launches(fw_codec *codec, fw_kernel *kernel, const fw_ranges *ranges) {
    fw_code_size(codec, &kernel->elements, ranges);
    FW_CODE(codec, kernel->cost, 0, INT64_MAX);
    FW_CODE_LIST(codec, kernel->launches);
    for (int i = 0; i < kernel->launches.count; i++) {
        fw_launch *launch = &kernel->launches.items[i];
        fw_code_text(codec, &launch->entry);
        code_count(codec, &launch->blocks, ranges);
        FW_CODE(codec, launch->splits, 1, INT32_MAX);
        FW_CODE(codec, launch->cluster[0], 0, INT32_MAX);
        FW_CODE(codec, launch->cluster[1], 0, INT32_MAX);
        FW_CODE(codec, launch->threads, 0, INT32_MAX);
        FW_CODE(codec, launch->shared_bytes, 0, INT32_MAX);
        FW_CODE(codec, launch->awaits, 0, 1);
    }
    FW_CODE(codec, kernel->leading_launches, 0, kernel->launches.count - 1);
    code_count(codec, &kernel->rounds, ranges);
}

static void code_maps(fw_codec *codec, const fw_plan *plan, fw_plan_step *step) {
    const fw_ranges *ranges = &plan->ranges;
    FW_CODE_LIST(codec, step->kernel.maps);
    if (step->kernel.maps.count > FW_MOST_TENSOR_MAPS)
        fw_throw(FW_INVALID, "a kernel has too many tensor maps");
    for (int i = 0; i < step->kernel.maps.count; i++) {
        fw_tensor_map *map = &step->kernel.maps.items[i];
        FW_CODE(codec, map->buffer, 0, step->buffers.count - 1);
        FW_CODE(codec, map->dtype, FW_F16, FW_F32);
        fw_code_size(codec, &map->offset, ranges);
        FW_CODE(codec, map->rank, 2, FW_MOST_MAP_AXES);
        for (int axis = 0; axis < map->rank; axis++)
            fw_code_size(codec, &map->extents[axis], ranges);
        for (int axis = 0; axis < map->rank - 1; axis++)
            fw_code_size(codec, &map->strides[axis], ranges);
        for (int axis = 0; axis < FW_SPACE; axis++)
            code_window(codec, &map->windows[axis], INT16_MAX);
        FW_CODE(codec, map->box_lines, 1, INT32_MAX);
        FW_CODE(codec, map->rounds, 0, 1);
    }
}

/* Layout 1 has one description for all of a kernel's launches, which differ in their splits alone.
 * Its clusters are those that the machine code declares. */
static void read_launches_of_layout_1(fw_codec *codec, fw_kernel *kernel, const fw_ranges *ranges) {
    fw_launch launch = {.entry = kernel->name};
    fw_count *blocks = &launch.blocks;
    fw_code_size(codec, &blocks->items, ranges);
    fw_code_size(codec, &kernel->elements, ranges);
    const int64_t runs = fw_code_number(codec, 0, 1, MOST_FACTOR);
    FW_CODE(codec, blocks->tile_units, 1, INT32_MAX);
    blocks->tile_items = runs * blocks->tile_units;
    FW_CODE(codec, blocks->block_units, 1, FW_MAX_ELEMENTS);
    FW_CODE(codec, launch.threads, 0, INT32_MAX);
    FW_CODE(codec, launch.shared_bytes, 0, INT32_MAX);
    FW_CODE(codec, blocks->most, 0, INT32_MAX);
    const int64_t splits = fw_code_number(codec, 0, 1, INT32_MAX);
    const int64_t last_splits = fw_code_number(codec, 0, 1, INT32_MAX);
    const int64_t repeated = fw_code_number(codec, 0, 1, MOST_LAUNCHES);
    FW_CODE(codec, kernel->leading_launches, 0, MOST_LAUNCHES);
    const int64_t chunk_rows = fw_code_number(codec, 0, 0, FW_MAX_ELEMENTS);
    FW_CODE(codec, kernel->cost, 0, INT64_MAX);
    kernel->rounds = chunk_rows ? fw_count_tiles(blocks->items, chunk_rows) : fw_count_of(1);
    for (int i = 0; i < kernel->leading_launches + repeated; i++) {
        launch.splits = (int)(i + 1 == repeated ? last_splits : splits);
        FW_PUSH(codec->arena, kernel->launches, launch);
    }
}

static void code_kernel(fw_codec *codec, const fw_plan *plan, fw_plan_step *step, int layout) {
    fw_blob code = {step->code.data, step->code.length};
    fw_code_blob(codec, &code);
    step->code = (fw_bytes){(char *)code.data, code.length};
    if (!code.length)
        return;
    fw_kernel *kernel = &step->kernel;
    fw_code_text(codec, &kernel->name);
    (layout == 1 ? read_launches_of_layout_1 : code_launches)(codec, kernel, &plan->ranges);
    if (layout > 1) {
        code_maps(codec, plan, step);
        FW_CODE(codec, kernel->follows, 0, 1);
    }
    if (step->buffers.count + step->draws.count * (int)(sizeof(fw_stream) / FW_WORD_BYTES) +
            fw_max(plan->symbol_count - 1, 0) >
        FW_MAX_ARGUMENTS)
        fw_throw(FW_INVALID, "a kernel has too many arguments");
}

static void code_step(fw_codec *codec, const fw_plan *plan, fw_plan_step *step, int layout) {
    FW_CODE(codec, step->kind, FW_STEP_KERNEL, FW_STEP_SEED);
    fw_code_ints(codec, &step->buffers, plan->memory.buffers.count);
    fw_code_ints(codec, &step->draws, plan->draws.count);
    if (layout > 1)
        FW_CODE(codec, step->scratch, FW_NO_SCRATCH, plan->memory.buffers.count - 1);
    if (step->kind == FW_STEP_EXTERNAL)
        code_call(codec, plan, step, layout);
    else if (step->kind == FW_STEP_KERNEL)
        code_kernel(codec, plan, step, layout);
}

static void code_ranges(fw_codec *codec, fw_plan *plan) {
    if (!codec->is_linear)
        FW_CODE(codec, plan->symbol_count, 0, FW_MOST_SYMBOLS);
    for (int symbol = 0; symbol < fw_max(plan->symbol_count, 1); symbol++) {
        FW_CODE(codec, plan->ranges.low.of[symbol], 1, FW_MAX_ELEMENTS);
        FW_CODE(codec, plan->ranges.high.of[symbol], plan->ranges.low.of[symbol], FW_MAX_ELEMENTS);
    }
    FW_CODE(codec, plan->alignment.aligned, 0, UINT16_MAX);
    FW_CODE(codec, plan->alignment.matters, 0, UINT16_MAX);
    if (!codec->is_linear)
        FW_CODE_LIST(codec, plan->conditions);
    for (int i = 0; i < plan->conditions.count; i++)
        fw_code_signed_size(codec, &plan->conditions.items[i], &plan->ranges);
}

void fw_code_plan(fw_codec *codec, fw_plan *plan, int layout) {
    fw_memory *memory = &plan->memory;
    codec->is_linear = layout == 1;
    code_ranges(codec, plan);
    fw_code_size(codec, &memory->workspace_bytes, &plan->ranges);
    /* In layout 1, all the steps share one place for scratch memory. */
    fw_buffer shared = {.kind = FW_BUFFER_WORKSPACE};
    if (layout == 1)
        fw_code_size(codec, &shared.offset, &plan->ranges);
    FW_CODE_LIST(codec, memory->buffers);
    for (int i = 0; i < memory->buffers.count; i++) {
        fw_buffer *buffer = &memory->buffers.items[i];
        FW_CODE(codec, buffer->kind, FW_BUFFER_INPUT, FW_BUFFER_WORKSPACE);
        FW_CODE(codec, buffer->dtype, FW_BOOL, FW_F64);
        fw_code_size(codec, &buffer->elements, &plan->ranges);
        fw_code_size(codec, &buffer->offset, &plan->ranges);
    }
    FW_CODE(codec, plan->input_count, 0, memory->buffers.count);
    fw_code_ints(codec, &plan->outputs, memory->buffers.count);
    FW_CODE_LIST(codec, plan->draws);
    for (int i = 0; i < plan->draws.count; i++) {
        fw_code_size(codec, &plan->draws.items[i].elements, &plan->ranges);
        FW_CODE(codec, plan->draws.items[i].per_block, 1, INT32_MAX);
    }
    if (layout == 1) {
        memory->buffers.capacity = memory->buffers.count;
        FW_PUSH(codec->arena, memory->buffers, shared);
    }
    FW_CODE_LIST(codec, plan->steps);
    for (int i = 0; i < plan->steps.count; i++) {
        if (layout == 1)
            plan->steps.items[i].scratch = memory->buffers.count - 1;
        code_step(codec, plan, &plan->steps.items[i], layout);
    }
}

static bool fits(const fw_saved *saved, const fw_variant *variant, const fw_buffer *buffer,
                 fw_source source, fw_sizes sizes) {
    const int64_t elements = fw_size_at(buffer->elements, sizes);
    if (source.port <= FW_WEIGHT)
        return source.offset % FW_VECTOR_BYTES == 0 &&
               source.offset + elements * fw_dtypes[buffer->dtype].bytes <=
                   (int64_t)saved->weights.length;
    const fw_shape *shape = &variant->shapes[source.port];
    const fw_ranges point = {sizes, sizes};
    const fw_size due = fw_shape_elements(shape);
    bool is_bounded = fw_size_magnitude(due, &point) < INT64_MAX;
    for (int axis = 0; axis < shape->rank; axis++)
        is_bounded &= fw_size_magnitude(shape->extents[axis], &point) < INT64_MAX;
    return is_bounded && saved->ports.items[source.port].dtype == buffer->dtype &&
           fw_size_at(due, sizes) == elements;
}

fw_source *fw_bind_plan(fw_plan *plan, const fw_saved *saved, const fw_variant *variant) {
    const int count = plan->memory.buffers.count;
    fw_source *sources = FW_NEW(&plan->arena, fw_source, count);
    bool agrees =
        plan->input_count == variant->sources.count &&
        plan->outputs.count == saved->ports.count - saved->input_count &&
        (variant->formula.terms.count || (plan->ranges.low.of[0] >= variant->batches.low &&
                                          plan->ranges.high.of[0] <= variant->batches.high));
    for (int number = 0; number < count && agrees; number++) {
        const fw_buffer *buffer = &plan->memory.buffers.items[number];
        bool is_input = number < plan->input_count;
        /* The inputs come first, and then the outputs. */
        int output = number - plan->input_count;
        bool is_output = !is_input && output < plan->outputs.count;
        agrees = (buffer->kind == FW_BUFFER_WORKSPACE) == !(is_input || is_output) &&
                 (!is_output || plan->outputs.items[output] == number);
        if (!is_input && !is_output)
            continue;
        sources[number] =
            is_input ? variant->sources.items[number] : (fw_source){saved->input_count + output, 0};
        agrees = agrees && fits(saved, variant, buffer, sources[number], plan->ranges.low) &&
                 fits(saved, variant, buffer, sources[number], plan->ranges.high);
    }
    if (!agrees || count < plan->input_count + plan->outputs.count)
        fw_throw(FW_INVALID, "the graph does not agree with the ports and the weights");
    return sources;
}
