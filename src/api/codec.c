#include "api/codec.h"

#include <stdlib.h>
#include <string.h>

#include "base/integer.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "saved plans are little-endian");

enum { BLOB_ALIGNMENT = 64, WIDEST_ELEMENT = 8 };

static _Noreturn void refuse(const fw_codec *codec) {
    fw_throw(FW_INVALID, "the plan is malformed near byte %zu of a section", codec->place);
}

/* The next bytes, or NULL if they are only counted. */
static char *advance(fw_codec *codec, size_t count) {
    if (codec->bytes && count > codec->length - codec->place)
        refuse(codec);
    codec->place += count;
    return codec->bytes ? codec->bytes + codec->place - count : NULL;
}

int64_t fw_code_number(fw_codec *codec, int64_t value, int64_t low, int64_t high) {
    char *place = advance(codec, sizeof value);
    if (place)
        memcpy(codec->arena ? (char *)&value : place, codec->arena ? place : (char *)&value,
               sizeof value);
    if (value < low || value > high)
        refuse(codec);
    return value;
}

void fw_code_blob(fw_codec *codec, fw_blob *blob) {
    FW_CODE(codec, blob->length, 0, FW_MAX_ELEMENTS);
    advance(codec, -codec->place % BLOB_ALIGNMENT);
    char *place = advance(codec, blob->length + 1);
    if (!place)
        return;
    if (!codec->arena && blob->data)
        memcpy(place, blob->data, blob->length);
    if (codec->arena)
        blob->data = place;
    if (place[blob->length])
        refuse(codec);
}

void fw_code_text(fw_codec *codec, const char **text) {
    fw_blob blob = {*text, *text ? strlen(*text) : 0};
    fw_code_blob(codec, &blob);
    *text = blob.data;
}

void fw_code_batches(fw_codec *codec, fw_batches *batches) {
    FW_CODE(codec, batches->low, 1, FW_MAX_ELEMENTS);
    FW_CODE(codec, batches->high, batches->low, FW_MAX_ELEMENTS);
}

static void code_form(fw_codec *codec, fw_size *size) {
    fw_polynomial form = {0};
    if (size->form)
        fw_expand((fw_size){0, 1, size->form}, &form);
    FW_CODE(codec, form.count, 0, FW_MOST_MONOMIALS);
    fw_polynomial read;
    fw_make_zero(&read);
    for (int i = 0; i < form.count; i++) {
        fw_monomial next = form.items[i];
        FW_CODE(codec, next.powers, INT64_MIN, INT64_MAX);
        FW_CODE(codec, next.coefficient, -FW_MAX_ELEMENTS, FW_MAX_ELEMENTS);
        fw_add_monomial(&read, next);
    }
    const fw_size whole = fw_size_of(&read);
    if (form.count && (whole.fixed || whole.varying != 1 || !whole.form || !size->varying))
        refuse(codec);
    size->form = whole.form;
}

void fw_code_signed_size(fw_codec *codec, fw_size *size, const fw_ranges *ranges) {
    const int64_t most = FW_MAX_ELEMENTS * WIDEST_ELEMENT;
    FW_CODE(codec, size->fixed, -most, most);
    FW_CODE(codec, size->varying, -most, most);
    if (!codec->is_linear)
        code_form(codec, size);
    const int64_t form = fw_size_magnitude((fw_size){0, size->varying != 0, size->form}, ranges);
    if (form && llabs(size->varying) > most / form)
        refuse(codec);
}

void fw_code_size(fw_codec *codec, fw_size *size, const fw_ranges *ranges) {
    fw_code_signed_size(codec, size, ranges);
    if (!size->form && !fw_is_at_most(fw_fixed(0), *size, ranges))
        refuse(codec);
}

void *fw_code_room(fw_codec *codec, void *items, int *count, size_t item_bytes) {
    size_t most = codec->arena ? (codec->length - codec->place) / sizeof(int64_t) : FW_MAX_NODES;
    FW_CODE(codec, *count, 0, fw_min((int64_t)most, FW_MAX_NODES));
    return codec->arena ? fw_allocate(codec->arena, (size_t)*count * item_bytes) : items;
}

void fw_code_ints(fw_codec *codec, fw_ints *list, int bound) {
    FW_CODE_LIST(codec, *list);
    for (int i = 0; i < list->count; i++)
        FW_CODE(codec, list->items[i], 0, bound - 1);
}
