/* The function is a run of blocks and loops. A block is straight-line code under FW_EACH_CHAIN,
 * which a CPU vectorises. What does not vary comes before the block, and what a later block needs
 * is kept in an array with an element for each chain. */
#include "mcmc/routine_source.h"

#include <inttypes.h>

#include "base/integer.h"
#include "emit/expression.h"
#include "target/target.h"

/* GCC gives up on a loop with many more loads and stores. */
enum { MOST_IN_A_BLOCK = 256 };
enum { WORK_OF_A_WARPS_SUM = 30 };
/* An entry's home is one of these, or the number of the piece that is its block. */
enum { NOWHERE, ANYWHERE = -1, KEPT = -2 };
enum { TOP, IN_ROW, IN_COLUMN };

typedef struct emitter {
    fw_arena *arena;
    const fw_routine *routine;
    fw_indexes indexes; /* with the open loops' extents */
    FW_LIST(fw_text) pieces;
    int *homes, *visits, *kept_from;
    int visit, block, block_size;
    fw_ints made;               /* the entries that have a home, in order */
    fw_ints pending[IN_COLUMN]; /* the loops that each open scope needs */
    double repeats, *work;
    fw_routine_cost cost;
    bool has_team;
    bool is_by_warps; /* each warp has a row of the open loop, and its lanes share the columns */
} emitter;

static const fw_entry *entry_at(const emitter *out, int number) {
    return fw_entry_at(out->routine, number);
}

static int depth_of(const fw_entry *entry) {
    return entry->uses_column ? IN_COLUMN : entry->uses_row ? IN_ROW : TOP;
}

/* A byte among floats would narrow a CPU's vectors. */
static const char *type_of(const fw_entry *entry) {
    return fw_dtypes[entry->dtype == FW_BOOL ? FW_I32 : fw_dtypes[entry->dtype].held_as].name;
}

static fw_text *new_piece(emitter *out) {
    fw_text piece = fw_text_new(out->arena);
    FW_PUSH(out->arena, out->pieces, piece);
    return &out->pieces.items[out->pieces.count - 1];
}

static void open_block(emitter *out) {
    if (out->block && out->block_size++ < MOST_IN_A_BLOCK)
        return;
    new_piece(out);
    out->block = out->pieces.count;
    out->block_size = 0;
    fw_append(new_piece(out), "FW_EACH_CHAIN {\n");
    fw_append(new_piece(out), "}\n");
}

static void in_block(emitter *out, const char *statement) {
    fw_append(&out->pieces.items[out->block], "    %s;\n", statement);
    *out->work += out->repeats;
}

static void after_block(emitter *out, const char *line) {
    out->block = 0;
    fw_append(new_piece(out), "%s\n", line);
}

static void declare_kept(emitter *out, int number, int home) {
    if (!out->kept_from[number])
        fw_append(out->pieces.items, "FW_FIELD fw_%s k%d[FW_TILE_CHAINS];\n",
                  type_of(entry_at(out, number)), number);
    out->kept_from[number] = home;
}

static const char *constant_text(const emitter *out, fw_dtype dtype, double real, int64_t integer) {
    fw_value value = {.dtype = dtype, .constant.integer = integer};
    if (fw_dtypes[dtype].floating)
        value.constant.real = real;
    return fw_emit_constant(out->arena, &value);
}

/* For use in the open block. */
static const char *name_of(emitter *out, int number) {
    const fw_entry *entry = entry_at(out, number);
    int home = out->homes[number];
    if (entry->kind == FW_ENTRY_CONSTANT)
        return constant_text(out, entry->dtype, entry->constant.real, entry->constant.integer);
    if (home == ANYWHERE || home == out->block)
        return fw_format(out->arena, "v%d", number);
    if (home != KEPT && out->kept_from[number] != home) {
        declare_kept(out, number, home);
        fw_append(&out->pieces.items[home], "    k%d[c] = v%d;\n", number, number);
    }
    return fw_format(out->arena, "k%d[c]", number);
}

static const char *const result_names[FW_DENSITY_OUTPUTS] = {"density", "values", "gradient"};

/* NULL for an array that is no result. */
static const char *result_name(const emitter *out, int number) {
    for (int output = 0; output < FW_DENSITY_OUTPUTS; output++)
        if (out->routine->results[output] == number)
            return result_names[output];
    return NULL;
}

