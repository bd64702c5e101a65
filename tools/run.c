/* fusewright-run: runs a saved plan on .npy files. */
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "api/model.h"
#include "npy.h"

static const char usage[] =
    "usage: fusewright-run MODEL.fw [INPUT.npy ...] [-o DIR] [--time] [--device D] [--seed N]\n"
    "  With neither -o nor --time, it lists the plan's inputs and outputs.\n"
    "  -o DIR      write each output as DIR/NAME.npy\n"
    "  --time      print the time of one run\n"
    "  --device D  cpu, cuda or cuda:N (default: cuda if there is a GPU)\n"
    "  --seed N    of the random draws (default: 0)\n";

enum { ROUNDS = 9, MOST_NAME = 64 };
static const double round_seconds = 0.02;

typedef struct job {
    const char *folder, *device;
    bool is_timed;
    uint64_t seed;
    char **paths; /* the plan's, and then the inputs' */
    int path_count;

    fw_arena arena;
    fw_model *model;
    int count, input_count;
    int64_t batch;
    npy_array *arrays;
    fw_port *ports;
    fw_tensor *tensors;
    void *workspace;
    size_t workspace_bytes;
    const char *current; /* the file that an error is about */
} job;

static bool read_number(const char *text, uint64_t *number) {
    char *end;
    errno = 0;
    *number = strtoull(text, &end, 10);
    return isdigit((unsigned char)*text) && !*end && !errno;
}

static void load(job *in) {
    uint64_t number = 0;
    const char *name = in->device;
    if (!name)
        name = fw_device_open(FW_DEVICE_CUDA, 0, &(fw_device){0}) == FW_OK ? "cuda" : "cpu";
    const bool is_cpu = strcmp(name, "cpu") == 0;
    if (!is_cpu && strcmp(name, "cuda") != 0 &&
        (strncmp(name, "cuda:", 5) != 0 || !read_number(name + 5, &number) || number > INT32_MAX))
        fw_throw(FW_INVALID, "the device is cpu, cuda or cuda:N, not %s", name);
    fw_must(fw_model_load(in->paths[0], is_cpu ? FW_DEVICE_CPU : FW_DEVICE_CUDA, (int)number,
                          &in->model));
    fw_model_seed(in->model, in->seed);
    in->input_count = (int)fw_model_input_count(in->model);
    in->count = in->input_count + (int)fw_model_output_count(in->model);
}

/* A name comes from a file, and so is no safe path and no safe text for a terminal. */
static const char *plain_text(job *in, const char *text) {
    char *name = fw_format(&in->arena, "%.*s", MOST_NAME, text);
    for (char *next = name; *next; next++)
        if (!isalnum((unsigned char)*next) && (next == name || !strchr("-.", *next)))
            *next = '_';
    return name;
}

static const char *plain_name(job *in, int number) {
    return plain_text(in, in->model->saved.ports.items[number].name);
}

static const char *size_name(job *in, int number) {
    return number ? plain_text(in, in->model->saved.named_sizes.items[number - 1].name) : "batch";
}

static void append_extent(job *in, fw_text *text, fw_size extent) {
    const int count = 1 + in->model->saved.named_sizes.count;
    if (fw_symbols_in(extent) >> count || !extent.varying) {
        fw_append(text, "%s",
                  extent.varying ? "?" : fw_format(&in->arena, "%" PRId64, extent.fixed));
        return;
    }
    fw_polynomial terms;
    fw_expand(extent, &terms);
    for (int i = 0; i < terms.count; i++) {
        const fw_monomial term = terms.items[i];
        const char *joint = "";
        fw_append(text, "%s", term.coefficient < 0 ? " - " : i ? " + " : "");
        if (llabs(term.coefficient) != 1 || !term.powers) {
            fw_append(text, "%lld", llabs(term.coefficient));
            joint = " * ";
        }
        for (int number = 0; number < count; number++)
            for (int n = fw_power_of(term.powers, number); n > 0; n--, joint = " * ")
                fw_append(text, "%s%s", joint, size_name(in, number));
    }
}

static const char *shape_of(job *in, int number) {
    const fw_shape *shape = &in->model->saved.ports.items[number].shape;
    fw_text text = fw_text_new(&in->arena);
    for (int axis = 0; axis < shape->rank; axis++) {
        fw_append(&text, "%s", axis ? ", " : "");
        append_extent(in, &text, shape->extents[axis]);
    }
    return fw_format(&in->arena, "(%s%s)", text.bytes, shape->rank == 1 ? "," : "");
}

static void list_ports(job *in) {
    for (int i = 0; i < in->count; i++)
        printf("%-6s  %s: %s %s\n", i < in->input_count ? "input" : "output", plain_name(in, i),
               fw_dtypes[in->model->saved.ports.items[i].dtype].name, shape_of(in, i));
}

