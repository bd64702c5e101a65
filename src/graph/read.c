/* Reads the text form (docs/graph.md). */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "graph/migration.h"

enum { MAX_TEXT_BYTES = 64 << 20 };

typedef struct reader {
    fw_graph *graph;
    const char *next;
    int line;
    fw_ints numbers; /* the graph's number for each of the text's, as equal nodes merge */
    fw_ints operands;
    int externals;
    fw_migration *migration; /* NULL unless the text has version 1 */
} reader;

static void skip_spaces(reader *in) {
    in->next += strspn(in->next, " \t\r");
}

static bool accept(reader *in, const char *token) {
    skip_spaces(in);
    size_t length = strlen(token);
    if (strncmp(in->next, token, length) != 0)
        return false;
    in->next += length;
    return true;
}

static void expect(reader *in, const char *token) {
    if (!accept(in, token))
        fw_throw(FW_INVALID, "expected '%s'", token);
}

static bool accept_word(reader *in, const char *word) {
    const char *start = in->next;
    if (accept(in, word) && !isalnum((unsigned char)*in->next) && *in->next != '_')
        return true;
    in->next = start;
    return false;
}

static int64_t read_integer(reader *in, int64_t low, int64_t high) {
    skip_spaces(in);
    char *end;
    errno = 0;
    int64_t value = strtoll(in->next, &end, 10);
    if (end == in->next || *in->next == '\n')
        fw_throw(FW_INVALID, "expected a whole number");
    if (errno || value < low || value > high)
        fw_throw(FW_INVALID, "a number is out of range");
    in->next = end;
    return value;
}

static double read_real(reader *in) {
    char *end;
    double value = strtod(in->next, &end);
    if (end == in->next || isspace((unsigned char)*in->next))
        fw_throw(FW_INVALID, "expected a number");
    in->next = end;
    return value;
}

static fw_size read_size(reader *in) {
    fw_polynomial sum;
    fw_make_zero(&sum);
    do {
        fw_monomial next = {0, read_integer(in, -FW_MAX_ELEMENTS, FW_MAX_ELEMENTS)};
        for (; *in->next >= 'b' && *in->next < 'b' + FW_MOST_SYMBOLS; in->next++) {
            if (fw_power_of(next.powers, *in->next - 'b') == FW_MOST_POWER)
                fw_throw(FW_INVALID, "a symbol's power exceeds %d", FW_MOST_POWER);
            next.powers += fw_powers_of_symbol(*in->next - 'b');
        }
        fw_add_monomial(&sum, next);
    } while (*in->next == '+' || *in->next == '-');
    return fw_size_of(&sum);
}

static int read_sizes(reader *in, fw_size sizes[FW_MAX_RANK]) {
    int count = 0;
    expect(in, "[");
    while (!accept(in, "]")) {
        if (count == FW_MAX_RANK)
            fw_throw(FW_INVALID, "the rank exceeds %d", FW_MAX_RANK);
        if (count)
            expect(in, ",");
        sizes[count++] = read_size(in);
    }
    return count;
}

static void read_one_an_axis(reader *in, const char *key, fw_node *node, fw_size *sizes) {
    expect(in, key);
    if (read_sizes(in, sizes) != node->shape.rank)
        fw_throw(FW_INVALID, "'%s' needs one entry an axis", key);
}

static int64_t read_keyed(reader *in, const char *key) {
    expect(in, key);
    return read_integer(in, INT64_MIN, INT64_MAX);
}

static int64_t read_axes(reader *in) {
    fw_size axes[FW_MAX_RANK];
    int64_t mask = 0;
    expect(in, "axes=");
    for (int i = read_sizes(in, axes) - 1; i >= 0; i--) {
        if (axes[i].varying || axes[i].fixed < 0 || axes[i].fixed >= FW_MAX_RANK)
            fw_throw(FW_INVALID, "an axis is out of range");
        mask |= INT64_C(1) << axes[i].fixed;
    }
    return mask;
}

