/* What a row network's sublayers are given. src/lower/network.h explains parts and sublayers. */

/* The samples that go through a part together, and the memory on chip for them. */
typedef struct batch_tile {
    char *chip;
    fw_index first;
    int count;
} batch_tile;

/* Floats on chip: so many bytes in, with a row every `pitch` floats. */
typedef struct slot {
    int offset, pitch, width;
} slot;

typedef struct product {
    slot left, result;
    const float *weights;
    fw_i64 depth_stride, column_stride;
    float *stored;
    int is_stored, is_kept;
} product;

FW_INLINE float *row_in(batch_tile own, slot in, int row) {
    return (float *)(own.chip + in.offset) + row * in.pitch;
}

FW_INLINE batch_tile tile_at(char *chip, fw_i64 number, fw_i64 samples, int size) {
    const fw_i64 left = samples - number * size;
    batch_tile own = {chip, (fw_index)(number * size), (int)(left < size ? left : size)};
    return own;
}

#define TILES(samples, size) (((samples) + (size)-1) / (size))

/* Runs the part that tile `number` belongs to. */
#define RUN_OWN_PART(part, samples, size)              \
    if (number >= 0 && number < TILES(samples, size))  \
        part(a, tile_at(chip, number, samples, size)); \
    number -= TILES(samples, size);

#define RUN_WHOLE_PART(part, samples, size)                             \
    FW_ROLLED for (int tile = 0; tile < TILES(samples, size); tile++) { \
        part(a, tile_at(chip, tile, samples, size));                    \
    }

/* What the sublayers of both devices do with their hooks' lists. */
#define OWN(name) FW_EXPAND(name, FW_SUBLAYER, )
#define KEEP(at_phase, field, type)                                  \
    if (phase == (at_phase))                                         \
        *(fw_stored_##type *)(tile->chip + slot_of_##field(a, at)) = \
            fw_narrow_##type(tile->field[at.e]);
#define STORE(at_phase, field, type, buffer, is_vector) \
    if (phase == (at_phase))                            \
        a->buffer[offset_of_##field(a, at)] = fw_narrow_##type(tile->field[at.e]);
#define CLEAR(at_phase, number, type) \
    if (phase == (at_phase))          \
        tile->state##number[0] = type##_none();

/* So many turns' states are merged among themselves first, so that a long sum rounds little. */
#define TURNS_IN_A_RUN 32
#define START_RUN(at_phase, number, type) type run##number = type##_none();
#define ADD_TO_RUN(at_phase, number, type) \
    if (phase == (at_phase))               \
        run##number = type##_merge(run##number, type##_of(tile->term##number + first_term, chunk));
#define END_RUN(at_phase, number, type) \
    if (phase == (at_phase))            \
        tile->state##number[0] = type##_merge(tile->state##number[0], run##number);
#define RUN_PHASE(phase) OWN(run_phase)(phase, a, &tile, at, is_live);
