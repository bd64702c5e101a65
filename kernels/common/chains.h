/* A tile of chains: its state, its random numbers, and what it stores. Momenta are standard normal,
 * and `scale` maps them to the point's coordinates.
 *
 * The last tile is filled up with copies of the last chain, which store nothing. */

#if FW_IS_NEAR
#define AT FW_NEAR
typedef fw_real fw_energy;
#else
#define AT FW_FAR
typedef fw_f64 fw_energy;
#endif
#if FW_VALUES_ARE_NEAR
#define VALUE FW_NEAR
#else
#define VALUE FW_FAR
#endif
/* A team shares a long point. Each lane keeps to its own dimensions, and so waits for no other. */
#define SHARERS (FW_HAS_TEAM && !FW_IS_NEAR ? FW_LANES : 1)
#define SHARER ((int)FW_LANE % SHARERS)
#define EACH_DIMENSION(i) FW_UNROLL_DIMENSIONS for (int i = SHARER; i < FW_DIMENSIONS; i += SHARERS)
#define EACH_VALUE(i) FW_UNROLL_VALUES for (int i = SHARER; i < FW_VALUES; i += SHARERS)
#define EACH_LOADED for (int c = 0; c < FW_TILE_CHAINS; c++)
#define EACH_STORED \
    for (int c = 0; c < FW_TILE_CHAINS && FW_LANE < SHARERS && own->first + c < a->chains; c++)
#define FMA FW_TYPED(fw_fma_, )
#define EXP FW_TYPED(fw_exp_, )
#define SCALE(i, j) scale[FW_DENSE ? (i)*FW_DIMENSIONS + (j) : (i)]
#define NORMALS_IN_A_BLOCK (16 / (int)sizeof(fw_real))
#define SHARING_LANES (FW_LANES < 32 ? FW_LANES : 32)
#define REPORT_LENGTH (FW_REPORT_HEAD + FW_REPORT_VECTORS * FW_DIMENSIONS)
#define REPORTED(head, vector, i) (head)[FW_REPORT_HEAD + (vector)*FW_DIMENSIONS + (i)]
/* As in Stan. */
#define DIVERGENT_ERROR 1000

/* Scratch memory starts with the values, and the vectors that are not near. */
#if FW_IS_NEAR
#define VECTOR(name, number) FW_FIELD fw_real name[FW_DIMENSIONS * FW_TILE_CHAINS]
#else
#define VECTOR(name, number) \
    fw_real *const name = FW_ROOM(fw_real, FW_VALUES_ROOM + (fw_i64)(number)*FW_VECTOR_ROOM)
#endif

typedef struct tile {
    fw_real *position, *gradient, *proposal, *slope, *momentum; /* the slope is the proposal's */
    char *trees, *scratch, *routine_scratch;
    fw_i64 first;
    fw_u32 numbers[FW_TILE_CHAINS]; /* among all the shards' chains */
    fw_f64 density[FW_TILE_CHAINS], acceptance[FW_TILE_CHAINS], divergences[FW_TILE_CHAINS];
    fw_real caution[FW_TILE_CHAINS], progress[FW_TILE_CHAINS], diverged[FW_TILE_CHAINS];
    fw_real normals[NORMALS_IN_A_BLOCK * FW_TILE_CHAINS];
    /* Of the latest step. */
    fw_f64 start_density[FW_TILE_CHAINS];
    fw_real stride[FW_TILE_CHAINS], chance[FW_TILE_CHAINS], kinetic[FW_TILE_CHAINS];
    int leaps[FW_TILE_CHAINS], diverges[FW_TILE_CHAINS];
} tile;

/* Block 0 of a step decides, and the rest are its momentum. */
FW_INLINE fw_words words_of(const fw_arguments *a, fw_u32 chain, fw_i64 step, fw_u32 block) {
    return fw_philox(a->seed, (fw_u64)step << 24 | block, chain);
}

FW_INLINE fw_real normal_of(fw_words words, int number) {
#if FW_IS_DOUBLE
    return sqrt(-2 * FW_MATH(log)(fw_unit_f64(words.x, words.y))) *
           fw_sine_or_cosine_pi(2 * fw_unit_f64(words.z, words.w), number);
#else
    return fw_gaussian_f32(number & 2 ? words.z : words.x, number & 2 ? words.w : words.y,
                           number & 1);
#endif
}

FW_INLINE fw_real uniform_of(fw_words words) {
#if FW_IS_DOUBLE
    return fw_unit_f64(words.x, words.y);
#else
    return fw_unit_f32(words.x);
#endif
}

/* A lane's block of a chain's momentum, among those from dimension `first` on. */
FW_INLINE void draw_normals(const fw_arguments *a, tile *own, int c, fw_i64 step, int first) {
    const fw_u32 block = 1 + first / NORMALS_IN_A_BLOCK + FW_LANE % SHARING_LANES;
    const fw_words words = words_of(a, own->numbers[c], step, block);
    FW_UNROLL for (int k = 0; k < NORMALS_IN_A_BLOCK; k++) {
        FW_NEAR(own->normals, k) = normal_of(words, k);
    }
}