static void read_windows(reader *in, fw_node *node) {
    const char *const keys[] = {"window=", "strides=", "padding=", "dilation="};
    fw_size lists[FW_COUNT(keys)][FW_MAX_RANK];
    for (int i = 0; i < FW_COUNT(keys); i++) {
        read_one_an_axis(in, keys[i], node, lists[i]);
        for (int axis = 0; axis < node->shape.rank; axis++)
            if (lists[i][axis].varying || llabs(lists[i][axis].fixed) > FW_MAX_WINDOW_NUMBER)
                fw_throw(FW_INVALID, "'%s' takes counts below 2^30", keys[i]);
    }
    for (int axis = 0; axis < node->shape.rank && axis < FW_MAX_WINDOW_RANK; axis++)
        node->attributes.windows[axis] =
            (fw_window){(int32_t)lists[0][axis].fixed, (int32_t)lists[1][axis].fixed,
                        (int32_t)lists[2][axis].fixed, (int32_t)lists[3][axis].fixed};
    if (node->op == FW_CONVOLUTION) {
        expect(in, "groups=");
        node->attributes.groups = (int32_t)read_integer(in, 1, FW_MAX_WINDOW_NUMBER);
        node->attributes.transposed = accept_word(in, "transposed");
        node->attributes.channels_last = accept_word(in, "channels_last");
        node->attributes.allows_cudnn = accept_word(in, "cudnn");
    }
}

static void read_attributes(reader *in, fw_node *node) {
    fw_attributes *attributes = &node->attributes;
    if (node->op == FW_INPUT) {
        attributes->alignment = read_keyed(in, "align=");
        attributes->by_value = accept_word(in, "by_value");
    } else if (node->op == FW_CONSTANT && fw_dtypes[node->dtype].floating) {
        expect(in, "value=");
        attributes->value.real = read_real(in);
    } else if (node->op == FW_LOOP) {
        attributes->is_backwards = (int8_t)accept_word(in, "backwards");
    } else if (node->op == FW_CONSTANT || node->op == FW_CARRIED) {
        attributes->value.integer = read_keyed(in, "value=");
    } else if (node->op == FW_SIZE) {
        expect(in, "value=");
        attributes->offset = read_size(in);
    } else if (node->op == FW_VIEW || node->op == FW_WRITE) {
        read_one_an_axis(in, "strides=", node, attributes->strides);
        expect(in, "offset=");
        attributes->offset = read_size(in);
    } else if (node->op == FW_INSERT) {
        read_one_an_axis(in, "starts=", node, attributes->starts);
    } else if (fw_is_draw(node->op)) {
        attributes->width = read_keyed(in, "width=");
        attributes->threads = read_keyed(in, "threads=");
    } else if (fw_sweeps(node->op)) {
        attributes->axes = read_axes(in);
    } else if (fw_ops[node->op].class == FW_CLASS_WINDOW) {
        read_windows(in, node);
    } else if (node->op == FW_SCATTER) {
        attributes->value.integer = accept_word(in, "adds")            ? FW_ADDS
                                    : accept_word(in, "keeps_largest") ? FW_KEEPS_LARGEST
                                                                       : FW_REPLACES;
    } else if (fw_is_attention(node->op)) {
        attributes->weighting = accept_word(in, "softmax")        ? FW_SOFTMAX
                                : accept_word(in, "safe_softmax") ? FW_SAFE_SOFTMAX
                                                                  : FW_AS_GIVEN;
        attributes->is_causal = (int8_t)accept_word(in, "causal");
        if (node->op != FW_ATTENTION) {
            expect(in, "scale=");
            attributes->value.real = read_real(in);
        }
    } else if (node->op == FW_EXTERNAL) {
        attributes->value.integer = in->externals++;
    }
    if (fw_is_product(node->op)) {
        attributes->allows_tf32 = accept_word(in, "tf32");
        attributes->library_allows_tf32 = accept_word(in, "library_tf32");
    }
}

/* Version 1 had two more names. */
static fw_retired read_op(reader *in, fw_node *node) {
    if (in->migration && accept_word(in, "choice")) {
        node->op = FW_COPY;
        return FW_RETIRED_CHOICE;
    }
    if (in->migration && accept_word(in, "layer")) {
        node->op = FW_MATMUL;
        return FW_NOT_RETIRED;
    }
    while (!accept_word(in, fw_ops[node->op].name))
        if (++node->op == FW_OP_COUNT)
            fw_throw(FW_INVALID, "unknown op");
    if (node->op == FW_PATCHES || node->op == FW_SOFTMAX_POOL)
        fw_throw(FW_INVALID, "unknown op");
    return FW_NOT_RETIRED;
}

