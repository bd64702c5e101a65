/* Warpgroup products of 64 rows by 32, 48 and so on up to 256 columns, on operands that TMA has
 * swizzled. The accumulators lie among the threads as hopper.cuh says. */

/* TMA permutes the 16-byte chunks of each line, and the pattern repeats after eight lines. */
#define SWIZZLE_ATOM (8 * FW_BOX_LINE_BYTES)

/* A line runs along K, or in a transposed operand along M or N. A transposed operand that is wider
 * than a line has several boxes, `box_bytes` apart. */
FW_INLINE fw_u64 swizzled_descriptor(fw_u32 address, int box_bytes) {
    return matrix_descriptor(address, box_bytes, SWIZZLE_ATOM) | 1ULL << 62;
}

#define REGISTERS_32 "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18"
#define REGISTERS_48 REGISTERS_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define REGISTERS_64 REGISTERS_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define REGISTERS_80 REGISTERS_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define REGISTERS_96 REGISTERS_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define REGISTERS_112 REGISTERS_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define REGISTERS_128 REGISTERS_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define REGISTERS_144 REGISTERS_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define REGISTERS_160 REGISTERS_144 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define REGISTERS_176 REGISTERS_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define REGISTERS_192 REGISTERS_176 ", %91, %92, %93, %94, %95, %96, %97, %98"
#define REGISTERS_208 REGISTERS_192 ", %99, %100, %101, %102, %103, %104, %105, %106"
#define REGISTERS_224 REGISTERS_208 ", %107, %108, %109, %110, %111, %112, %113, %114"
#define REGISTERS_240 REGISTERS_224 ", %115, %116, %117, %118, %119, %120, %121, %122"
#define REGISTERS_256 REGISTERS_240 ", %123, %124, %125, %126, %127, %128, %129, %130"

#define OPERANDS_32 SUMS_8(0), SUMS_8(8)
#define OPERANDS_48 OPERANDS_32, SUMS_8(16)
#define OPERANDS_64 OPERANDS_48, SUMS_8(24)
#define OPERANDS_80 OPERANDS_64, SUMS_8(32)
#define OPERANDS_96 OPERANDS_80, SUMS_8(40)
#define OPERANDS_112 OPERANDS_96, SUMS_8(48)
#define OPERANDS_128 OPERANDS_112, SUMS_8(56)
#define OPERANDS_144 OPERANDS_128, SUMS_8(64)
#define OPERANDS_160 OPERANDS_144, SUMS_8(72)
#define OPERANDS_176 OPERANDS_160, SUMS_8(80)
#define OPERANDS_192 OPERANDS_176, SUMS_8(88)
#define OPERANDS_208 OPERANDS_192, SUMS_8(96)
#define OPERANDS_224 OPERANDS_208, SUMS_8(104)
#define OPERANDS_240 OPERANDS_224, SUMS_8(112)
#define OPERANDS_256 OPERANDS_240, SUMS_8(120)

/* `shape` is the instruction's depth and types, and `options` its immediate operands. */
#define ADD_PRODUCT(columns, shape, options, left, right, adds)                         \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %2, 0; "                         \
                 "wgmma.mma_async.sync.aligned.m64n" QUOTED(columns) shape              \
                 " {" FW_PASTE(REGISTERS_, columns, ) "}, %0, %1, adds, " options "; }" \
                 : "+l"(left), "+l"(right), "+r"(adds), FW_PASTE(OPERANDS_, columns, ))
#define QUOTED(text) #text

#define FRAGMENT_32 "%19, %20, %21, %22"
#define FRAGMENT_48 "%27, %28, %29, %30"
#define FRAGMENT_64 "%35, %36, %37, %38"
#define FRAGMENT_80 "%43, %44, %45, %46"
#define FRAGMENT_96 "%51, %52, %53, %54"
#define FRAGMENT_112 "%59, %60, %61, %62"
#define FRAGMENT_128 "%67, %68, %69, %70"
#define FRAGMENT_144 "%75, %76, %77, %78"
#define FRAGMENT_160 "%83, %84, %85, %86"
#define FRAGMENT_176 "%91, %92, %93, %94"
#define FRAGMENT_192 "%99, %100, %101, %102"
#define FRAGMENT_208 "%107, %108, %109, %110"
#define FRAGMENT_224 "%115, %116, %117, %118"
#define FRAGMENT_240 "%123, %124, %125, %126"
#define FRAGMENT_256 "%131, %132, %133, %134"

/* The same with a left operand of four registers. The descriptor is named twice, so that the
 * accumulators have the same numbers as above. */
#define ADD_HELD_PRODUCT(columns, shape, options, left, right, adds)                         \
    do {                                                                                     \
        fw_u64 unused = (right);                                                             \
        asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %2, 0; "                          \
                     "wgmma.mma_async.sync.aligned.m64n" QUOTED(columns) shape               \
                     " {" FW_PASTE(REGISTERS_, columns, ) "}, {" FW_PASTE(                   \
                         FRAGMENT_, columns, ) "}, %1, adds, " options "; }"                 \
                     : "+l"(unused), "+l"(right), "+r"(adds), FW_PASTE(OPERANDS_, columns, ) \
                     : "r"((left)[0]), "r"((left)[1]), "r"((left)[2]), "r"((left)[3]));      \
    } while (0)

/* This names the accumulators, so that the compiler moves no use of them across it. */
#define FENCE_PRODUCTS(columns, instruction) \
    asm volatile(instruction : FW_PASTE(OPERANDS_, columns, )::"memory")