static const char *element_text(const emitter *out, int number, const char *position) {
    const fw_entry *array = entry_at(out, number);
    if (array->kind == FW_ENTRY_DATA)
        return fw_format(out->arena, "fw_widen_%s(t%d[%s])", fw_dtypes[array->dtype].name, number,
                         position);
    const char *name = array->kind == FW_ENTRY_POINT ? "point" : result_name(out, number);
    return fw_format(out->arena, "FW_%s(%s, %s)", array->length > FW_MOST_UNROLLED ? "FAR" : "NEAR",
                     name ? name : fw_format(out->arena, "t%d", number), position);
}

/* Whether the lanes have one such array among them, and not one each. */
static bool is_common(const emitter *out, const fw_entry *array) {
    return out->has_team && array->kind > FW_ENTRY_DATA && array->length > FW_MOST_UNROLLED;
}

/* Of a value that all the lanes have. */
static void store_once(emitter *out, int array, const char *position, int value) {
    open_block(out);
    in_block(out, fw_format(out->arena, "%s%s = %s",
                            is_common(out, entry_at(out, array)) ? "if (FW_LANE == 0) " : "",
                            element_text(out, array, position), name_of(out, value)));
}

static int64_t room_of(const fw_entry *array) {
    const int64_t bytes = array->length * fw_max(fw_dtypes[array->dtype].bytes, sizeof(float));
    return fw_ceil_divide(bytes, FW_WORD_BYTES) * FW_WORD_BYTES;
}

static void declare_array(emitter *out, int number) {
    const fw_entry *array = entry_at(out, number);
    if (result_name(out, number))
        return;
    if (array->length <= FW_MOST_UNROLLED) {
        fw_append(out->pieces.items, "FW_FIELD fw_%s t%d[%" PRId64 " * FW_TILE_CHAINS];\n",
                  type_of(array), number, array->length);
        return;
    }
    fw_append(out->pieces.items, "fw_%s *const t%d = FW_ROOM(fw_%s, %" PRId64 ");\n",
              type_of(array), number, type_of(array), out->cost.scratch_bytes);
    out->cost.scratch_bytes += room_of(array);
}

static const char *applied(const emitter *out, fw_op op, fw_dtype to, fw_dtype from,
                           const char *const *operands) {
    return fw_emit_apply(out->arena, &(fw_value){.op = op, .dtype = to}, from, operands);
}

static const char *expression_of(emitter *out, const fw_entry *entry) {
    if (entry->kind == FW_ENTRY_INDEX)
        return fw_emit_plain_index(out->arena, &out->indexes, entry->number);
    if (entry->kind == FW_ENTRY_CARRIED)
        return fw_format(out->arena, "carried%d[c]", entry->number);
    if (entry->kind == FW_ENTRY_ELEMENT)
        return element_text(out, entry->operands[0], name_of(out, entry->operands[1]));
    const char *names[3] = {0};
    for (int i = 0; i < entry->operand_count; i++)
        names[i] = name_of(out, entry->operands[i]);
    if (entry->kind == FW_ENTRY_INSIDE)
        return fw_format(out->arena, "fw_inside(%s, %" PRId64 ")", names[0], entry->length);
    *out->work += out->repeats * (fw_op_cost(entry->op) - 1);
    fw_dtype from = entry_at(out, entry->operands[entry->operand_count - 1])->dtype;
    return applied(out, entry->op, entry->dtype, from, names);
}

static void settle(emitter *out, int number, int home) {
    out->homes[number] = home;
    FW_PUSH(out->arena, out->made, number);
}

static void emit_loops(emitter *out, int first);
static void ensure(emitter *out, int number);

/* After the stores to an array, and before it is read. */
static void finish_array(emitter *out, int number) {
    const fw_entry *array = entry_at(out, number);
    const bool is_scan = fw_is_scan(array->op), shares = is_common(out, array);
    if (shares) {
        after_block(out, "FW_MEET();");
        out->cost.merges++;
    }
    if (!is_scan && !fw_is_matrix_op(array->op))
        return;
    after_block(out,
                fw_format(out->arena,
                          "fw_%s_in_place_%s(t%d, %s, %s, %" PRId64 ", %" PRId64 ", %" PRId64 ");",
                          fw_ops[array->op].name, type_of(array), number,
                          array->length > FW_MOST_UNROLLED ? "FW_PITCH" : "FW_TILE_CHAINS",
                          shares ? "FW_LANES" : "1", array->length / array->height / array->width,
                          array->height, array->width));
    /* No more lanes share a factorisation than it has rows. */
    *(shares && is_scan ? &out->cost.shared_work : out->work) +=
        (double)(array->length * (is_scan || shares ? 1 : array->height));
}

