/* A convolution by cuDNN or oneDNN. Where C has neither, it is unfolded for BLAS. */
#include <math.h>

#include "skeletons/conv/workload.h"

/* The first and the last of a plan's library calls often stay outside its graph. */
enum { FEWEST_REPLAYED_PRODUCTS = 4 };
/* The error of such a sum is under 8 epsilons. */
enum { LONGEST_RUN = 1536 };

static double time_of_onednn(const fw_workload *work) {
    const fw_convolution *conv = work->conv;
    double outputs =
        work->samples * (double)(fw_level_positions(conv->levels) * conv->levels[0].channels);
    double bytes = work->input_bytes + outputs * work->operand_bytes;
    bool depthwise = conv->groups > 1 && conv->group_inputs == 1 && conv->group_outputs == 1;
    /* oneDNN works on blocks of 8 channels, and reorders its operands into them. */
    int64_t blocked = depthwise ? conv->groups : conv->group_outputs;
    double padding = (double)(fw_ceil_divide(blocked, 8) * 8) / (double)blocked;
    /* With many channels last, it reorders no images and runs near the peak. */
    const bool is_wide =
        conv->input.channel == 1 && fw_min(conv->group_inputs, conv->group_outputs) >= 32;
    double per_cycle = work->sum_bytes > 4 ? 4 : is_wide ? 14 : 7.3;
    bool has_phases = conv->transposed && conv->levels[0].windows[FW_SPACE - 1].stride > 1;
    double per_byte = (conv->input.channel == 1 ? 0.2 : 0.7) + (has_phases ? 2 : 0);
    per_byte = depthwise && conv->transposed ? 0.2 : per_byte;
    return 60e-6 + FW_CPU_CYCLE * padding * (work->products / per_cycle + per_byte * bytes);
}

static double padded(int64_t count, int64_t multiple) {
    return (double)(fw_ceil_divide(count, multiple) * multiple);
}

/* oneDNN from C, with its weights ready. Channels that are first cost a copy on each side. */
static double time_of_primitive(const fw_workload *work) {
    const fw_convolution *conv = work->conv;
    const double outputs =
        work->samples * (double)(fw_level_positions(conv->levels) * conv->levels[0].channels);
    const bool is_depthwise = conv->group_inputs == 1 && conv->group_outputs == 1;
    const int64_t blocked = is_depthwise ? conv->groups : conv->group_outputs;
    const double per_byte = (conv->input.channel == 1 ? 0.05 : 0.7) + (conv->transposed ? 2 : 0);
    return 3e-6 + FW_CPU_CYCLE * (work->products * padded(blocked, 8) / (double)blocked / 24 +
                                  per_byte * (work->input_bytes + outputs * work->sum_bytes));
}

/* cuDNN's kernels are matrix products with wide tiles of channels, and a cost for each tile that is
 * worth some number of terms. Those for tensor cores want the channels last, or transpose. */
static double time_of_cudnn(const fw_workload *work, bool allows_tf32) {
    const fw_convolution *conv = work->conv;
    double positions = work->samples * (double)(fw_level_positions(conv->levels) * conv->groups);
    double outputs = positions * (double)conv->group_outputs, terms = work->products / outputs;
    const fw_gpu_rates *rates = fw_gpu_of(work->target)->rates;
    double scale = work->target->multiprocessors / 132.0;
    double copy = (work->input_bytes + outputs * work->operand_bytes) / (rates->bandwidth * 132);
    double extra = conv->transposed ? 160 : 0;
    double time = conv->group_outputs > 32
                      ? positions * (terms + 55 + extra) * padded(conv->group_outputs, 64) / 25e12
                      : positions * (terms + 33 + extra) * 32 / 16e12;
    time *= work->sum_bytes / 4.0;
    bool is_last = conv->input.channel == 1;
    /* A window of one element is a plain matrix product in either layout. */
    bool transposes = !is_last && (work->terms > conv->group_inputs || conv->transposed);
    /* With few input channels, cuDNN's own rules would rather not transpose. */
    int64_t fewest = is_last || conv->transposed   ? 1
                     : conv->input.extents[0] == 1 ? 16
                     : conv->group_outputs > 32    ? 32
                                                   : 4;
    if (work->operand_bytes == 2 ||
        (allows_tf32 && work->operand_bytes == 4 && conv->group_inputs >= fewest))
        time = fmin(time, positions * (terms / (extra > 0 ? 2 : 1) + 90 + extra) *
                                  padded(conv->group_outputs, 64) / (480e12 / work->operand_bytes) +
                              (transposes ? 2.4 * copy : 0));
    /* It has fewer kernels for volumes, and they suit many channels alone. */
    if (conv->levels[0].windows[0].size > 1)
        time *= conv->transposed ? 3 : 1.6;
    if (conv->groups > 1 && conv->group_inputs == 1)
        time = fmin(time, is_last ? fmax(1.5 * copy, work->products / 6e12)
                                  : (work->products + 9 * outputs) / 1.8e12);
    return fmax(time, copy) / scale + rates->launch_time;
}

