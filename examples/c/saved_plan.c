/* Usage: saved_plan MODEL.fw BATCH. Runs what `fusewright export` wrote. */
#include "example.h"

int main(int count, char **arguments) {
    if (count != 3) {
        (void)fputs("usage: saved_plan MODEL.fw BATCH\n", stderr);
        return 2;
    }
    fw_model *model;
    must(fw_model_load(arguments[1], FW_DEVICE_CPU, 0, &model));
    run_and_print(model, strtoll(arguments[2], NULL, 10));
    return 0;
}
