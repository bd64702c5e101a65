#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/error.h"
#include "jit/compilers.h"
#include "jit/embedded.h"
#include "jit/library.h"
#include "target/target.h"
#include "vendor/nvidia.h"

#define FLAG_NO_CONTRACTION "--fmad=false"
#define FLAG_STANDARD "--std=c++17"

enum { MOST_ARCHITECTURES = 256 };

static struct { FW_NVRTC_FUNCTIONS(FW_AS_FIELD) } nvrtc;

static fw_status open_nvrtc(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool opened;
    const char *const names[] = {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so",
                                 "/usr/local/cuda/lib64/libnvrtc.so"};
#define SYMBOL(result, name, parameters) {#name, &nvrtc.name},
    const fw_symbol symbols[] = {FW_NVRTC_FUNCTIONS(SYMBOL)};
    pthread_mutex_lock(&lock);
    if (!opened)
        opened = fw_open_library(names, FW_COUNT(names), symbols, FW_COUNT(symbols));
    bool found = opened;
    pthread_mutex_unlock(&lock);
    return found
               ? FW_OK
               : fw_fail(FW_UNAVAILABLE, "NVRTC (libnvrtc.so) was not found: install a CUDA build "
                                         "of PyTorch, or run `pip install nvidia-cuda-nvrtc`");
}

/* Machine code runs on the later GPUs of its family. Returns 0 if NVRTC knows none that serves. */
static int nearest_known(int architecture) {
    int known[MOST_ARCHITECTURES], count = 0, nearest = 0;
    if (nvrtc.nvrtcGetNumSupportedArchs(&count) || count > MOST_ARCHITECTURES ||
        nvrtc.nvrtcGetSupportedArchs(known))
        return architecture;
    for (int i = 0; i < count; i++)
        if (known[i] / 10 == architecture / 10 && known[i] <= architecture && known[i] > nearest)
            nearest = known[i];
    return nearest;
}

/* NVRTC's name for the kind of code: PTX, or machine code. */
static const char *code_kind(int architecture) {
    return architecture && architecture == fw_imposed_architecture() ? "compute" : "sm";
}

fw_status fw_nvrtc_identify(int architecture, fw_identity *identity) {
    fw_status status = open_nvrtc();
    if (status != FW_OK)
        return status;
    int major = 0, minor = 0;
    nvrtc.nvrtcVersion(&major, &minor);
    if (architecture && !nearest_known(architecture))
        return fw_fail(FW_INVALID, "NVRTC %d.%d does not know sm_%d", major, minor, architecture);
    (void)snprintf(identity->text, sizeof identity->text,
                   "NVRTC %d.%d\n%s_%d " FLAG_NO_CONTRACTION " " FLAG_STANDARD, major, minor,
                   code_kind(architecture), architecture);
    return FW_OK;
}

static bool fetch(void *program, int (*size_of)(void *, size_t *), int (*copy)(void *, char *),
                  fw_bytes *bytes) {
    size_t size;
    return size_of(program, &size) == 0 && fw_bytes_allocate(bytes, size) &&
           copy(program, bytes->data) == 0;
}

fw_status fw_nvrtc_compile(int architecture, const char *source, fw_binary *binary) {
    const char *headers[FW_MAX_EMBEDDED], *names[FW_MAX_EMBEDDED];
    for (int i = 0; i < fw_embedded_count; i++) {
        headers[i] = fw_embedded[i].text;
        names[i] = fw_embedded[i].name;
    }
    void *program;
    int result =
        nvrtc.nvrtcCreateProgram(&program, source, "kernel.cu", fw_embedded_count, headers, names);
    if (result)
        return fw_fail(FW_COMPILE_FAILED, "NVRTC failed: %s", nvrtc.nvrtcGetErrorString(result));
    char target[48];
    (void)snprintf(target, sizeof target, "--gpu-architecture=%s_%d%s", code_kind(architecture),
                   nearest_known(architecture),
                   strstr(source, FW_FOR_ONE_ARCHITECTURE) == source ? "a" : "");
    /* The notes are to hold registers and spills, not every helper that goes unused. */
    const char *const flags[] = {target, FLAG_NO_CONTRACTION, FLAG_STANDARD, "--ptxas-options=-v",
                                 "--disable-warnings"};
    result = nvrtc.nvrtcCompileProgram(program, FW_COUNT(flags), flags);
    const bool is_ptx = strcmp(code_kind(architecture), "compute") == 0;
    bool fetched =
        fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, &binary->notes) &&
        (result || fetch(program, is_ptx ? nvrtc.nvrtcGetPTXSize : nvrtc.nvrtcGetCUBINSize,
                         is_ptx ? nvrtc.nvrtcGetPTX : nvrtc.nvrtcGetCUBIN, &binary->code));
    nvrtc.nvrtcDestroyProgram(&program);
    if (!fetched)
        return fw_fail(FW_OUT_OF_MEMORY, "out of memory while compiling a kernel");
    return result ? fw_fail(FW_COMPILE_FAILED, "NVRTC failed for sm_%d (%s):\n%s", architecture,
                            nvrtc.nvrtcGetErrorString(result), binary->notes.data)
                  : FW_OK;
}
