/* The container of a saved plan. */
#include <inttypes.h>
#include <string.h>

#include "api/saved.h"

#define MOST_FILE_BYTES (UINT64_C(64) << 30)

enum { MOST_VARIANTS = 256 };

typedef struct header {
    char magic[8]; /* its line ending shows a file that was copied as text */
    uint64_t version, length, checksum;
} header;

_Static_assert(sizeof(header) == FW_HEADER_BYTES, "the header has no padding");

static const header blank = {{'F', 'W', 'P', 'L', 'A', 'N', '\r', '\n'}, FW_SAVED_VERSION, 0, 0};

/* A word at a time, since the weights are large. Each step is one to one, so a change within one
 * word always shows. */
uint64_t fw_checksum(const char *bytes, size_t length) {
    uint64_t sum = FW_HASH_START;
    size_t place = 0;
    for (uint64_t word; place + sizeof word <= length; place += sizeof word) {
        memcpy(&word, bytes + place, sizeof word);
        sum = (sum ^ word) * UINT64_C(0x9e3779b97f4a7c15);
        sum ^= sum >> 32;
    }
    return fw_hash(sum, bytes + place, length - place);
}

void fw_check_header(const char *bytes, size_t length) {
    header found = {0};
    memcpy(&found, bytes, length < sizeof found ? length : sizeof found);
    if (memcmp(found.magic, blank.magic, sizeof blank.magic) != 0)
        fw_throw(FW_INVALID, "it is not a saved plan");
    if (length < sizeof found)
        fw_throw(FW_INVALID, "it is cut short, within its header");
    if (!found.version || found.version > FW_SAVED_VERSION)
        fw_throw(FW_INVALID, "it has format version %" PRIu64 ", and this release reads up to %d",
                 found.version, FW_SAVED_VERSION);
    if (found.length != length)
        fw_throw(FW_INVALID, "it is %s: it has %zu bytes, and should have %" PRIu64,
                 length < found.length ? "cut short" : "too long", length, found.length);
    if (length > MOST_FILE_BYTES)
        fw_throw(FW_INVALID, "it is over the limit of 64 GiB");
}

void fw_seal(char *bytes, size_t length) {
    header head = blank;
    head.length = length;
    head.checksum = fw_checksum(bytes + sizeof head, length - sizeof head);
    memcpy(bytes, &head, sizeof head);
}

/* Its extents are checked where they are evaluated. */
static void code_shape(fw_codec *codec, fw_shape *shape) {
    FW_CODE(codec, shape->rank, 0, FW_MAX_RANK);
    for (int axis = 0; axis < shape->rank; axis++)
        fw_code_signed_size(codec, &shape->extents[axis], &(fw_ranges){0});
}

static void code_port(fw_codec *codec, fw_saved_port *port) {
    fw_code_text(codec, &port->name);
    FW_CODE(codec, port->dtype, FW_BOOL, FW_F64);
    code_shape(codec, &port->shape);
}

static void code_variant(fw_codec *codec, const fw_saved *saved, fw_variant *variant) {
    FW_CODE(codec, variant->batches.low, saved->batches.low, saved->batches.high);
    FW_CODE(codec, variant->batches.high, variant->batches.low, saved->batches.high);
    fw_code_blob(codec, &variant->text);
    FW_CODE_LIST(codec, variant->sources);
    for (int i = 0; i < variant->sources.count; i++) {
        FW_CODE(codec, variant->sources.items[i].port, FW_CONSTANT_WEIGHT, saved->input_count - 1);
        FW_CODE(codec, variant->sources.items[i].offset, 0, FW_MAX_ELEMENTS);
    }
    if (codec->is_linear) {
        variant->shapes = fw_shapes_of_ports(codec->arena, saved);
        return;
    }
    fw_code_formula(codec, &variant->formula);
    int count = saved->ports.count;
    variant->shapes = fw_code_room(codec, variant->shapes, &count, sizeof(fw_shape));
    if (count != saved->ports.count)
        fw_throw(FW_INVALID, "a graph has not one shape for each port");
    for (int i = 0; i < count; i++)
        code_shape(codec, &variant->shapes[i]);
}

static void code_named_sizes(fw_codec *codec, fw_saved *saved) {
    FW_CODE_LIST(codec, saved->named_sizes);
    if (saved->named_sizes.count >= FW_MOST_SYMBOLS)
        fw_throw(FW_INVALID, "it has too many run-time sizes");
    for (int i = 0; i < saved->named_sizes.count; i++) {
        fw_code_text(codec, &saved->named_sizes.items[i].name);
        FW_CODE(codec, saved->named_sizes.items[i].exported, 1, FW_MAX_ELEMENTS);
    }
}

static void code_compiled(fw_codec *codec, const fw_saved *saved, fw_compiled *compiled) {
    FW_CODE(codec, compiled->variant, 0, saved->variants.count - 1);
    FW_CODE(codec, compiled->layout, 0, INT32_MAX);
    FW_CODE(codec, compiled->target.architecture, 0, INT32_MAX);
    FW_CODE(codec, compiled->target.multiprocessors, 0, INT32_MAX);
    FW_CODE(codec, compiled->processor, INT64_MIN, INT64_MAX);
    fw_code_blob(codec, &compiled->plan);
}

static void code_saved(fw_codec *codec, fw_saved *saved) {
    fw_code_batches(codec, &saved->batches);
    FW_CODE_LIST(codec, saved->ports);
    FW_CODE(codec, saved->input_count, 0, saved->ports.count);
    for (int i = 0; i < saved->ports.count; i++)
        code_port(codec, &saved->ports.items[i]);
    if (!codec->is_linear)
        code_named_sizes(codec, saved);
    FW_CODE_LIST(codec, saved->variants);
    if (saved->variants.count > MOST_VARIANTS)
        fw_throw(FW_INVALID, "it passes the limit of %d graphs", MOST_VARIANTS);
    for (int i = 0; i < saved->variants.count; i++)
        code_variant(codec, saved, &saved->variants.items[i]);
    FW_CODE_LIST(codec, saved->compiled);
    for (int i = 0; i < saved->compiled.count; i++)
        code_compiled(codec, saved, &saved->compiled.items[i]);
    fw_code_blob(codec, &saved->weights);
}

fw_saved fw_read_saved(fw_arena *arena, char *bytes, size_t length) {
    fw_check_header(bytes, length);
    header found;
    memcpy(&found, bytes, sizeof found);
    if (found.checksum != fw_checksum(bytes + sizeof found, length - sizeof found))
        fw_throw(FW_INVALID, "it is damaged: its checksum does not match");
    fw_saved saved = {0};
    code_saved(&(fw_codec){arena, bytes, length, sizeof found, found.version == 1}, &saved);
    return saved;
}

size_t fw_write_saved(fw_saved *saved, char *bytes) {
    fw_codec codec = {.bytes = bytes, .length = MOST_FILE_BYTES, .place = sizeof(header)};
    code_saved(&codec, saved);
    if (codec.place > MOST_FILE_BYTES)
        fw_throw(FW_INVALID, "the plan would be over the limit of 64 GiB");
    if (bytes)
        fw_seal(bytes, codec.place);
    return codec.place;
}