#define EACH_NORMAL_BLOCK(first) \
    FW_UNROLL_DIMENSIONS         \
    for (int first = 0; first < FW_DIMENSIONS; first += SHARING_LANES * NORMALS_IN_A_BLOCK)

/* Hands the lanes' blocks to all of them. */
FW_INLINE void spread_normals(const tile *own, fw_real *momentum, int first) {
    FW_UNROLL for (int k = 0; k < SHARING_LANES * NORMALS_IN_A_BLOCK; k++) {
        if (first + k < FW_DIMENSIONS)
            FW_EACH_CHAIN AT(momentum, first + k) =
                FW_FROM_LANE(FW_NEAR(own->normals, k % NORMALS_IN_A_BLOCK), k / NORMALS_IN_A_BLOCK);
    }
}

/* `steps` has each chain's. */
FW_INLINE void draw_vector(const fw_arguments *a, tile *own, const fw_i64 *steps, fw_real *drawn) {
#if SHARERS > 1
    FW_MEET();
    for (int block = SHARER; block * NORMALS_IN_A_BLOCK < FW_DIMENSIONS; block += SHARERS) {
        const fw_words words = words_of(a, *own->numbers, *steps, 1 + block);
        FW_UNROLL for (int k = 0; k < NORMALS_IN_A_BLOCK; k++) {
            if (block * NORMALS_IN_A_BLOCK + k < FW_DIMENSIONS)
                drawn[block * NORMALS_IN_A_BLOCK + k] = normal_of(words, k);
        }
    }
    FW_MEET();
#else
    EACH_NORMAL_BLOCK(first) {
        FW_EACH_CHAIN draw_normals(a, own, c, steps[c], first);
        spread_normals(own, drawn, first);
    }
#endif
}

/* Completes a sum over the dimensions, of which each lane has its own terms. */
FW_INLINE fw_energy sum_of_sharers(fw_energy sum) {
#if SHARERS > 1
    fw_place at;
    FW_MERGE_LANES(1, fw_energy, sum, own + other)
#endif
    return sum;
}

/* Adds `share` of a stride times the scale, or its transpose, times `from`. */
FW_INLINE void add_scaled(const fw_arguments *a, const tile *own, fw_real *to, const fw_real *from,
                          fw_real share, int transposed) {
    const fw_real *const scale = FW_ARRAY(fw_real, a->scale, FW_HOLDS_DATA && !FW_DENSE);
    EACH_DIMENSION(i) {
        FW_FIELD fw_real sum[FW_TILE_CHAINS];
        const fw_real diagonal = SCALE(i, i);
        FW_EACH_CHAIN sum[c] = diagonal * AT(from, i);
        FW_UNROLL_DIMENSIONS for (int k = 0;
                                  k < FW_DENSE * (transposed ? FW_DIMENSIONS - 1 - i : i); k++) {
            const int j = transposed ? i + 1 + k : k;
            const fw_real weight = SCALE(i, j);
            FW_EACH_CHAIN sum[c] = FMA(weight, AT(from, j), sum[c]);
        }
        FW_EACH_CHAIN AT(to, i) = FMA(share * own->stride[c], sum[c], AT(to, i));
    }
}

FW_INLINE void add_kinetic_energy(const tile *own, fw_energy *total, fw_real half) {
    FW_EACH_CHAIN total[c] = SHARER ? 0 : total[c];
    EACH_DIMENSION(i) {
        FW_EACH_CHAIN total[c] += half * AT(own->momentum, i) * AT(own->momentum, i);
    }
    FW_EACH_CHAIN total[c] = sum_of_sharers(total[c]);
}

/* In (0, 1), evenly spread over any run of steps, and the same for all chains. */
FW_INLINE float jitter(fw_i64 step, fw_u32 irrational) {
    return ((float)((fw_u32)(step + 1) * irrational >> 9) + 0.5F) * 0x1p-23F;
}

/* A step with several leaps varies in size, so that no trajectory resonates with the target. */
FW_INLINE fw_real stride_at(const fw_arguments *a, fw_i64 step) {
    const fw_u32 root_of_two = 0x6a09e667U;
    return (fw_real)a->step_size *
           (FW_TRANSITION >= FW_HMC ? 1 - 0.4F * jitter(step, root_of_two) : 1);
}

FW_INLINE fw_real caution_factor(const tile *own, int c) {
    return EXP(-0.6931472F * own->caution[c]);
}

/* In warm-up, so much error in the energy is forgiven a chain that is far from the target. There
 * the density's rounding alone is more than a step could make up for by being shorter, and a
 * trajectory that climbs a long way is worth having, however roughly it was followed. */
