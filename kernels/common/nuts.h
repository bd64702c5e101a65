/* The No-U-Turn Sampler (Hoffman and Gelman, 2014), with Betancourt's multinomial choice of the
 * draw.
 *
 * Each turn of the loop is one leap of every chain, wherever that is in its own tree and its own
 * steps, so none waits for another's tree. All that differs between chains is a mask, and every
 * branch is taken by the whole tile, or on a GPU the whole warp.
 *
 * A tree grows at its *near* end, which is the tile's proposal. To grow the other way, it swaps its
 * two ends, whose momenta both point outwards. `travel` is the way from the tree's root, in leaps
 * and in units of the scale, so a U-turn is a momentum that points against a difference of two. */

/* The vectors in scratch memory. A checkpoint has a momentum and a travel, for each height. */
enum {
    FAR_POSITION,
    FAR_SLOPE,
    FAR_MOMENTUM,
    FAR_TRAVEL,
    CANDIDATE,
    CANDIDATE_SLOPE,
    ROOT,
    ROOT_SLOPE,
    CHECKPOINTS
};
typedef char trees_have_room[CHECKPOINTS + 2 * (FW_MOST_DOUBLINGS - 1) == FW_TREE_VECTORS ? 1 : -1];

#define TREE(vector, i)                            \
    ((fw_real *)(own->trees +                      \
                 (fw_i64)(vector)*FW_VECTOR_ROOM * \
                     FW_TREE_PITCH))[(fw_i64)(i)*FW_TREE_PITCH + FW_THREAD % FW_TREE_PITCH + c]
/* The random blocks of a step's leaves come after those of its momentum. */
#define FIRST_LEAF_BLOCK (1U << 23)

typedef struct tree {
    fw_real *travel;
    fw_i64 step[FW_TILE_CHAINS], draw[FW_TILE_CHAINS];
    /* The subtree that is being added has 2^height leaves. `leaf` counts those before this one. */
    int height[FW_TILE_CHAINS], leaf[FW_TILE_CHAINS];
    int runs[FW_TILE_CHAINS], ends[FW_TILE_CHAINS];
    fw_f64 root_energy[FW_TILE_CHAINS], candidate_density[FW_TILE_CHAINS];
    fw_real candidate_kinetic[FW_TILE_CHAINS], chances[FW_TILE_CHAINS];
    /* Logarithms of the summed probabilities, over the root's. */
    fw_real weight[FW_TILE_CHAINS], subtree_weight[FW_TILE_CHAINS];
    /* Drawn at each leaf, in case it finishes its subtree. */
    float merge_draw[FW_TILE_CHAINS];
    int swaps[FW_TILE_CHAINS];
} tree;

FW_INLINE fw_real log_of_sum(fw_real a, fw_real b) {
    return (a > b ? a : b) + FW_MATH(FW_TYPED(FW_LIBM_, )(log))(1 + EXP(a > b ? b - a : a - b));
}

/* Starts a tree for each chain whose last one has ended. `drawn` is spare room. */
FW_INLINE void plant(const fw_arguments *a, tile *own, tree *grown, fw_real *drawn) {
    FW_FIELD fw_energy kinetic[FW_TILE_CHAINS];
    FW_EACH_CHAIN kinetic[c] = 0;
    draw_vector(a, own, grown->step, drawn);
    EACH_DIMENSION(i) FW_EACH_CHAIN {
        if (grown->ends[c]) {
            TREE(FAR_POSITION, i) = TREE(ROOT, i) = AT(own->proposal, i) = AT(own->position, i);
            TREE(FAR_SLOPE, i) = TREE(ROOT_SLOPE, i) = AT(own->slope, i) = AT(own->gradient, i);
            TREE(FAR_MOMENTUM, i) = -(AT(own->momentum, i) = AT(drawn, i));
            TREE(FAR_TRAVEL, i) = AT(grown->travel, i) = 0;
        }
    }
    add_kinetic_energy(own, kinetic, 0.5F);
    FW_EACH_CHAIN {
        const fw_real stride = stride_at(a, grown->step[c]) * caution_factor(own, c);
        if (grown->ends[c]) {
            own->stride[c] = stride;
            own->start_density[c] = own->density[c];
            own->kinetic[c] = (fw_real)kinetic[c];
            own->leaps[c] = grown->height[c] = grown->leaf[c] = 0;
            grown->root_energy[c] = kinetic[c] - own->density[c];
            grown->weight[c] = grown->chances[c] = 0;
        }
    }
}

