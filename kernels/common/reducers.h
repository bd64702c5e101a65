/* The reducers of every dtype, included once for each. A reducer is a state with an identity
 * (_none), a way in (_of a chunk), a merge, and results. Merges commute bit for bit, so all the
 * lanes of a butterfly end with one answer. */

#define FW_TERM(k, otherwise) \
    FW_TYPED(fw_pick_, )((k) < chunk.count, terms[(k)*chunk.stride], (FW_SCALAR)(otherwise))

/* The term is loaded whether it counts or not, which lets a CPU vectorise the choice. */
FW_INLINE FW_SCALAR FW_TYPED(fw_pick_, )(int counts, FW_SCALAR term, FW_SCALAR otherwise) {
    return counts ? term : otherwise;
}

/* Four accumulators, for a shorter latency and a smaller rounding error. */
#define FW_FOLD(result, combine, term)                                                         \
    do {                                                                                       \
        FW_SCALAR accumulators[4];                                                             \
        FW_UNROLL for (int k = 0; k < FW_CHUNK; k++) {                                         \
            FW_SCALAR next = (term);                                                           \
            accumulators[k % 4] = k < 4 ? next : combine(accumulators[k % 4], next);           \
        }                                                                                      \
        FW_UNROLL for (int k = 2; k < 4 && k < FW_CHUNK; k++) {                                \
            accumulators[k - 2] = combine(accumulators[k - 2], accumulators[k]);               \
        }                                                                                      \
        (result) = FW_CHUNK > 1 ? combine(accumulators[0], accumulators[1]) : accumulators[0]; \
    } while (0)

#define FW_PLAIN_REDUCER(name, identity, combine, finish)                             \
    typedef FW_SCALAR FW_TYPED(name, );                                               \
    FW_INLINE FW_SCALAR FW_TYPED(name, _none)(void) {                                 \
        return (FW_SCALAR)(identity);                                                 \
    }                                                                                 \
    FW_INLINE FW_SCALAR FW_TYPED(name, _merge)(FW_SCALAR a, FW_SCALAR b) {            \
        return combine(a, b);                                                         \
    }                                                                                 \
    FW_INLINE FW_SCALAR FW_TYPED(name, _of)(const FW_SCALAR *terms, fw_chunk chunk) { \
        FW_SCALAR result;                                                             \
        FW_FOLD(result, combine, FW_TERM(k, identity));                               \
        return result;                                                                \
    }                                                                                 \
    FW_INLINE FW_SCALAR FW_TYPED(name, _value)(FW_SCALAR state) {                     \
        return finish;                                                                \
    }

/* Adding zero turns a sum of negative zeros into PyTorch's positive one. */
FW_PLAIN_REDUCER(fw_sum_, 0, FW_TYPED(fw_add_, ), state + 0)
FW_PLAIN_REDUCER(fw_product_, 1, FW_TYPED(fw_multiply_, ), state)
FW_PLAIN_REDUCER(fw_largest_, FW_TYPED(FW_LOWEST_, ), FW_TYPED(fw_max_, ), state)
FW_PLAIN_REDUCER(fw_smallest_, FW_TYPED(FW_HIGHEST_, ), FW_TYPED(fw_min_, ), state)

/* NaN beats every number, and the first of equals wins. */
#define FW_BEATS(a, order, b) (((a)order(b)) | (((a) != (a)) & ((b) == (b))))

#define FW_POSITION_REDUCER(name, worst, order)                                                 \
    typedef struct {                                                                            \
        FW_SCALAR value;                                                                        \
        fw_index position;                                                                      \
    } FW_TYPED(name, );                                                                         \
    FW_INLINE FW_TYPED(name, ) FW_TYPED(name, _none)(void) {                                    \
        FW_TYPED(name, ) none = {(FW_SCALAR)(worst), FW_NO_POSITION};                           \
        return none;                                                                            \
    }                                                                                           \
    FW_INLINE FW_TYPED(name, ) FW_TYPED(name, _merge)(FW_TYPED(name, ) a, FW_TYPED(name, ) b) { \
        int second = FW_BEATS(b.value, order, a.value) |                                        \
                     (!FW_BEATS(a.value, order, b.value) & (b.position < a.position));          \
        FW_TYPED(name, ) best = {second ? b.value : a.value, second ? b.position : a.position}; \
        return best;                                                                            \
    }                                                                                           \
    FW_INLINE FW_TYPED(name, ) FW_TYPED(name, _of)(const FW_SCALAR *terms, fw_chunk chunk) {    \
        FW_SCALAR value = FW_TERM(0, worst);                                                    \
        int distance = 0;                                                                       \
        FW_UNROLL for (int k = 1; k < FW_CHUNK; k++) {                                          \
            FW_SCALAR next = FW_TERM(k, worst);                                                 \
            int better = FW_BEATS(next, order, value);                                          \
            value = better ? next : value;                                                      \
            distance = better ? k / chunk.run * chunk.gap + k % chunk.run : distance;           \
        }                                                                                       \
        FW_TYPED(name, )                                                                        \
        best = {value, chunk.count > 0 ? chunk.first + distance : FW_NO_POSITION};              \
        return best;                                                                            \
    }                                                                                           \
    FW_INLINE fw_i64 FW_TYPED(name, _position)(FW_TYPED(name, ) state) {                        \
        return state.position;                                                                  \
    }

FW_POSITION_REDUCER(fw_first_largest_, FW_TYPED(FW_LOWEST_, ), >)
FW_POSITION_REDUCER(fw_first_smallest_, FW_TYPED(FW_HIGHEST_, ), <)
