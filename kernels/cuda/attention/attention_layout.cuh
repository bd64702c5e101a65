/* How attention's work is cut into items and steps, and how its tiles lie in shared memory. */
#include "ring.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

#define FORWARD 0
#define QUERY_GRADIENT 1
#define KEY_GRADIENT 2
#define BY_KEYS (FW_PASS == KEY_GRADIENT)

#define THREAD ((int)threadIdx.x)
#define GROUP_ROWS 64
#define TILE_M (FW_GROUPS * GROUP_ROWS)
#define SCORES (FW_TILE_N / 2)
#define TILES_IN(count, size) (((count) + (size)-1) / (size))
#define LOG2_E 1.442695041F

/* FW_SHARING matrices of queries have the same keys, and form a stack. Its rows take those
 * matrices in turn, or in the keys' pass its steps do. */
#define STACKS (FW_MATRICES / FW_SHARING)
#define ROWS (BY_KEYS ? FW_KEYS : FW_QUERIES * FW_SHARING)
#define COLUMNS (BY_KEYS ? FW_QUERIES : FW_KEYS)
#define ROW_SHARING (BY_KEYS ? 1 : FW_SHARING)
#define STEP_SHARING (BY_KEYS ? FW_SHARING : 1)
#define TILES TILES_IN(ROWS, TILE_M)
#define BLOCKS TILES_IN(COLUMNS, FW_TILE_N)

/* A tile holds 16-bit values in boxes of 64 columns, as TMA lays them. A float32 value is split
 * into three bfloat16 pieces, and each piece has boxes of its own. */
#define IS_SPLIT (FW_PIECES > 1)
#define BOX_COLUMNS (FW_BOX_LINE_BYTES / 2)
#define PIECE_BYTES(rows, width) (TILES_IN(width, BOX_COLUMNS) * (rows)*FW_BOX_LINE_BYTES)
#define TILE_BYTES(rows, width) (FW_PIECES * PIECE_BYTES(rows, width))
#define STAGE_BARRIER_BYTES 24

#if IS_SPLIT
#define KERNEL_PARAMETERS const __grid_constant__ fw_arguments arguments
#define TENSOR_MAPS nullptr
#else
typedef struct tensor_maps {
    fw_encoded_map items[2];
} tensor_maps;
#define KERNEL_PARAMETERS \
    const __grid_constant__ fw_arguments arguments, const __grid_constant__ tensor_maps maps
#define TENSOR_MAPS maps.items
#endif

/* A tile of a stack's rows. Blocks are persistent, and take an item at each turn. */
typedef struct item {
    fw_u32 turn, stack, tile;
} item;

FW_INLINE bool is_item(const fw_arguments *a, item own) {
    return own.stack < STACKS;
}

/* Under a causal mask, the later queries have more steps. So they go first; or with FW_PAIRS_TILES,
 * a block takes a long tile and then a short one, which makes all pairs equally long. */
FW_INLINE item item_at(const fw_arguments *a, fw_u32 turn) {
    const fw_u32 units = TILES_IN((fw_u32)TILES, 1U << FW_PAIRS_TILES);
    const fw_u32 unit = (blockIdx.x + (turn >> FW_PAIRS_TILES) * gridDim.x) / FW_SPLITS;
    const bool is_short = FW_PAIRS_TILES && turn % 2;
    return {turn, unit / units, is_short == BY_KEYS ? TILES - 1 - unit % units : unit % units};
}

FW_INLINE item first_item(const fw_arguments *a) {
    return item_at(a, 0);
}

/* The middle one of an odd number of tiles has no partner. */
FW_INLINE item next_item(const fw_arguments *a, item own) {
    const bool is_single = FW_PAIRS_TILES && 2 * own.tile + 1 == TILES;
    return FW_SPLITS > 1 ? item{0, STACKS} : item_at(a, own.turn + 1 + is_single);
}

/* As the hooks know a row: by its matrix, and its place there. Rows past the end repeat the last.
 */
FW_INLINE fw_place place_of_row(const fw_arguments *a, item own, int in_tile) {
    const fw_u32 row = min(own.tile * TILE_M + in_tile, (fw_u32)ROWS - 1);
    fw_place at = {row / ROW_SHARING};
    at.matrix = own.stack * FW_SHARING + row % ROW_SHARING;
    return at;
}

FW_INLINE bool has_row(const fw_arguments *a, item own, int in_tile) {
    return own.tile * TILE_M + in_tile < ROWS;
}

/* A thread has two rows of each product, as hopper.cuh says. */
#define EACH_ROW FW_UNROLL for (int r = 0; r < 2; r++)
#define EACH_PAIR(columns) FW_UNROLL for (int j = 0; j < (columns) / 8; j++)
#define EACH_LANE FW_UNROLL for (int lane = 0; lane < 2; lane++)
#define SLOT (4 * j + 2 * r + lane)
#define FIRST_OF_PAIRS (THREAD % 4 * 2)

FW_INLINE int row_in_tile(int r) {
    return THREAD / WARP * 16 + r * 8 + THREAD % WARP / 4;
}

/* The loader leaves a note with the first of a step's two stages: the step, and these flags. A
 * rough step needs the hook. An item with no step has one empty stage. */
enum { ROUGH = 1, LAST = 2, EMPTY = 4, NOTE_FLAGS = 3 };

FW_INLINE int first_column(fw_u32 note) {
    return (int)((note >> NOTE_FLAGS) / STEP_SHARING * FW_TILE_N);
}

FW_INLINE fw_u32 matrix_in_stack(fw_u32 note) {
    return (note >> NOTE_FLAGS) % STEP_SHARING;
}

FW_INLINE fw_u32 stage_address(ring at) {
    return at.address + at.stage * FW_STAGE_BYTES;
}

FW_INLINE fw_u32 full_barrier(ring at) {
    return at.address + FW_BARRIERS_OFFSET + STAGE_BARRIER_BYTES * at.stage;
}

FW_INLINE fw_u32 empty_barrier(ring at) {
    return full_barrier(at) + 8;
}

FW_INLINE fw_u32 *note_of(ring at) {
    return (fw_u32 *)(at.start + FW_BARRIERS_OFFSET + STAGE_BARRIER_BYTES * at.stage + 16);
}

/* In the keys' pass, a stage also has a float for each of its queries, unless the hook loads them.
 */
#define HAS_TERMS (BY_KEYS && !FW_HOOKS_SLOPES)

FW_INLINE int terms_offset(ring at) {
    return FW_SPARE_OFFSET + (int)at.stage * FW_TILE_N * 4;
}

FW_INLINE ring await_stage(ring *at) {
    const ring own = *at;
    barrier_wait(full_barrier(own), own.parity);
    advance(at);
    return own;
}

/* Each thread has read the stage's note, and arrives by itself. */
FW_INLINE void release_stage(ring at) {
    barrier_arrive(empty_barrier(at));
}