static double time_unfolded(const fw_workload *work) {
    const fw_convolution *conv = work->conv;
    const double calls = work->samples * (double)conv->groups;
    const double window_elements = work->products / (double)conv->group_outputs;
    const bool copies = work->terms > conv->group_inputs;
    /* On a GPU it is for what no kernel takes. */
    if (work->target->is_gpu)
        return 1e9;
    return 2e-6 * calls + FW_CPU_CYCLE * (work->products / (work->sum_bytes > 4 ? 8 : 16) +
                                          (copies ? 2.5 : 0.5) * window_elements);
}

int64_t fw_count_runs(int64_t channels, int64_t taps, int64_t longest) {
    const int64_t fewest = fw_max(fw_ceil_divide(channels * taps, longest), 1);
    for (int64_t runs = fewest; runs <= 4 * fewest; runs++)
        if (channels % runs == 0)
            return runs;
    return 0;
}

int64_t fw_onednn_runs(const fw_planning *planning, const fw_graph *graph,
                       const fw_node *convolution) {
    const bool is_hosted = planning->has_host && !planning->target->is_gpu;
    if (!(planning->has_onednn || is_hosted) || convolution->dtype != FW_F32)
        return 0;
    const int64_t groups = convolution->attributes.groups;
    const fw_size inputs = fw_node_at(graph, convolution->operands[0])->shape.extents[1];
    int64_t taps = 1;
    for (int axis = 2; axis < convolution->shape.rank; axis++)
        taps *= convolution->attributes.windows[axis].size;
    const int64_t runs = fw_count_runs(inputs.fixed / groups, taps, LONGEST_RUN);
    return groups > 1 || is_hosted ? runs == 1 : runs;
}

static fw_match match(const fw_offer *offer) {
    const fw_node *anchor = fw_anchor_of(offer);
    return (fw_match){.fits = anchor->op == FW_CONVOLUTION &&
                              (offer->planning->has_host ||
                               fw_onednn_runs(offer->planning, offer->graph, anchor) ||
                               !anchor->attributes.transposed)};
}

/* On a GPU, PyTorch would add the bias in a pass of its own. */
static bool takes_addend(const fw_planning *planning) {
    return planning->has_host && !planning->target->is_gpu;
}

static double cost(const fw_offer *offer) {
    /* Where space varies, it has no rival. */
    if (!offer->whole->levels->channels)
        return 0;
    const fw_convolution whole = fw_convolution_of(offer->graph, offer->whole);
    const fw_workload work = fw_survey_convolution(offer, &whole);
    double time = !offer->planning->has_host &&
                          fw_onednn_runs(offer->planning, offer->graph, fw_anchor_of(offer))
                      ? time_of_primitive(&work)
                  : !offer->planning->has_host ? time_unfolded(&work)
                  : work.target->is_gpu
                      ? time_of_cudnn(&work, fw_anchor_of(offer)->attributes.library_allows_tf32)
                      : time_of_onednn(&work);
    /* PyTorch takes this long to call cuDNN. A longer plan replays as a graph, and is spared it. */
    if (work.target->is_gpu && offer->product_count < FEWEST_REPLAYED_PRODUCTS)
        time = fmax(time, 45e-6);
    /* The library stores its result, rounds it to half precision, and may add the bias. */
    const int free_ops = 1 + (work.operand_bytes < work.sum_bytes) + takes_addend(offer->planning);
    if (whole.level_count == 1 && work.channel_ops[0] + work.position_ops[0] <= free_ops)
        return time;
    const double outputs =
        work.samples * (double)(fw_level_positions(whole.levels) * whole.levels->channels);
    return time + fw_pass_time(work.target, outputs * work.operand_bytes + work.stored_bytes,
                               fw_all_epilogue_ops(&work));
}

const fw_skeleton fw_convolution_library = {FW_CALLS_LIBRARY, match, cost,
                                            .takes_addend = takes_addend};
