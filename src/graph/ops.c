#include "graph/ops.h"

enum { DLPACK_INT = 0, DLPACK_UINT = 1, DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4, DLPACK_BOOL = 6 };

const fw_dtype_info fw_dtypes[FW_DTYPE_COUNT] = {
    [FW_BOOL] = {"bool", 1, false, FW_BOOL, DLPACK_BOOL},
    [FW_U8] = {"u8", 1, false, FW_U8, DLPACK_UINT},
    [FW_I8] = {"i8", 1, false, FW_I8, DLPACK_INT},
    [FW_I16] = {"i16", 2, false, FW_I16, DLPACK_INT},
    [FW_I32] = {"i32", 4, false, FW_I32, DLPACK_INT},
    [FW_I64] = {"i64", 8, false, FW_I64, DLPACK_INT},
    [FW_F16] = {"f16", 2, true, FW_F32, DLPACK_FLOAT},
    [FW_BF16] = {"bf16", 2, true, FW_F32, DLPACK_BFLOAT},
    [FW_F32] = {"f32", 4, true, FW_F32, DLPACK_FLOAT},
    [FW_F64] = {"f64", 8, true, FW_F64, DLPACK_FLOAT},
    [FW_OPAQUE] = {"opaque", 1, false, FW_OPAQUE, -1},
};

const fw_op_info fw_ops[FW_OP_COUNT] = {
#define FW_OP(identifier, name, class, arity, rule, floating_form, integer_form) \
    {name, FW_CLASS_##class, arity, FW_RULE_##rule, floating_form, integer_form},
#include "graph/ops.def"
#undef FW_OP
};