/* The array from which a long table copies an entry, perhaps with a cast, or -1. */
static int source_of(const emitter *out, const fw_entry *table, int number, int64_t *position) {
    const fw_entry *entry = entry_at(out, number);
    if (entry->kind == FW_ENTRY_APPLY && entry->op == FW_CAST)
        number = entry->operands[0];
    if (table->length <= FW_MOST_UNROLLED ||
        !fw_is_constant_element(out->routine, number, position))
        return -1;
    const int array = entry_at(out, number)->operands[0];
    return entry_at(out, array)->length > FW_MOST_UNROLLED ? array : -1;
}

static void copy_in_loop(emitter *out, int number, int source) {
    const fw_entry *table = entry_at(out, number);
    fw_text moves = fw_text_new(out->arena);
    int count = 0;
    for (int i = 0; i < table->operand_count; i++) {
        int64_t position = 0;
        if (source_of(out, table, table->operands[i], &position) == source)
            fw_append(&moves, "%s{%d, %" PRId64 "}", count++ ? ", " : "", i, position);
    }
    const fw_dtype from = entry_at(out, source)->dtype;
    const char *value = element_text(out, source, "moves[at.row][1]");
    after_block(out, fw_format(out->arena,
                               "{\nstatic const int moves[][2] = {%s};\n"
                               "FW_ROLLED FW_%s(%d) FW_EACH_CHAIN %s = %s;\n}",
                               moves.bytes, is_common(out, table) ? "SHARE_ROWS" : "EACH_ROW",
                               count, element_text(out, number, "moves[at.row][0]"),
                               from == table->dtype
                                   ? value
                                   : applied(out, FW_CAST, table->dtype, from, &value)));
    *(is_common(out, table) ? &out->cost.shared_work : out->work) += count;
}

static void emit_table(emitter *out, int number) {
    const fw_entry *table = entry_at(out, number);
    fw_ints sources = {0};
    int64_t position;
    for (int i = 0; i < table->operand_count; i++) {
        const int source = source_of(out, table, table->operands[i], &position);
        ensure(out, source < 0 ? table->operands[i] : source);
        if (source >= 0)
            fw_ints_include(out->arena, &sources, source);
    }
    declare_array(out, number);
    for (int i = 0; i < table->operand_count; i++)
        if (source_of(out, table, table->operands[i], &position) < 0)
            store_once(out, number, fw_format(out->arena, "%d", i), table->operands[i]);
    after_block(out, "");
    for (int i = 0; i < sources.count; i++)
        copy_in_loop(out, number, sources.items[i]);
    finish_array(out, number);
    settle(out, number, KEPT);
}

static void ensure(emitter *out, int number) {
    const fw_entry *entry = entry_at(out, number);
    if (out->homes[number] || entry->kind == FW_ENTRY_CONSTANT || entry->kind == FW_ENTRY_POINT)
        return;
    if (entry->kind == FW_ENTRY_DATA) {
        const char *type = fw_dtypes[entry->dtype].name;
        fw_append(out->pieces.items, "const fw_stored_%s *const t%d = FW_DATA(%s, %d);\n", type,
                  number, type, entry->number);
        out->homes[number] = ANYWHERE;
        return;
    }
    if (entry->rows || entry->columns) {
        emit_loops(out, number);
        return;
    }
    if (entry->kind == FW_ENTRY_TABLE) {
        emit_table(out, number);
        return;
    }
    for (int i = 0; i < entry->operand_count; i++)
        ensure(out, entry->operands[i]);
    open_block(out);
    const char *statement = fw_format(out->arena, "const fw_%s v%d = %s",
                                      entry->kind == FW_ENTRY_INDEX ? "index" : type_of(entry),
                                      number, expression_of(out, entry));
    if (entry->varies)
        in_block(out, statement);
    else
        fw_append(&out->pieces.items[out->block - 1], "%s;\n", statement);
    if (!entry->varies && entry->kind == FW_ENTRY_ELEMENT) {
        *out->work += out->repeats;
        out->cost.lone_data_bytes +=
            (depth_of(entry) == TOP) * (int64_t)fw_dtypes[entry->dtype].bytes;
    }
    settle(out, number, entry->varies ? out->block : ANYWHERE);
}

/* Lists what an entry needs and has no home, at `depth` or above: either the loops, or else the
 * entries nearest to it. */
