/* What a log density's generated functions may count on, beyond the prelude.
 *
 * A thread runs a tile of chains: one on a GPU, and a vector's worth on a CPU. On a GPU a chain may
 * have several lanes, which share its long sums and each repeat the rest. An array is near, and so
 * a local variable, or far, in scratch memory where the threads of a block interleave.
 *
 * A chain with long arrays has a *team*: a block of lanes with one copy of each far array, which
 * they fill together. That lies in shared memory if there is room. */

typedef fw_sampler_arguments fw_arguments;

#define FW_NEAR(array, position) (array)[(position)*FW_TILE_CHAINS + c]
#define FW_FAR(array, position) (array)[(fw_i64)(position)*FW_PITCH + c]
#define FW_ROOM(type, offset) ((type *)(scratch + (fw_i64)(offset)*FW_PITCH) + FW_THREAD % FW_PITCH)
#define FW_ARRAY(type, address, is_held) \
    ((const type *)__builtin_assume_aligned((is_held) ? (address) : FW_AFRESH(address), 16))
#define FW_DATA(type, number) FW_ARRAY(fw_stored_##type, a->data[number], FW_HOLDS_DATA)

#define FW_EACH_ROW(count) for (at.row = 0; at.row < (count); at.row++)
#define FW_EACH_COLUMN(count) for (at.column = 0; at.column < (count); at.column++)
#define FW_SHARE_ROWS(count) for (at.row = FW_LANE; at.row < (count); at.row += FW_LANES)
