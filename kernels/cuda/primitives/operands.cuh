/* How a product's hooks get their operands and store their results, a vector at a time. It is
 * included after each set of hooks. */

#define EACH_LANE FW_UNROLL for (int lane = 0; lane < FW_VECTOR; lane++)

FW_INLINE fw_place in_lane(fw_place at, int lane) {
    at.lane = lane;
    at.e += lane;
    return at;
}

#define LOAD_OF_ROW(at_phase, field, type, buffer, is_vector) \
    if (phase == (at_phase))                                  \
        tile->field[at.r] = fw_widen_##type(a->buffer[offset_of_##field(a, at)]);
#define LOAD(at_phase, field, type, buffer, is_vector)                                 \
    if (phase == (at_phase) && (is_vector)) {                                          \
        typedef FW_VECTOR_OF(type, FW_VECTOR) vector;                                  \
        const vector loaded = *(const vector *)(a->buffer + offset_of_##field(a, at)); \
        EACH_LANE {                                                                    \
            tile->field[at.e + lane] = fw_widen_##type(loaded.lanes[lane]);            \
        }                                                                              \
    } else if (phase == (at_phase)) {                                                  \
        EACH_LANE {                                                                    \
            tile->field[at.e + lane] =                                                 \
                fw_widen_##type(a->buffer[offset_of_##field(a, in_lane(at, lane))]);   \
        }                                                                              \
    }
#define STORE_VECTOR(phase, field, type, buffer, is_vector)                  \
    {                                                                        \
        typedef FW_VECTOR_OF(type, FW_VECTOR) vector;                        \
        vector stored;                                                       \
        EACH_LANE {                                                          \
            stored.lanes[lane] = fw_narrow_##type(tile->field[at.e + lane]); \
        }                                                                    \
        *(vector *)(a->buffer + offset_of_##field(a, at)) = stored;          \
    }