static void gather(emitter *out, int number, int depth, bool wants_loops, fw_ints *found) {
    const fw_entry *entry = entry_at(out, number);
    if (out->homes[number] || out->visits[number] == out->visit)
        return;
    out->visits[number] = out->visit;
    if (depth_of(entry) <= depth && (!wants_loops || entry->rows || entry->columns)) {
        FW_PUSH(out->arena, *found, number);
        if (!wants_loops)
            return;
    }
    for (int i = 0; i < entry->operand_count; i++)
        gather(out, entry->operands[i], depth, wants_loops, found);
}

static fw_ints gather_for(emitter *out, const fw_ints *users, int depth, bool wants_loops) {
    fw_ints found = {0};
    out->visit++;
    for (int i = 0; i < users->count; i++)
        for (int k = 0; k < entry_at(out, users->items[i])->operand_count; k++)
            gather(out, entry_at(out, users->items[i])->operands[k], depth, wants_loops, &found);
    return found;
}

/* Computes what these loops need and does not change inside them. */
static void hoist(emitter *out, const fw_ints *loops, int depth) {
    fw_ints invariant = gather_for(out, loops, depth, false);
    for (int i = 0; i < invariant.count; i++)
        ensure(out, invariant.items[i]);
}

typedef struct outside {
    int made;
    double repeats, *work;
} outside;

static outside open_loop(emitter *out, const char *macro, int64_t extent) {
    after_block(out, fw_format(out->arena, "%s(%" PRId64 ") {", macro, extent));
    outside before = {out->made.count, out->repeats, out->work};
    out->repeats *= (double)extent;
    return before;
}

static void close_loop(emitter *out, outside before) {
    after_block(out, "}");
    while (out->made.count > before.made)
        out->homes[out->made.items[--out->made.count]] = NOWHERE;
    out->repeats = before.repeats;
    out->work = before.work;
}

static const char *identity_of(const emitter *out, const fw_entry *fold) {
    if (fold->op == FW_MAXIMUM || fold->op == FW_MINIMUM)
        return fw_format(out->arena, "FW_%s_%s", fold->op == FW_MAXIMUM ? "LOWEST" : "HIGHEST",
                         fw_dtypes[fold->dtype].name);
    return fold->op == FW_MUL || fold->op == FW_AND ? "1" : "0";
}

static void begin_loop(emitter *out, int number) {
    const fw_entry *loop = entry_at(out, number);
    if (loop->kind == FW_ENTRY_FOLD) {
        declare_kept(out, number, KEPT);
        open_block(out);
        in_block(out, fw_format(out->arena, "k%d[c] = %s", number, identity_of(out, loop)));
        return;
    }
    declare_array(out, number);
    for (int i = loop->number; loop->kind == FW_ENTRY_RECURRENCE && i < loop->operand_count;
         i += 2) {
        const fw_entry *carried = entry_at(out, loop->operands[i]);
        fw_append(out->pieces.items, "FW_FIELD fw_%s carried%d[FW_TILE_CHAINS];\n",
                  type_of(carried), carried->number);
        open_block(out);
        in_block(out, fw_format(out->arena, "carried%d[c] = %s", carried->number,
                                name_of(out, carried->operands[0])));
    }
    if (loop->kind == FW_ENTRY_SCATTER && is_common(out, loop)) {
        fw_append(out->pieces.items, "fw_%s *const w%d = FW_WARP_ROOM(fw_%s, %" PRId64 ");\n",
                  type_of(loop), number, type_of(loop), out->cost.warp_bytes);
        out->cost.warp_bytes += room_of(loop);
        after_block(
            out, fw_format(out->arena, "fw_clear_sums(w%d, %" PRId64 ");", number, loop->length));
        *out->work += 3 * (double)loop->length / FW_WARP;
    } else if (loop->kind == FW_ENTRY_SCATTER) {
        after_block(out, fw_format(out->arena, "FW_EACH_ROW(%" PRId64 ") FW_EACH_CHAIN %s = 0;",
                                   loop->length, element_text(out, number, "at.row")));
        *out->work += (double)loop->length;
    }
}