/* The mapping lasts as long as the program. */
static npy_array read_array(const char *path) {
    struct stat status;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0 || fstat(descriptor, &status) != 0)
        fw_throw(FW_UNAVAILABLE, "%s", strerror(errno));
    if (!S_ISREG(status.st_mode) || !status.st_size)
        fw_throw(FW_INVALID, "it is empty, or not a regular file");
    void *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (bytes == MAP_FAILED)
        fw_throw(FW_UNAVAILABLE, "%s", strerror(errno));
    close(descriptor);
    return npy_parse(bytes, (size_t)status.st_size);
}

/* The first axis that has a run-time size gives its value, and the others must agree. */
static void read_inputs(job *in) {
    if (in->path_count - 1 != in->input_count)
        fw_throw(FW_INVALID, "the plan takes %d inputs, and %d were given", in->input_count,
                 in->path_count - 1);
    in->arrays = FW_NEW(&in->arena, npy_array, in->input_count);
    fw_learnt learnt = {fw_batch_alone(-1), 0};
    for (int i = 0; i < in->input_count; i++) {
        const npy_array *array = &in->arrays[i];
        in->arrays[i] = read_array(in->current = in->paths[i + 1]);
        const fw_learnt before = learnt;
        if (fw_learn_sizes(&learnt, &in->model->saved.ports.items[i].shape, array->shape,
                           array->rank))
            continue;
        fw_text known = fw_text_new(&in->arena);
        for (int number = 0; number <= in->model->saved.named_sizes.count; number++)
            if (before.known >> number & 1)
                fw_append(&known, "%s%s = %" PRId64, known.length ? ", " : " with ",
                          size_name(in, number), before.sizes.of[number]);
        fw_throw(FW_INVALID, "input %s has shape %s, and the plan takes %s%s", plain_name(in, i),
                 fw_print_shape(array->shape, array->rank).text, shape_of(in, i), known.bytes);
    }
    in->batch = learnt.sizes.of[0];
    in->current = NULL;
}

static void *converted(job *in, int number) {
    const npy_array *array = &in->arrays[number];
    const fw_port *port = &in->ports[number];
    void *values = fw_allocate(&in->arena, port->bytes);
    in->current = in->paths[number + 1];
    npy_convert(array, port->dtype, values);
    if (!npy_holds(array, port->dtype))
        (void)fprintf(stderr, "fusewright-run: note: %s is %s, and was converted to %s\n",
                      in->current, npy_dtype_name(&in->arena, array), fw_dtypes[port->dtype].name);
    in->current = NULL;
    return values;
}

/* No kernel takes a batch of none. Its outputs are known all the same, if they too are empty
 * and no formula gives their sizes. */
static bool is_empty(const job *in) {
    const fw_saved *saved = &in->model->saved;
    bool is_so =
        in->batch == 0 && saved->variants.count && !saved->variants.items->formula.terms.count;
    for (int i = in->input_count; i < in->count && is_so; i++)
        is_so = !fw_shape_elements(&saved->ports.items[i].shape).fixed;
    return is_so;
}

static void describe_empty_ports(job *in) {
    const fw_saved *saved = &in->model->saved;
    for (int i = 0; i < in->count; i++) {
        fw_port *port = &in->ports[i];
        fw_must(fw_model_port(in->model, (size_t)i, saved->batches.low, port));
        for (int axis = 0; axis < port->tensor.rank; axis++)
            port->shape[axis] = saved->ports.items[i].shape.extents[axis].fixed;
        port->bytes = 0;
    }
}

static void prepare(job *in) {
    for (int i = 0; i < in->input_count; i++)
        memcpy(in->ports[i].shape, in->arrays[i].shape,
               (size_t)in->arrays[i].rank * sizeof(int64_t));
    fw_must(fw_model_reshape(in->model, in->ports, (size_t)in->count, &in->workspace_bytes));
}

static void allocate(job *in) {
    const fw_device *device = &in->model->device;
    in->tensors = FW_NEW(&in->arena, fw_tensor, in->count);
    for (int i = 0; i < in->count; i++) {
        in->tensors[i] = in->ports[i].tensor;
        fw_must(fw_device_allocate(device, in->ports[i].bytes,
                                   i < in->input_count ? converted(in, i) : NULL,
                                   &in->tensors[i].data));
    }
    fw_must(fw_device_allocate(device, in->workspace_bytes, NULL, &in->workspace));
}

