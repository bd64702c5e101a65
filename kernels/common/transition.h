/* Metropolis, Langevin and Hamiltonian steps, which all the chains of a tile take together. */

/* With few threads, the next step's draws fill the waits in this one's density. */
#define DRAWS_AHEAD \
    (FW_LANES > 1 && FW_IS_NEAR && SHARING_LANES * NORMALS_IN_A_BLOCK >= FW_DIMENSIONS)

FW_INLINE void draw_momentum(const fw_arguments *a, tile *own, fw_i64 step) {
    if (DRAWS_AHEAD) {
        spread_normals(own, own->momentum, 0);
        FW_EACH_CHAIN draw_normals(a, own, c, step + 1, 0);
        return;
    }
    FW_FIELD fw_i64 steps[FW_TILE_CHAINS];
    FW_EACH_CHAIN steps[c] = step;
    draw_vector(a, own, steps, own->momentum);
}

/* Returns the number of leaps. Hamiltonian trajectories vary in length. */
FW_INLINE int plan_trajectory(const fw_arguments *a, tile *own, fw_i64 step) {
    const fw_u32 golden_ratio = 0x9e3779b9U;
    const fw_real size = a->steps ? stride_at(a, step) : 0;
    int leaps = 1;
    if (FW_TRANSITION == FW_HMC && a->steps) {
        const fw_real longest = (fw_real)a->trajectory / (fw_real)a->step_size,
                      most = (fw_real)a->most_leaps;
        leaps += (int)((longest < most ? longest : most) * jitter(step, golden_ratio));
    }
    FW_EACH_CHAIN own->stride[c] = size;
    FW_EACH_CHAIN own->leaps[c] = leaps;
    if (a->stepping != FW_SHARES_STEP)
        FW_EACH_CHAIN own->stride[c] *= caution_factor(own, c);
    return leaps;
}

/* Leaves the loss of kinetic energy in `gain`. */
FW_INLINE void propose(const fw_arguments *a, tile *own, int leaps, fw_energy *gain) {
    EACH_DIMENSION(i) FW_EACH_CHAIN AT(own->proposal, i) = AT(own->position, i);
    FW_EACH_CHAIN gain[c] = 0;
#if FW_HAS_GRADIENT
    EACH_DIMENSION(i) FW_EACH_CHAIN AT(own->slope, i) = AT(own->gradient, i);
    add_kinetic_energy(own, gain, 0.5F);
    FW_EACH_CHAIN own->kinetic[c] = (fw_real)gain[c];
    FW_ROLLED for (int leap = 0; leap <= leaps; leap++) {
        add_scaled(a, own, own->momentum, own->slope, leap && leap < leaps ? 1 : 0.5F, 1);
        if (leap == leaps)
            break;
        add_scaled(a, own, own->proposal, own->momentum, 1, 0);
        fw_gradient(a, own->routine_scratch, own->proposal, own->slope);
    }
    add_kinetic_energy(own, gain, -0.5F);
#else
    FW_EACH_CHAIN own->kinetic[c] = 0;
    add_scaled(a, own, own->proposal, own->momentum, 1, 0);
#endif
}

/* A proposal whose density or energy is not finite is refused. A launch with no steps takes it, and
 * so shows the host a start that is not finite. */
FW_INLINE void decide(const fw_arguments *a, tile *own, const fw_energy *gain,
                      const fw_real *uniform, int *accepts) {
    FW_FIELD fw_f64 density[FW_TILE_CHAINS];
    fw_log_density(a, own->routine_scratch, own->proposal, density);
    const int starts = !a->steps, stepping = (int)a->stepping;
    FW_EACH_CHAIN {
        const fw_real ratio = (fw_real)(density[c] - own->density[c] + gain[c]) +
                              slack(stepping, density[c], own->density[c]);
        const int is_finite = fabs(density[c] + gain[c]) < FW_INFINITY;
        const fw_real chance = EXP(ratio < 0 ? ratio : 0);
        own->chance[c] = is_finite ? chance : 0;
        own->diverges[c] = FW_HAS_GRADIENT & !(is_finite & (ratio > -DIVERGENT_ERROR));
        accepts[c] = starts | (uniform[c] <= own->chance[c]);
        own->start_density[c] = own->density[c];
        own->density[c] = accepts[c] ? (is_finite ? density[c] : FW_NAN) : own->density[c];
        own->kinetic[c] -= accepts[c] ? (fw_real)gain[c] : 0;
    }
}

FW_INLINE void take_accepted(tile *own, const int *accepts) {
    EACH_DIMENSION(i) FW_EACH_CHAIN {
        const fw_real moved = AT(own->proposal, i), stayed = AT(own->position, i);
        AT(own->position, i) = accepts[c] ? moved : stayed;
#if FW_HAS_GRADIENT
        const fw_real there = AT(own->slope, i), here = AT(own->gradient, i);
        AT(own->gradient, i) = accepts[c] ? there : here;
#endif
    }
}

FW_INLINE void report(const fw_arguments *a, const tile *own) {
    EACH_STORED {
        fw_f64 *head = begin_report(a, own, c);
        if (!head)
            continue;
        head[FW_CHANCE] = own->chance[c];
        EACH_DIMENSION(i) {
            REPORTED(head, FW_START, i) = AT(own->position, i);
#if FW_HAS_GRADIENT
            REPORTED(head, FW_END, i) = AT(own->proposal, i);
            REPORTED(head, FW_GRADIENT_CHANGE, i) = AT(own->slope, i) - AT(own->gradient, i);
            REPORTED(head, FW_END_MOMENTUM, i) = AT(own->momentum, i);
#endif
        }
    }
}

FW_INLINE void take_steps(const fw_arguments *a, tile *own) {
    const fw_i64 end = a->first_step + (a->steps ? a->steps : 1);
    const int stepping = (int)a->stepping;
    FW_FIELD int accepts[FW_TILE_CHAINS];
    fw_i64 draw = first_draw(a);
    if (DRAWS_AHEAD)
        FW_EACH_CHAIN draw_normals(a, own, c, a->first_step, 0);
    FW_ROLLED for (fw_i64 step = a->first_step; step < end;) {
        const fw_i64 kept = a->warmup + (draw + 1) * a->thin, stop = kept < end ? kept : end;
        /* This loop stores nothing, so what it reads can stay in registers. */
        FW_ROLLED while (step < stop) {
            FW_FIELD fw_energy gain[FW_TILE_CHAINS];
            FW_FIELD fw_real uniform[FW_TILE_CHAINS];
            const int leaps = plan_trajectory(a, own, step);
            draw_momentum(a, own, step);
            FW_EACH_CHAIN uniform[c] = uniform_of(words_of(a, own->numbers[c], step, 0));
            propose(a, own, leaps, gain);
            decide(a, own, gain, uniform, accepts);
            if (a->watched)
                FW_EACH_CHAIN note_progress(stepping, own, c, 1);
            const int counts = step >= a->warmup && a->steps;
            FW_EACH_CHAIN {
                own->acceptance[c] += counts ? own->chance[c] : 0;
                own->divergences[c] += counts & own->diverges[c];
            }
            if (++step == stop)
                break;
            take_accepted(own, accepts);
        }
        if (a->watched)
            report(a, own);
        take_accepted(own, accepts);
        if (step == kept && a->steps) {
            FW_FIELD fw_i64 draws[FW_TILE_CHAINS];
            FW_EACH_CHAIN draws[c] = draw;
            keep_draws(a, own, draws);
            draw++;
        }
    }
}