FW_INLINE fw_real slack(int stepping, fw_f64 density, fw_f64 start_density) {
    const fw_f64 rounding = (FW_IS_DOUBLE ? 1e-15 : 1e-6) * fabs(start_density);
    const fw_f64 climb = (density - start_density - (10 + FW_DIMENSIONS)) / 2;
    return (stepping != FW_SHARES_STEP) & FW_HAS_GRADIENT
               ? (fw_real)(climb > 0 ? rounding + climb : rounding)
               : 0;
}

/* In warm-up, a chain on a steep slope changes its own steps, and not everyone's. With a gradient
 * it needs shorter ones, and its progress then counts for less. A random walk, which there takes
 * half of its proposals, needs longer ones. */
FW_INLINE void note_progress(int stepping, tile *own, int c, int counts) {
    const fw_real hopeless = 0.02F, recovery = 0.5F, easy = 0.4F, fair = 0.7F, most = 60;
    const fw_real before = own->caution[c], chance = own->chance[c];
    const fw_real shorter = chance < hopeless ? before + 1 : before - recovery;
    const fw_real after = FW_HAS_GRADIENT ? shorter : before + (easy - chance) / 2;
    const fw_real size = FW_HAS_GRADIENT ? after : -after;
    const fw_real progress = FW_HAS_GRADIENT ? chance / (1 + before) : chance;
    const fw_real careful = ((stepping == FW_IS_CAUTIOUS) & (size > 0)) ? after : 0;
    const fw_real wanted = stepping == FW_HAS_OWN_STEP ? before + 2 * (fair - chance) : careful;
    const fw_real caution = ((wanted < most) & (wanted > -most)) ? wanted : before;
    own->progress[c] += counts ? progress : 0;
    own->diverged[c] += (fw_real)(counts & own->diverges[c]);
    own->caution[c] = counts ? caution : before;
}

/* The head of a chain's report, with its progress filled in; or NULL if it is not watched. */
FW_INLINE fw_f64 *begin_report(const fw_arguments *a, const tile *own, int c) {
    const fw_u32 chain = (fw_u32)(own->first + c), row = chain / (fw_u32)a->watch_every;
    if (row * a->watch_every != chain || row >= a->watched)
        return 0;
    fw_f64 *head = a->reports + (fw_i64)row * REPORT_LENGTH;
    head[FW_PROGRESS] = own->progress[c] / (fw_real)a->steps;
    head[FW_DIVERGED] = own->diverged[c];
    head[FW_STRIDE] = own->stride[c];
    head[FW_LEAPS] = own->leaps[c];
    head[FW_END_DENSITY] = own->density[c];
    head[FW_START_DENSITY] = own->start_density[c];
    return head;
}

FW_INLINE void keep_statistics(const fw_arguments *a, const tile *own, int c, fw_i64 place) {
    fw_real *kept = (fw_real *)a->statistics + place * FW_DRAW_STATISTICS;
    kept[FW_DRAW_DENSITY] = (fw_real)own->density[c];
    kept[FW_DRAW_ENERGY] = (fw_real)(own->kinetic[c] - own->density[c]);
    kept[FW_DRAW_ACCEPTANCE] = own->chance[c];
    kept[FW_DRAW_LEAPS] = (fw_real)(FW_HAS_GRADIENT * own->leaps[c]);
    kept[FW_DRAW_DIVERGENCES] = (fw_real)own->divergences[c];
}

/* Keeps each chain's position as the draw of its number, unless that is negative. */
FW_INLINE void keep_draws(const fw_arguments *a, const tile *own, const fw_i64 *draws) {
#if FW_VALUES_ARE_NEAR
    FW_FIELD fw_real values[FW_VALUES * FW_TILE_CHAINS];
#else
    char *const scratch = own->scratch;
    fw_real *const values = FW_ROOM(fw_real, 0);
#endif
    fw_constrain(a, own->routine_scratch, own->position, values);
    EACH_STORED {
        const fw_i64 place = (own->first + c) * a->draws + draws[c];
        if (draws[c] < 0)
            continue;
        if (a->statistics)
            keep_statistics(a, own, c, place);
        if (a->kept) {
            EACH_VALUE(i)((fw_real *)a->kept)[place * FW_VALUES + i] = VALUE(values, i);
            continue;
        }
        /* Welford's update. */
        fw_f64 *mean = a->moments + (own->first + c) * 2 * FW_VALUES;
        const fw_f64 share = 1 / (fw_f64)(draws[c] + 1);
        EACH_VALUE(i) {
            const fw_f64 gap = VALUE(values, i) - mean[i];
            mean[i] += share * gap;
            mean[FW_VALUES + i] += (1 - share) * gap * gap;
        }
    }
}

/* The number of the first draw that a launch can make. */
FW_INLINE fw_i64 first_draw(const fw_arguments *a) {
    return a->first_step > a->warmup ? (a->first_step - a->warmup) / a->thin : 0;
}