static double seconds_a_run(job *in, int64_t repeats) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int64_t i = 0; i < repeats; i++)
        fw_must(fw_model_run(in->model, in->batch, in->tensors, (size_t)in->count, in->workspace,
                             NULL));
    fw_must(fw_device_read(&in->model->device, NULL, NULL, 0));
    clock_gettime(CLOCK_MONOTONIC, &end);
    return ((double)(end.tv_sec - start.tv_sec) + 1e-9 * (double)(end.tv_nsec - start.tv_nsec)) /
           (double)repeats;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void time_runs(job *in) {
    const int64_t repeats = 1 + (int64_t)(round_seconds / (seconds_a_run(in, 3) + 1e-7));
    double times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++)
        times[round] = seconds_a_run(in, repeats);
    qsort(times, ROUNDS, sizeof *times, ascending);
    printf("%.2f us a run on %s: the median of %d loops of %" PRId64 "\n", 1e6 * times[ROUNDS / 2],
           in->model->device.context ? "the GPU" : "the CPU", ROUNDS, repeats);
}

static void make_folder(job *in) {
    char *path = fw_format(&in->arena, "%s/", in->current = in->folder);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path, S_IRWXU | S_IRWXG | S_IRWXO);
        *slash = '/';
    }
    if (!*in->folder || access(path, W_OK) != 0)
        fw_throw(FW_UNAVAILABLE, "it is no folder that can be written");
    in->current = NULL;
}

static void write_output(job *in, int number) {
    const char *name = plain_name(in, number);
    for (int other = in->input_count; other < in->count; other++)
        if (other != number && strcmp(plain_name(in, other), plain_name(in, number)) == 0)
            name = fw_format(&in->arena, "%s~%d", plain_name(in, number), number - in->input_count);
    const fw_port *port = &in->ports[number];
    void *values = fw_allocate(&in->arena, port->bytes);
    if (port->bytes)
        fw_must(fw_device_read(&in->model->device, values, in->tensors[number].data, port->bytes));
    size_t length;
    const unsigned char *file = npy_file(&in->arena, port, values, &length);
    in->current = fw_format(&in->arena, "%s/%s.npy", in->folder, name);
    if (!fw_replace_file(in->current, file, length))
        fw_throw(FW_UNAVAILABLE, "%s", strerror(errno));
    printf("%s: %s %s\n", in->current,
           port->dtype == FW_BF16 ? "bf16 as f32" : fw_dtypes[port->dtype].name,
           fw_print_shape(port->shape, port->tensor.rank).text);
    in->current = NULL;
}

static void work(void *state) {
    job *in = state;
    load(in);
    if (!in->folder && !in->is_timed) {
        list_ports(in);
        if (in->path_count > 1)
            fw_throw(FW_INVALID, "to run it, give -o DIR or --time");
        return;
    }
    read_inputs(in);
    in->ports = FW_NEW(&in->arena, fw_port, in->count);
    const bool has_work = !is_empty(in);
    (has_work ? prepare : describe_empty_ports)(in);
    if (in->folder)
        make_folder(in);
    if (has_work) {
        allocate(in);
        seconds_a_run(in, 1);
    }
    for (int i = in->input_count; in->folder && i < in->count; i++)
        write_output(in, i);
    if (has_work && in->is_timed)
        time_runs(in);
}

/* Returns an exit status, or -1 to go on. */
static int read_options(job *in, int count, char **arguments) {
    const struct option options[] = {{"time", no_argument, NULL, 't'},
                                     {"device", required_argument, NULL, 'd'},
                                     {"seed", required_argument, NULL, 's'},
                                     {"help", no_argument, NULL, 'h'},
                                     {0}};
    bool is_valid = true;
    for (int option; (option = getopt_long(count, arguments, "o:h", options, NULL)) != -1;) {
        if (option == 'h')
            return fputs(usage, stdout) < 0;
        in->is_timed |= option == 't';
        in->folder = option == 'o' ? optarg : in->folder;
        in->device = option == 'd' ? optarg : in->device;
        is_valid &= option != '?' && (option != 's' || read_number(optarg, &in->seed));
    }
    in->paths = arguments + optind;
    in->path_count = count - optind;
    if (is_valid && in->path_count)
        return -1;
    (void)fputs(usage, stderr);
    return 2;
}

int main(int count, char **arguments) {
    job in = {0};
    const int early = read_options(&in, count, arguments);
    if (early >= 0)
        return early;
    const fw_status status = fw_try(work, &in);
    if (status != FW_OK)
        (void)fprintf(stderr, "fusewright-run: %s%s%s\n", in.current ? in.current : "",
                      in.current ? ": " : "", fw_last_error());
    for (int i = 0; in.tensors && i < in.count; i++)
        fw_device_free(&in.model->device, in.tensors[i].data);
    if (in.workspace)
        fw_device_free(&in.model->device, in.workspace);
    fw_model_destroy(in.model);
    fw_arena_clear(&in.arena);
    return status != FW_OK;
}
