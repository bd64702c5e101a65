/* The kernels' generator, against Random123's known answers for Philox4x32-10. */
#include "check.h"

#include "cpu_prelude.h"
#include "philox.h"

static int gives(fw_words words, fw_u32 x, fw_u32 y, fw_u32 z, fw_u32 w) {
    return words.x == x && words.y == y && words.z == z && words.w == w;
}

int main(void) {
    CHECK(gives(fw_philox(0, 0, 0), 0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
    CHECK(gives(fw_philox(~0ULL, ~0ULL, ~0ULL), 0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd));
    CHECK(gives(fw_philox(0x299f31d0a4093822, 0x85a308d3243f6a88, 0x0370734413198a2e), 0xd16cfe09,
                0x94fdcceb, 0x5001e420, 0x24126ea1));
    return 0;
}
