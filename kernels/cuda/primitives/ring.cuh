/* A ring of FW_STAGES stages in shared memory, which some warpgroups fill and others empty. */

#define WARPGROUP 128

typedef struct ring {
    char *start;
    fw_u32 address, stage, parity;
} ring;

FW_INLINE void advance(ring *at) {
    at->stage = at->stage + 1 == FW_STAGES ? 0 : at->stage + 1;
    at->parity ^= at->stage == 0;
}