/* A launch with no steps goes nowhere. */
FW_INLINE void leap(const fw_arguments *a, tile *own, tree *grown, fw_f64 *density) {
    if (a->steps) {
        add_scaled(a, own, own->momentum, own->slope, 0.5F, 1);
        add_scaled(a, own, own->proposal, own->momentum, 1, 0);
        EACH_DIMENSION(i) FW_EACH_CHAIN AT(grown->travel, i) += AT(own->momentum, i);
    }
    fw_density_and_gradient(a, own->routine_scratch, own->proposal, density, own->slope);
    add_scaled(a, own, own->momentum, own->slope, 0.5F, 1);
}

/* The new leaf becomes its subtree's candidate with its share of that one's probability. */
FW_INLINE void weigh_leaf(const fw_arguments *a, tile *own, tree *grown, const fw_f64 *density) {
    FW_FIELD fw_energy kinetic[FW_TILE_CHAINS];
    FW_FIELD int is_taken[FW_TILE_CHAINS];
    const int stepping = (int)a->stepping;
    FW_EACH_CHAIN kinetic[c] = 0;
    add_kinetic_energy(own, kinetic, 0.5F);
    FW_EACH_CHAIN {
        const fw_words words =
            words_of(a, own->numbers[c], grown->step[c], FIRST_LEAF_BLOCK + own->leaps[c]);
        const fw_real ratio = (fw_real)(density[c] - kinetic[c] + grown->root_energy[c]) +
                              slack(stepping, density[c], own->start_density[c]);
        const int diverges = !((ratio > -DIVERGENT_ERROR) & (ratio < FW_INFINITY));
        const fw_real weight = diverges ? -DIVERGENT_ERROR : ratio;
        const fw_real summed = log_of_sum(grown->subtree_weight[c], weight);
        const fw_real total = grown->leaf[c] ? summed : weight;
        const fw_real chance = EXP(weight < 0 ? weight : 0);
        is_taken[c] = fw_unit_f32(words.x) <= EXP(weight - total);
        grown->merge_draw[c] = fw_unit_f32(words.y);
        grown->swaps[c] = (int)(words.z >> 31);
        grown->subtree_weight[c] = total;
        if (is_taken[c]) {
            grown->candidate_density[c] = density[c];
            grown->candidate_kinetic[c] = (fw_real)kinetic[c];
        }
        grown->chances[c] += chance;
        own->leaps[c] += grown->runs[c];
        own->diverges[c] = grown->ends[c] = diverges;
    }
    EACH_DIMENSION(i) FW_EACH_CHAIN {
        if (is_taken[c]) {
            TREE(CANDIDATE, i) = AT(own->proposal, i);
            TREE(CANDIDATE_SLOPE, i) = AT(own->slope, i);
        }
    }
}

/* Ends the trees of the `checked` chains in which the way from another leaf to the near end has
 * turned. `sign` makes that leaf's momentum point along the way. Its travel follows its momentum.
 */
