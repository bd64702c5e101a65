/* What the scan skeletons of both devices share. A scan's program has one reducer, and two phases:
 * the first makes a chunk's terms, and the second uses their running totals. */

#define TYPE_OF(at_phase, number, type) type
#define NONE_OF(at_phase, number, type) type##_none()
#define MERGE_OF(at_phase, number, type) type##_merge
typedef FW_REDUCERS(TYPE_OF) total;
#define NONE FW_REDUCERS(NONE_OF)
#define COMBINE FW_REDUCERS(MERGE_OF)

/* Which of `count` things has this turn. */
#define IN_TURN(turn, count) (FW_BACKWARDS ? (count)-1 - (turn) : (turn))
