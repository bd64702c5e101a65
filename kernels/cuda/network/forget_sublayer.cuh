/* Makes way for the next sublayer's constants. */
#undef FW_LANES
#undef FW_STEPS
#undef FW_SHARING
#undef FW_REPEATING
#include "forget_hooks.h"