FW_INLINE void check_turn(const tile *own, tree *grown, const int *checked, int momentum,
                          fw_real sign) {
    FW_FIELD fw_real there[FW_TILE_CHAINS], here[FW_TILE_CHAINS];
    FW_EACH_CHAIN there[c] = here[c] = 0;
    EACH_DIMENSION(i) FW_EACH_CHAIN {
        const fw_real way = AT(grown->travel, i) - TREE(momentum + 1, i);
        there[c] = FMA(way, TREE(momentum, i), there[c]);
        here[c] = FMA(way, AT(own->momentum, i), here[c]);
    }
    FW_EACH_CHAIN {
        const fw_real far = (fw_real)sum_of_sharers(there[c]),
                      near = (fw_real)sum_of_sharers(here[c]);
        grown->ends[c] |= checked[c] & !((sign * far > 0) & (near > 0));
    }
}

/* The new leaf is the first of some parts of its subtree, or the last of some. A part that has
 * turned ends the tree, which then takes nothing from the subtree. */
FW_INLINE void check_subtree(const tile *own, tree *grown) {
    FW_ROLLED for (int height = 1; height < FW_MOST_DOUBLINGS; height++) {
        const int last = (1 << height) - 1, checkpoint = CHECKPOINTS + 2 * (height - 1);
        FW_FIELD int opens[FW_TILE_CHAINS], closes[FW_TILE_CHAINS];
        FW_EACH_CHAIN {
            const int has_part = grown->runs[c] & (height <= grown->height[c]);
            opens[c] = has_part & ((grown->leaf[c] & last) == 0);
            closes[c] = has_part & ((grown->leaf[c] & last) == last);
        }
        const int any_opens = fw_any(opens), any_closes = fw_any(closes);
        if (!any_opens && !any_closes)
            break;
        if (any_closes)
            check_turn(own, grown, closes, checkpoint, 1);
        if (any_opens)
            EACH_DIMENSION(i) FW_EACH_CHAIN {
                if (opens[c]) {
                    TREE(checkpoint, i) = AT(own->momentum, i);
                    TREE(checkpoint + 1, i) = AT(grown->travel, i);
                }
            }
    }
}

FW_INLINE void swap(fw_real *a, fw_real *b) {
    const fw_real held = *a;
    *a = *b;
    *b = held;
}

/* A finished subtree's candidate is preferred to the tree's own. The next subtree goes either way.
 */
FW_INLINE void join_subtrees(const fw_arguments *a, tile *own, tree *grown) {
    FW_FIELD int joins[FW_TILE_CHAINS], moves[FW_TILE_CHAINS];
    const int most_leaps = (int)a->most_leaps;
    FW_EACH_CHAIN {
        grown->leaf[c] += grown->runs[c];
        joins[c] = grown->runs[c] & !grown->ends[c] & (grown->leaf[c] == 1 << grown->height[c]);
    }
    if (!fw_any(joins))
        return;
    check_turn(own, grown, joins, FAR_MOMENTUM, -1);
    FW_EACH_CHAIN {
        const fw_real gain = grown->subtree_weight[c] - grown->weight[c];
        const fw_real total = log_of_sum(grown->weight[c], grown->subtree_weight[c]);
        moves[c] = joins[c] & (grown->merge_draw[c] <= EXP(gain < 0 ? gain : 0));
        grown->swaps[c] &= joins[c];
        grown->ends[c] |= joins[c] & (2 * own->leaps[c] >= most_leaps);
        if (joins[c]) {
            grown->weight[c] = total;
            grown->height[c]++;
            grown->leaf[c] = 0;
        }
        if (moves[c]) {
            own->density[c] = grown->candidate_density[c];
            own->kinetic[c] = grown->candidate_kinetic[c];
        }
    }
    EACH_DIMENSION(i) {
        FW_EACH_CHAIN {
            if (moves[c]) {
                AT(own->position, i) = TREE(CANDIDATE, i);
                AT(own->gradient, i) = TREE(CANDIDATE_SLOPE, i);
            }
        }
        FW_EACH_CHAIN {
            if (grown->swaps[c]) {
                swap(&AT(own->proposal, i), &TREE(FAR_POSITION, i));
                swap(&AT(own->slope, i), &TREE(FAR_SLOPE, i));
                swap(&AT(own->momentum, i), &TREE(FAR_MOMENTUM, i));
                swap(&AT(grown->travel, i), &TREE(FAR_TRAVEL, i));
            }
        }
    }
}

