#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/hash.h"
#include "jit/compilers.h"
#include "jit/embedded.h"

static const char *const common_flags[] = {
    "-std=gnu11",
    "-O2",
    "-fPIC",
    "-shared",
    "-fvisibility=hidden",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fwrapv",
    /* GCC 12 may write an address as 0 plus offsets, take that for a null access which ends the
     * function, find the function pure, and drop its call. */
    "-fno-delete-null-pointer-checks",
    "-Wl,-z,defs",
    "-w",
    "-pipe",
#ifdef __x86_64__
    "-march=native",
    "-mprefer-vector-width=512",
#else
    "-mcpu=native",
#endif
};

/* The passes that are turned off make branches of selections, and GCC then vectorises nothing. But
 * for the last: where GCC 12 vectorises a straight-line sum or maximum of comparisons, it takes
 * true as -1. */
#define GCC_FLAGS                                                                       \
    "-fopenmp", "-fpeel-loops", "-fno-tree-sink", "-fno-thread-jumps", "-fno-tree-pre", \
        "-fno-code-hoisting", "-fno-tree-dominator-opts", "-fno-tree-slp-vectorize"

/* Tried in turn: the C library may lack a vector function, and the compiler may not be GCC, or may
 * lack OpenMP. */
static const char *const fallbacks[][10] = {
    {GCC_FLAGS, "-DFW_LIBMVEC", "-lmvec"}, {GCC_FLAGS}, {"-fopenmp"}, {"-fopenmp-simd"}};

_Static_assert(FW_COUNT(common_flags) + FW_COUNT(*fallbacks) + 2 <= FW_MOST_CC_FLAGS, "no room");

bool fw_cc_flags(int attempt, const char **flags) {
    if (attempt >= FW_COUNT(fallbacks))
        return false;
    for (int i = 0; i < FW_COUNT(common_flags); i++)
        *flags++ = common_flags[i];
    for (int i = 0; i < FW_COUNT(*fallbacks) && fallbacks[attempt][i]; i++)
        *flags++ = fallbacks[attempt][i];
    *flags++ = "-lm";
    *flags = NULL;
    return true;
}

static bool find_on_path(const char *name, fw_path *found) {
    if (strchr(name, '/'))
        return snprintf(found->text, sizeof found->text, "%s", name) < PATH_MAX &&
               access(name, X_OK) == 0;
    for (const char *next = getenv("PATH"); next && *next; next += *next == ':') {
        int length = (int)strcspn(next, ":");
        if (length &&
            snprintf(found->text, sizeof found->text, "%.*s/%s", length, next, name) < PATH_MAX &&
            access(found->text, X_OK) == 0)
            return true;
        next += length;
    }
    return false;
}

static fw_status find_compiler(fw_path *compiler) {
    const char *chosen = getenv("FUSEWRIGHT_CC");
    if (chosen && *chosen)
        return find_on_path(chosen, compiler)
                   ? FW_OK
                   : fw_fail(FW_UNAVAILABLE,
                             "the C compiler that FUSEWRIGHT_CC names, %s, was not found", chosen);
    const char *const names[] = {"cc", "gcc", "clang"};
    for (int i = 0; i < FW_COUNT(names); i++)
        if (find_on_path(names[i], compiler))
            return FW_OK;
    return fw_fail(FW_UNAVAILABLE,
                   "no C compiler (cc, gcc or clang) is on the PATH, and CPU kernels "
                   "need one: install gcc, or set FUSEWRIGHT_CC");
}

uint64_t fw_hash_processor(void) {
    const char *const fields[] = {"vendor_id", "cpu family", "model", "flags", "Features", "CPU "};
    uint64_t hash = FW_HASH_START;
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file)
        return hash;
    char line[8192];
    while (fgets(line, sizeof line, file) && *line != '\n')
        for (int i = 0; i < FW_COUNT(fields); i++)
            if (strncmp(line, fields[i], strlen(fields[i])) == 0)
                hash = fw_hash(hash, line, strlen(line));
    (void)fclose(file);
    return hash;
}