static void scatter_terms(emitter *out, int number) {
    const fw_entry *loop = entry_at(out, number);
    outside before = {0};
    if (loop->columns) {
        hoist(out, &(fw_ints){&number, 1, 1}, IN_ROW);
        out->indexes.columns = fw_fixed(loop->columns);
        before = open_loop(out, "FW_EACH_COLUMN", loop->columns);
    }
    for (int i = 0; i < loop->operand_count; i += 2) {
        ensure(out, loop->operands[i]);
        ensure(out, loop->operands[i + 1]);
        open_block(out);
        const char *position = name_of(out, loop->operands[i]),
                   *term = name_of(out, loop->operands[i + 1]);
        in_block(
            out,
            is_common(out, loop)
                ? fw_format(out->arena, "fw_add_to_sums(w%d, %s, %s, %" PRId64 " - at.row)", number,
                            position, term, loop->rows)
                : fw_format(out->arena, "%s += %s", element_text(out, number, position), term));
        *out->work += is_common(out, loop) * out->repeats * WORK_OF_A_WARPS_SUM;
    }
    if (loop->columns)
        close_loop(out, before);
}

/* Every carried value has been read by now, so each may take its next. */
static void end_turn(emitter *out, int number) {
    const fw_entry *loop = entry_at(out, number);
    for (int i = 0; i < loop->number; i++)
        store_once(out, number, fw_format(out->arena, "at.row * %d + %d", loop->number, i),
                   loop->operands[i]);
    for (int i = loop->number; i < loop->operand_count; i += 2) {
        open_block(out);
        in_block(out, fw_format(out->arena, "carried%d[c] = %s",
                                entry_at(out, loop->operands[i])->number,
                                name_of(out, loop->operands[i + 1])));
    }
}

static void continue_loop(emitter *out, int number) {
    const fw_entry *loop = entry_at(out, number);
    if (loop->kind == FW_ENTRY_SCATTER) {
        scatter_terms(out, number);
        return;
    }
    for (int i = 0; i < loop->operand_count; i++)
        ensure(out, loop->operands[i]);
    if (loop->kind == FW_ENTRY_RECURRENCE) {
        end_turn(out, number);
        return;
    }
    open_block(out);
    const char *names[3] = {0};
    for (int i = 0; i < loop->operand_count; i++)
        names[i] = name_of(out, loop->operands[i]);
    if (loop->kind == FW_ENTRY_FILL) {
        in_block(out, fw_format(out->arena, "%s%s = %s",
                                out->is_by_warps ? "if (FW_LANE % WARP == 0) " : "",
                                element_text(out, number, "at.row"), names[0]));
        return;
    }
    const char *total = names[loop->operand_count] = fw_format(out->arena, "k%d[c]", number);
    fw_op op = loop->operand_count == 2 ? FW_FMA : loop->op;
    in_block(out, fw_format(out->arena, "%s = %s", total,
                            applied(out, op, loop->dtype, loop->dtype, names)));
}

static bool is_shared(const emitter *out, const fw_entry *loop) {
    return loop->rows && (loop->kind == FW_ENTRY_FOLD || loop->kind == FW_ENTRY_SCATTER ||
                          (loop->kind == FW_ENTRY_FILL && is_common(out, loop)));
}

/* After a loop whose turns were shared among the lanes. */
static void merge_lanes(emitter *out, int number) {
    const fw_entry *loop = entry_at(out, number);
    if (loop->kind == FW_ENTRY_FILL)
        return;
    if (is_common(out, loop)) {
        after_block(out,
                    fw_format(out->arena, "FW_EACH_CHAIN fw_merge_sums(&%s, w%d, %" PRId64 ");",
                              element_text(out, number, "0"), number, loop->length));
        return;
    }
    bool is_fold = loop->kind == FW_ENTRY_FOLD;
    const char *place =
        is_fold ? fw_format(out->arena, "k%d[c]", number) : element_text(out, number, "at.row");
    const char *merged = applied(out, is_fold ? loop->op : FW_ADD, loop->dtype, loop->dtype,
                                 (const char *[]){"own", "other"});
    int64_t count = is_fold ? 1 : loop->length;
    after_block(out, loop->rows
                         ? fw_format(out->arena, "FW_MERGE_LANES(%" PRId64 ", fw_%s, %s, %s)",
                                     count, type_of(loop), place, merged)
                         : fw_format(out->arena, "FW_MERGE_WARP(fw_%s, %s, %s)", type_of(loop),
                                     place, merged));
    out->cost.merges += (double)count;
}

static bool run_together(const emitter *out, const fw_entry *a, const fw_entry *b) {
    return a->rows == b->rows && is_shared(out, a) == is_shared(out, b) &&
           (a->rows ? a->row_stage == b->row_stage
                    : a->columns == b->columns && a->column_stage == b->column_stage);
}

