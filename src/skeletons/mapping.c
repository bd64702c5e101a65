#include "skeletons/mapping.h"

void fw_emit_mapping(fw_text *source, const fw_group *group, int64_t vector, fw_kernel *kernel,
                     fw_alignment *alignment) {
    const fw_program *program = group->mapping.program;
    if (!program)
        return;
    fw_append(source, "#define FW_HAS_MAPPING\nnamespace mapping {\n");
    fw_define(source, "VECTOR", vector);
    fw_define(source, "TILE_ROWS", 1);
    fw_emit_vector_hooks(source, program, vector, &kernel->parameters, alignment);
    fw_append(source, "#include \"mapping.cuh\"\n}\n\n");
    for (int i = 0; i < program->computed.count; i++)
        FW_PUSH(source->arena, kernel->computed, program->computed.items[i]);
}