fw_status fw_cc_identify(fw_identity *identity) {
    fw_path compiler;
    struct stat file;
    fw_status status = find_compiler(&compiler);
    if (status != FW_OK)
        return status;
    if (stat(compiler.text, &file) != 0)
        return fw_fail(FW_UNAVAILABLE, "cannot read %s: %s", compiler.text, strerror(errno));
    uint64_t hash = fw_hash_processor();
    for (int i = 0; i < FW_COUNT(common_flags); i++)
        hash = fw_hash(hash, common_flags[i], strlen(common_flags[i]));
    for (int i = 0; i < FW_COUNT(*fallbacks); i++)
        hash = fw_hash(hash, fallbacks[0][i], strlen(fallbacks[0][i]));
    /* The program's size and date stand for its version, which only starting it would tell. */
    (void)snprintf(identity->text, sizeof identity->text, "%s\n%jd %jd %016" PRIx64, compiler.text,
                   (intmax_t)file.st_size, (intmax_t)file.st_mtime, hash);
    return FW_OK;
}

static fw_status spawn_and_wait(const char *const *arguments, const char *log) {
    posix_spawn_file_actions_t actions;
    pid_t child = 0;
    int error = posix_spawn_file_actions_init(&actions);
    if (!error) {
        posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
        posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log, O_WRONLY | O_CREAT | O_TRUNC,
                                         S_IRUSR | S_IWUSR);
        posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
        error =
            posix_spawn(&child, arguments[0], &actions, NULL, (char *const *)arguments, environ);
        posix_spawn_file_actions_destroy(&actions);
    }
    if (error)
        return fw_fail(FW_UNAVAILABLE, "cannot start %s: %s", arguments[0], strerror(error));
    /* A program that ignores SIGCHLD gets no status; a missing output then tells of a failure. */
    int outcome = 0;
    while (waitpid(child, &outcome, 0) < 0 && errno == EINTR)
        continue;
    if (WIFSIGNALED(outcome))
        return fw_fail(FW_UNAVAILABLE, "the C compiler %s was stopped: %s", arguments[0],
                       strsignal(WTERMSIG(outcome)));
    return WEXITSTATUS(outcome) == 0 ? FW_OK : FW_COMPILE_FAILED;
}

static fw_status compile_in(const fw_path *folder, const fw_path *compiler, int attempt,
                            fw_binary *binary) {
    fw_path source = fw_path_join(folder->text, "kernel.c"),
            log = fw_path_join(folder->text, "log");
    fw_path output = fw_path_join(folder->text, "kernel.so");
    const char *arguments[4 + FW_MOST_CC_FLAGS] = {compiler->text, source.text, "-o", output.text};
    fw_cc_flags(attempt, arguments + 4);
    fw_status status = spawn_and_wait(arguments, log.text);
    if (status == FW_UNAVAILABLE)
        return status;
    fw_binary_free(binary);
    bool has_notes = fw_read_file(log.text, &binary->notes);
    if (status == FW_OK && has_notes && fw_read_file(output.text, &binary->code))
        return FW_OK;
    return fw_fail(FW_COMPILE_FAILED, "the C compiler %s failed:\n%s", compiler->text,
                   has_notes ? binary->notes.data : "");
}

static bool write_source(const fw_path *folder, const char *name, const char *text) {
    fw_path path = fw_path_join(folder->text, name);
    return fw_write_file(path.text, text, strlen(text));
}

fw_status fw_cc_compile(const char *source, fw_binary *binary) {
    fw_path compiler, folder;
    fw_status status = find_compiler(&compiler);
    if (status == FW_OK)
        status = fw_make_scratch(NULL, &folder);
    if (status != FW_OK)
        return status;
    bool written = write_source(&folder, "kernel.c", source);
    for (int i = 0; i < fw_embedded_count && written; i++)
        written = strstr(fw_embedded[i].name, ".cuh") ||
                  write_source(&folder, fw_embedded[i].name, fw_embedded[i].text);
    status = written
                 ? FW_COMPILE_FAILED
                 : fw_fail(FW_UNAVAILABLE, "cannot write to %s: %s", folder.text, strerror(errno));
    /* Other flags give other bits, and the cache keeps them. So flags are given up only when they
     * fail twice, and not for an interruption or a moment's want of memory. */
    for (int i = 0; i < 2 * FW_COUNT(fallbacks) && status == FW_COMPILE_FAILED; i++)
        status = compile_in(&folder, &compiler, i / 2, binary);
    fw_remove_scratch(&folder);
    return status;
}
