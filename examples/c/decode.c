/* Usage: decode MODEL.fw COUNT TOKEN... Continues the tokens greedily, and prints COUNT more.
 *
 * The model is one decoding step: it takes a token and its place, writes to its own cache, and
 * returns float32 logits. bench/models/decoder.py is one such. */
#include <inttypes.h>

#include "example.h"

enum { TOKEN, PLACE, LOGITS, PORTS };

static int64_t likeliest(const float *logits, size_t count) {
    size_t best = 0;
    for (size_t token = 1; token < count; token++)
        best = logits[token] > logits[best] ? token : best;
    return (int64_t)best;
}

static void refuse(const char *why) {
    (void)fprintf(stderr, "%s\n", why);
    exit(2);
}

int main(int count, char **arguments) {
    if (count < 4)
        refuse("usage: decode MODEL.fw COUNT TOKEN...");
    fw_model *model;
    must(fw_model_load(arguments[1], FW_DEVICE_CPU, 0, &model));
    if (fw_model_input_count(model) != LOGITS || fw_model_output_count(model) != 1)
        refuse("the model must take a token and its place, and return logits");
    fw_port ports[PORTS];
    fw_tensor tensors[PORTS];
    for (size_t i = 0; i < PORTS; i++) {
        must(fw_model_port(model, i, 1, &ports[i]));
        if (i == LOGITS ? ports[i].dtype != FW_F32
                        : ports[i].dtype != FW_I64 || ports[i].bytes != sizeof(int64_t))
            refuse("the token and the place must be one int64 each, and the logits float32");
        tensors[i] = ports[i].tensor;
        tensors[i].data = allocate(ports[i].bytes);
    }
    size_t workspace_bytes;
    must(fw_model_prepare(model, 1, &workspace_bytes));
    void *workspace = allocate(workspace_bytes);

    int64_t *token = tensors[TOKEN].data, *place = tensors[PLACE].data;
    const int64_t given = count - 3, end = given + strtoll(arguments[2], NULL, 10) - 1;
    for (*place = 0; *place < end; ++*place) {
        if (*place < given)
            *token = strtoll(arguments[3 + *place], NULL, 10);
        must(fw_model_run(model, 1, tensors, PORTS, workspace, NULL));
        *token = likeliest(tensors[LOGITS].data, ports[LOGITS].bytes / sizeof(float));
        if (*place + 1 >= given)
            printf("%" PRId64 "\n", *token);
    }
    for (size_t i = 0; i < PORTS; i++)
        free(tensors[i].data);
    free(workspace);
    fw_model_destroy(model);
    return 0;
}
