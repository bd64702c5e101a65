/* One Metropolis, Langevin or Hamiltonian step of a tile of chains. Momenta are standard normal,
 * and `scale` maps them to the point's coordinates. */

#if FW_IS_NEAR
#define AT FW_NEAR
typedef fw_real fw_energy;
#else
#define AT FW_FAR
typedef fw_f64 fw_energy;
#endif
#define EACH_DIMENSION(i) FW_UNROLL_DIMENSIONS for (int i = 0; i < FW_DIMENSIONS; i++)
#define FMA FW_TYPED(fw_fma_, )
#define SCALE(i, j) scale[FW_DENSE ? (i)*FW_DIMENSIONS + (j) : (i)]
#define NORMALS_IN_A_BLOCK (16 / (int)sizeof(fw_real))
#define SHARING_LANES (FW_LANES < 32 ? FW_LANES : 32)
/* With few threads, the next step's draws fill the waits in this one's density. */
#define DRAWS_AHEAD (FW_LANES > 1 && SHARING_LANES * NORMALS_IN_A_BLOCK >= FW_DIMENSIONS)
/* As in Stan. */
#define DIVERGENT_ERROR 1000

typedef struct tile {
    fw_real *position, *gradient, *proposal, *slope, *momentum; /* the slope is the proposal's */
    char *scratch;
    fw_u32 numbers[FW_TILE_CHAINS]; /* among all the shards' chains */
    fw_f64 density[FW_TILE_CHAINS];
    fw_real caution[FW_TILE_CHAINS], stride[FW_TILE_CHAINS], chance[FW_TILE_CHAINS];
    fw_real normals[NORMALS_IN_A_BLOCK * FW_TILE_CHAINS], uniform[FW_TILE_CHAINS];
    int leaps, accepts[FW_TILE_CHAINS], diverges[FW_TILE_CHAINS];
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

/* A lane's block of the momentum, among those from dimension `first` on. */
FW_INLINE void draw_normals(const fw_arguments *a, tile *own, fw_i64 step, int first) {
    const fw_u32 block = 1 + first / NORMALS_IN_A_BLOCK + FW_LANE % SHARING_LANES;
    FW_EACH_CHAIN {
        const fw_words words = words_of(a, own->numbers[c], step, block);
        FW_UNROLL for (int k = 0; k < NORMALS_IN_A_BLOCK; k++) {
            FW_NEAR(own->normals, k) = normal_of(words, k);
        }
    }
}

FW_INLINE void draw_noise(const fw_arguments *a, tile *own, fw_i64 step) {
    FW_UNROLL_DIMENSIONS
    for (int first = 0; first < FW_DIMENSIONS; first += SHARING_LANES * NORMALS_IN_A_BLOCK) {
        if (!DRAWS_AHEAD)
            draw_normals(a, own, step, first);
        FW_UNROLL for (int k = 0; k < SHARING_LANES * NORMALS_IN_A_BLOCK; k++) {
            if (first + k < FW_DIMENSIONS)
                FW_EACH_CHAIN AT(own->momentum, first + k) = FW_FROM_LANE(
                    FW_NEAR(own->normals, k % NORMALS_IN_A_BLOCK), k / NORMALS_IN_A_BLOCK);
        }
    }
    if (DRAWS_AHEAD)
        draw_normals(a, own, step + 1, 0);
    FW_EACH_CHAIN own->uniform[c] = uniform_of(words_of(a, own->numbers[c], step, 0));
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
    EACH_DIMENSION(i) {
        FW_EACH_CHAIN total[c] += half * AT(own->momentum, i) * AT(own->momentum, i);
    }
}

/* In (0, 1), evenly spread over any run of steps, and the same for all chains. */
FW_INLINE float jitter(fw_i64 step, fw_u32 irrational) {
    return ((float)((fw_u32)(step + 1) * irrational >> 9) + 0.5F) * 0x1p-23F;
}

/* Hamiltonian trajectories vary in length and in step, so that none resonates with the target. */
FW_INLINE void plan_trajectory(const fw_arguments *a, tile *own, fw_i64 step) {
    const fw_u32 golden_ratio = 0x9e3779b9U, root_of_two = 0x6a09e667U;
    fw_real size = a->steps ? (fw_real)a->step_size : 0;
    own->leaps = 1;
    if (FW_TRANSITION == FW_HMC && a->steps) {
        const fw_real leaps = (fw_real)a->trajectory / size * jitter(step, golden_ratio);
        own->leaps = leaps < FW_MOST_LEAPS ? (int)leaps + 1 : FW_MOST_LEAPS;
        size *= 1 - 0.4F * jitter(step, root_of_two);
    }
    FW_EACH_CHAIN own->stride[c] = size;
    if (a->is_cautious)
        FW_EACH_CHAIN own->stride[c] *= FW_TYPED(fw_exp_, )(-0.6931472F * own->caution[c]);
}

/* Leaves the loss of kinetic energy in `gain`. */
FW_INLINE void propose(const fw_arguments *a, tile *own, fw_energy *gain) {
    EACH_DIMENSION(i) FW_EACH_CHAIN AT(own->proposal, i) = AT(own->position, i);
    FW_EACH_CHAIN gain[c] = 0;
#if FW_HAS_GRADIENT
    EACH_DIMENSION(i) FW_EACH_CHAIN AT(own->slope, i) = AT(own->gradient, i);
    add_kinetic_energy(own, gain, 0.5F);
    FW_ROLLED for (int leap = 0; leap <= own->leaps; leap++) {
        add_scaled(a, own, own->momentum, own->slope, leap && leap < own->leaps ? 1 : 0.5F, 1);
        if (leap == own->leaps)
            break;
        add_scaled(a, own, own->proposal, own->momentum, 1, 0);
        fw_gradient(a, own->scratch, own->proposal, own->slope);
    }
    add_kinetic_energy(own, gain, -0.5F);
#else
    add_scaled(a, own, own->proposal, own->momentum, 1, 0);
#endif
}

/* A proposal whose density or energy is not finite is refused. A launch with no steps takes it, and
 * so shows the host a start that is not finite. */
FW_INLINE void decide(const fw_arguments *a, tile *own, const fw_energy *gain) {
    FW_FIELD fw_f64 density[FW_TILE_CHAINS];
    fw_log_density(a, own->scratch, own->proposal, density);
    const int starts = !a->steps;
    FW_EACH_CHAIN {
        const fw_real ratio = (fw_real)(density[c] - own->density[c] + gain[c]);
        const int is_finite = fabs(density[c] + gain[c]) < FW_INFINITY;
        const fw_real chance = FW_TYPED(fw_exp_, )(ratio < 0 ? ratio : 0);
        own->chance[c] = is_finite ? chance : 0;
        own->diverges[c] = FW_HAS_GRADIENT & !(is_finite & (ratio > -DIVERGENT_ERROR));
        own->accepts[c] = starts | (own->uniform[c] <= own->chance[c]);
        own->density[c] = own->accepts[c] ? (is_finite ? density[c] : FW_NAN) : own->density[c];
    }
}

FW_INLINE void take_accepted(tile *own) {
    EACH_DIMENSION(i) FW_EACH_CHAIN {
        const fw_real moved = AT(own->proposal, i), stayed = AT(own->position, i);
        AT(own->position, i) = own->accepts[c] ? moved : stayed;
#if FW_HAS_GRADIENT
        const fw_real there = AT(own->slope, i), here = AT(own->gradient, i);
        AT(own->gradient, i) = own->accepts[c] ? there : here;
#endif
    }
}
