#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifndef FW_DEV_H
#define FW_DEV_H
static inline long fw_dev(const char *name, long otherwise) {
    char key[64];
    snprintf(key, sizeof key, ",%s=", name);
    const char *all = getenv("FW_DEV"), *at = all ? strstr(all, key) : NULL;
    return at ? atol(at + strlen(key)) : otherwise;
}
#endif
