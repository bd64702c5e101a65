/* A generated kernel: its source, and the launches that run it. */
#ifndef FW_SKELETONS_KERNEL_H
#define FW_SKELETONS_KERNEL_H

#include "abi.h"
#include "base/integer.h"
#include "emit/preamble.h"

/* A count that depends on run-time sizes. The items are cut into tiles, each tile gives so many
 * units of work, and a block takes so many units. Both divisions round up. */
typedef struct fw_count {
    fw_size items;
    int64_t tile_items, tile_units, block_units;
    int64_t most; /* if not 0 */
} fw_count;

static inline fw_count fw_count_tiles(fw_size items, int64_t tile_items) {
    return (fw_count){items, tile_items, 1, 1, 0};
}

static inline fw_count fw_count_of(int64_t count) {
    return fw_count_tiles(fw_fixed(count), 1);
}

static inline int64_t fw_count_at(const fw_count *count, fw_sizes sizes) {
    const int64_t tiles = fw_ceil_divide(fw_size_at(count->items, sizes), count->tile_items);
    const int64_t all = fw_ceil_divide(tiles * count->tile_units, count->block_units);
    return count->most ? fw_min(all, count->most) : all;
}

/* On a CPU a launch is a call, and only its entry point and its splits count. */
typedef struct fw_launch {
    const char *entry;
    fw_count blocks; /* along the grid's x */
    int splits;      /* along its y */
    int cluster[2];  /* blocks along x and y; zeros if there are no clusters */
    int threads, shared_bytes;
    bool awaits;    /* the kernel waits for those ahead of it, and so may be launched early */
    void *function; /* once it is loaded */
} fw_launch;

/* Of a multiprocessor's shared memory, the driver takes this much for each block. */
enum { FW_RESERVED_SHARED_BYTES = 1024 };

/* Not every GPU with clusters can run a larger one. */
enum { FW_LARGEST_PORTABLE_CLUSTER = 8 };

enum { FW_MOST_MAP_AXES = 5 };

/* A stack of matrices in one of a kernel's buffers, which the kernel reads with TMA. */
typedef struct fw_tensor_map {
    int buffer; /* its place among the kernel's */
    fw_dtype dtype;
    fw_size offset;
    int rank;
    /* Along a line, whose stride is 1; of lines; and of matrices. */
    fw_size extents[FW_MOST_MAP_AXES], strides[FW_MOST_MAP_AXES - 1];
    /* If the first has a size, the axes between the first and the last are a convolution's space.
     * A box's lines are then one tap's channels, for a run of its windows. */
    fw_window windows[FW_SPACE];
    int box_lines;
    bool rounds; /* floats, to TF32; the tensor cores would cut them */
} fw_tensor_map;

/* How far past an axis's last element the last window may start. */
static inline int fw_upper_corner(fw_window window) {
    return (int)(window.padding + 1 - fw_window_span(window));
}

static inline int fw_box_extent(const fw_tensor_map *map, int axis) {
    return axis == 0   ? FW_BOX_LINE_BYTES / fw_dtypes[map->dtype].bytes
           : axis == 1 ? map->box_lines
                       : 1;
}

typedef struct fw_kernel {
    const char *name, *source;
    fw_parameters parameters;
    fw_ints computed; /* nodes */
    fw_size scratch_bytes;
    bool reads_early; /* inputs that the plan does not change, before the kernel ahead has ended */
    bool follows; /* it runs beside the step before, and counts on that one to have waited for it
                     too */
    FW_LIST(fw_tensor_map) maps;

    /* The leading launches run once. The others then run in order, once for each round. */
    FW_LIST(fw_launch) launches;
    int leading_launches;
    fw_count rounds;

    /* On a CPU, these decide whether threads pay. The cost is one element's, in simple ops. */
    fw_size elements;
    int64_t cost;
} fw_kernel;

/* A kernel of one round, which has no launches yet. */
static inline fw_kernel fw_new_kernel(const char *name) {
    return (fw_kernel){.name = name, .rounds = fw_count_of(1)};
}

static inline int64_t fw_launch_count(const fw_kernel *kernel, fw_sizes sizes) {
    return kernel->leading_launches + (kernel->launches.count - kernel->leading_launches) *
                                          fw_count_at(&kernel->rounds, sizes);
}

/* The launch that comes at this place in a run. */
static inline const fw_launch *fw_launch_at(const fw_kernel *kernel, int64_t place) {
    const int leading = kernel->leading_launches;
    return &kernel->launches
                .items[place < leading
                           ? place
                           : leading + (place - leading) % (kernel->launches.count - leading)];
}

static inline double fw_kernel_ops(const fw_kernel *kernel, fw_sizes sizes) {
    return (double)fw_size_at(kernel->elements, sizes) * (double)kernel->cost;
}

#endif