/* Afterwards, `ends` marks the chains that have further steps to take. */
FW_INLINE void end_steps(const fw_arguments *a, tile *own, tree *grown) {
    const fw_i64 warmup = a->warmup, thin = a->thin, end = a->first_step + a->steps;
    const int is_watched = a->watched != 0, stepping = (int)a->stepping;
    FW_FIELD fw_i64 draws[FW_TILE_CHAINS];
    FW_FIELD int keeps[FW_TILE_CHAINS];
    FW_EACH_CHAIN {
        const int ends = grown->ends[c], counts = ends & (grown->step[c] >= warmup);
        const fw_real chance = grown->chances[c] / (fw_real)own->leaps[c];
        own->chance[c] = ends ? chance : own->chance[c];
        note_progress(stepping, own, c, ends & is_watched);
        own->acceptance[c] += counts ? chance : 0;
        own->divergences[c] += counts & own->diverges[c];
        grown->step[c] += ends;
        keeps[c] = ends & (grown->step[c] == warmup + (grown->draw[c] + 1) * thin);
        draws[c] = keeps[c] ? grown->draw[c] : -1;
        grown->draw[c] += keeps[c];
        grown->runs[c] = grown->step[c] < end;
        grown->ends[c] = ends & grown->runs[c];
    }
    if (fw_any(keeps))
        keep_draws(a, own, draws);
}

FW_INLINE void report(const fw_arguments *a, const tile *own) {
    EACH_STORED {
        fw_f64 *head = begin_report(a, own, c);
        if (!head)
            continue;
        head[FW_CHANCE] = 1;
        EACH_DIMENSION(i) {
            REPORTED(head, FW_START, i) = TREE(ROOT, i);
            REPORTED(head, FW_END, i) = AT(own->position, i);
            REPORTED(head, FW_GRADIENT_CHANGE, i) = AT(own->gradient, i) - TREE(ROOT_SLOPE, i);
        }
    }
}

/* Shows the host a start whose density or gradient is not finite, as a density of NaN. */
FW_INLINE void take_start(tile *own, const fw_f64 *density) {
    FW_FIELD fw_energy flaw[FW_TILE_CHAINS];
    FW_EACH_CHAIN flaw[c] = 0;
    EACH_DIMENSION(i) FW_EACH_CHAIN {
        AT(own->gradient, i) = AT(own->slope, i);
        flaw[c] += 0 * AT(own->slope, i) + 0 * AT(own->position, i);
    }
    FW_EACH_CHAIN own->density[c] =
        (fabs(density[c]) < FW_INFINITY ? density[c] : FW_NAN) + sum_of_sharers(flaw[c]);
}

FW_INLINE void take_steps(const fw_arguments *a, tile *own) {
    char *const scratch = own->scratch;
    VECTOR(travel, 5);
    VECTOR(drawn, 6);
    tree grown = {travel};
    const fw_i64 draw = first_draw(a);
    FW_EACH_CHAIN {
        grown.step[c] = a->first_step;
        grown.draw[c] = draw;
        grown.runs[c] = grown.ends[c] = 1;
    }
    FW_ROLLED while (fw_any(grown.runs)) {
        FW_FIELD fw_f64 density[FW_TILE_CHAINS];
        if (fw_any(grown.ends))
            plant(a, own, &grown, drawn);
        leap(a, own, &grown, density);
        if (!a->steps) {
            take_start(own, density);
            return;
        }
        weigh_leaf(a, own, &grown, density);
        check_subtree(own, &grown);
        join_subtrees(a, own, &grown);
        FW_EACH_CHAIN grown.ends[c] &= grown.runs[c];
        if (fw_any(grown.ends))
            end_steps(a, own, &grown);
    }
    if (a->watched)
        report(a, own);
}