static int read_reference(reader *in) {
    int64_t number = read_integer(in, 0, INT32_MAX);
    if (number >= in->numbers.count)
        fw_throw(FW_INVALID, "%%%d is not defined yet", (int)number);
    return in->numbers.items[number];
}

static void read_node(reader *in) {
    if (read_integer(in, 0, INT32_MAX) != in->numbers.count)
        fw_throw(FW_INVALID, "expected node %%%d", in->numbers.count);
    expect(in, "=");
    fw_node node = {0};
    fw_retired retired = read_op(in, &node);
    while (!accept_word(in, fw_dtypes[node.dtype].name))
        if (++node.dtype == FW_DTYPE_COUNT)
            fw_throw(FW_INVALID, "unknown dtype");
    node.shape.rank = read_sizes(in, node.shape.extents);
    in->operands.count = 0;
    while (accept(in, "%"))
        FW_PUSH(in->graph->arena, in->operands, read_reference(in));
    node.operands = in->operands.items;
    node.operand_count = in->operands.count;
    if ((node.op == FW_SCATTER && node.operand_count > FW_SCATTER_OPERANDS) ||
        (fw_is_attention(node.op) && fw_has_hooked_slopes(&node)))
        fw_throw(FW_INVALID, "%s: wrong number of operands", fw_ops[node.op].name);
    read_attributes(in, &node);
    if (retired == FW_RETIRED_CHOICE)
        accept_word(in, "tf32");
    if (in->migration && node.op == FW_EXTERNAL && accept_word(in, "product"))
        retired = FW_RETIRED_PRODUCT;
    node.origin = accept(in, "@") ? (int)read_integer(in, 0, INT32_MAX) : FW_NO_ORIGIN;
    FW_PUSH(in->graph->arena, in->numbers,
            in->migration ? fw_migrate_node(in->migration, in->graph, node, retired)
                          : fw_graph_add(in->graph, node));
}

static void end_line(reader *in) {
    if (accept(in, "#"))
        in->next += strcspn(in->next, "\n");
    if (*in->next && !accept(in, "\n"))
        fw_throw(FW_INVALID, "expected the end of the line");
    in->line++;
}

static void read_lines(void *state) {
    reader *in = state;
    expect(in, "fusewright-graph");
    const int64_t version = read_integer(in, 1, INT32_MAX);
    if (version > FW_GRAPH_VERSION)
        fw_throw(FW_INVALID, "the format is newer than version %d, which this release reads",
                 FW_GRAPH_VERSION);
    if (version == 1)
        in->migration = FW_NEW(in->graph->arena, fw_migration, 1);
    for (end_line(in); *in->next; end_line(in)) {
        if (accept(in, "%")) {
            read_node(in);
        } else if (accept_word(in, "output")) {
            expect(in, "%");
            fw_graph_add_output(in->graph, read_reference(in));
        }
    }
}

fw_graph *fw_graph_read(fw_arena *arena, const char *text, size_t length) {
    if (length > MAX_TEXT_BYTES)
        fw_throw(FW_INVALID, "the graph's text exceeds the limit of 64 MiB");
    if (memchr(text, 0, length))
        fw_throw(FW_INVALID, "the graph's text holds a NUL byte");
    char *terminated = memcpy(fw_allocate(arena, length + 1), text, length);
    reader in = {.graph = fw_graph_new(arena), .next = terminated, .line = 1};
    int lines = 0;
    for (size_t i = 0; i < length && lines < FW_MAX_NODES; i++)
        lines += text[i] == '\n';
    fw_graph_reserve(in.graph, lines);
    fw_status status = fw_try(read_lines, &in);
    if (status != FW_OK)
        fw_throw(status, "graph line %d: %s", in.line, fw_last_error());
    return in.migration ? fw_finish_migration(in.migration, in.graph) : in.graph;
}