/* Data lies along its longest axis. So if each element of some arrays is a longer sum than they
 * have elements, neighbouring lanes take neighbouring terms. */
static bool suits_warps(const emitter *out, const fw_ints *loops) {
    bool suits = false;
    for (int i = 0; i < out->pending[IN_ROW].count; i++)
        suits |= entry_at(out, out->pending[IN_ROW].items[i])->columns >=
                 entry_at(out, *loops->items)->rows;
    for (int i = 0; i < loops->count; i++)
        suits &= entry_at(out, loops->items[i])->kind == FW_ENTRY_FILL &&
                 is_common(out, entry_at(out, loops->items[i]));
    return suits;
}

/* One loop serves all that the scope needs at the same stage and length. */
static void emit_loops(emitter *out, int first) {
    const fw_entry *model = entry_at(out, first);
    int depth = depth_of(model);
    fw_ints loops = {0};
    FW_PUSH(out->arena, loops, first);
    for (int i = 0; i < out->pending[depth].count; i++) {
        int other = out->pending[depth].items[i];
        if (other != first && !out->homes[other] && run_together(out, model, entry_at(out, other)))
            FW_PUSH(out->arena, loops, other);
    }
    hoist(out, &loops, depth);
    for (int i = 0; i < loops.count; i++)
        begin_loop(out, loops.items[i]);
    if (depth == TOP) {
        out->pending[IN_ROW] = gather_for(out, &loops, IN_ROW, true);
        out->is_by_warps = suits_warps(out, &loops);
    }
    const bool shares = is_shared(out, model) || out->is_by_warps;
    const char *const macros[2][2] = {
        {"FW_EACH_COLUMN", "FW_SHARE_COLUMNS"},
        {"FW_EACH_ROW", out->is_by_warps ? "FW_SHARE_ROWS_BY_WARPS" : "FW_SHARE_ROWS"}};
    int64_t extent = model->rows ? model->rows : model->columns;
    *(model->rows ? &out->indexes.rows : &out->indexes.columns) = fw_fixed(extent);
    outside before = open_loop(out, macros[model->rows > 0][shares], extent);
    if (shares)
        out->work = &out->cost.shared_work;
    for (int i = 0; i < loops.count; i++)
        continue_loop(out, loops.items[i]);
    close_loop(out, before);
    out->is_by_warps &= depth != TOP;
    for (int i = 0; i < loops.count; i++) {
        if (shares)
            merge_lanes(out, loops.items[i]);
        finish_array(out, loops.items[i]);
        settle(out, loops.items[i], KEPT);
    }
}

fw_routine_cost fw_emit_routine(fw_text *source, const fw_routine *routine, const char *name,
                                bool has_team) {
    fw_arena *arena = source->arena;
    int count = routine->entries.count;
    emitter out = {.arena = arena,
                   .routine = routine,
                   .indexes = routine->indexes,
                   .homes = FW_NEW(arena, int, count),
                   .visits = FW_NEW(arena, int, count),
                   .kept_from = FW_NEW(arena, int, count),
                   .repeats = 1,
                   .has_team = has_team};
    out.work = &out.cost.own_work;
    fw_append(new_piece(&out),
              "\nFW_INLINE void %s(const fw_arguments *a, char *scratch, const fw_real *point",
              name);
    fw_ints results = {0};
    for (int output = 0; output < FW_DENSITY_OUTPUTS; output++) {
        const int result = routine->results[output];
        if (result < 0)
            continue;
        FW_PUSH(arena, results, result);
        fw_append(out.pieces.items, ", fw_%s *%s", type_of(fw_entry_at(routine, result)),
                  result_names[output]);
    }
    fw_append(out.pieces.items, ") {\nfw_place at;\nFW_MEET();\n");
    out.pending[TOP] = gather_for(&out, &results, TOP, true);
    for (int i = 0; i < results.count; i++)
        ensure(&out, results.items[i]);
    after_block(&out, "FW_MEET();\n}");
    for (int i = 0; i < out.pieces.count; i++)
        fw_append(source, "%s", out.pieces.items[i].bytes);
    return out.cost;
}

void fw_routine_needs(const fw_routine *routine, fw_needs *needs) {
    for (int i = 0; i < routine->entries.count; i++)
        fw_need(needs, fw_entry_at(routine, i)->op, fw_entry_at(routine, i)->dtype);
}
