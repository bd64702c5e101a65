/* A CPU or a GPU, and memory on it. */
#ifndef FW_RUNTIME_DEVICE_H
#define FW_RUNTIME_DEVICE_H

#include "base/error.h"
#include "target/target.h"

/* Memory is aligned to this. */
enum { FW_LINE_BYTES = 64 };

typedef struct fw_device {
    int type, id;
    fw_target target;
    void *context; /* CUDA's, or NULL */
} fw_device;

fw_status fw_device_open(int type, int id, fw_device *device);

/* The memory starts as a copy of `initial`, if that is not NULL. */
fw_status fw_device_allocate(const fw_device *device, size_t bytes, const void *initial,
                             void **memory);
void fw_device_free(const fw_device *device, void *memory);
/* Waits for a GPU's default stream, even with no bytes to copy. */
fw_status fw_device_read(const fw_device *device, void *host, const void *memory, size_t bytes);

/* OMP_NUM_THREADS, or else the cores that this process may use. */
int fw_usable_threads(void);

#endif
