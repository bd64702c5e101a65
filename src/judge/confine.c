#include "judge/confine.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <stdint.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"

/* Landlock's interface, which distributions' headers have only in part. */
enum { CREATE_RULESET = 444, ADD_RULE = 445, RESTRICT_SELF = 446 };
enum { ASK_VERSION = 1, RULE_FOR_A_PATH = 1, SCOPE_SOCKETS_AND_SIGNALS = 3 };
enum { WITH_TRUNCATE = 3, WITH_IOCTL = 5, WITH_SCOPES = 6 };
enum {
    EXECUTE = 1 << 0,
    WRITE_FILE = 1 << 1,
    READ_FILE = 1 << 2,
    READ_DIR = 1 << 3,
    MAKE_DEVICES = 1 << 6 | 1 << 11,
    TRUNCATE = 1 << 14,
    IOCTL = 1 << 15,
    EVERYTHING = (1 << 16) - 1,
    OF_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL
};

typedef struct ruleset {
    uint64_t files, network, scopes;
} ruleset;

typedef struct __attribute__((packed)) rule {
    uint64_t rights;
    int32_t descriptor;
} rule;

static const uint64_t rights_for[] = {[FW_MAY_LIST] = READ_DIR,
                                      [FW_MAY_READ] = EXECUTE | READ_FILE | READ_DIR,
                                      [FW_MAY_WRITE] =
                                          READ_FILE | READ_DIR | WRITE_FILE | TRUNCATE | IOCTL,
                                      [FW_MAY_OWN] = EVERYTHING & ~MAKE_DEVICES};

static long landlock_version(void) {
    return syscall(CREATE_RULESET, NULL, 0, ASK_VERSION);
}

static fw_status failed(const char *step) {
    return fw_fail(FW_UNAVAILABLE, "cannot %s: %s", step, strerror(errno));
}

fw_status fw_can_confine(void) {
    const long version = landlock_version();
    if (version < 0)
        return failed("use Landlock");
    if (version < WITH_TRUNCATE)
        return fw_fail(FW_UNAVAILABLE, "Landlock lets files be truncated before Linux 6.2");
    return prctl(PR_GET_SECCOMP) < 0 ? failed("use seccomp") : FW_OK;
}

static bool add_rule(int rules, const fw_grant *grant, uint64_t handled) {
    rule own = {rights_for[grant->access] & handled, open(grant->path, O_PATH | O_CLOEXEC)};
    struct stat status;
    if (own.descriptor < 0)
        return true;
    if (fstat(own.descriptor, &status) == 0 && !S_ISDIR(status.st_mode))
        own.rights &= OF_FILES;
    const bool added = !own.rights || syscall(ADD_RULE, rules, RULE_FOR_A_PATH, &own, 0) == 0;
    /* A rule is for an inode, and /proc makes new ones for names that nobody holds. */
    if (strncmp(grant->path, "/proc/", strlen("/proc/")) != 0)
        close(own.descriptor);
    return added;
}

/* With no new privileges, not even root gets one back by starting a program. */
static bool keep_capabilities(uint32_t kept) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct held[2] = {{0}};
    if (syscall(SYS_capget, &header, held))
        return false;
    kept &= held[0].permitted;
    const struct __user_cap_data_struct left[2] = {{kept, kept, 0}};
    return syscall(SYS_capset, &header, left) == 0;
}

fw_status fw_confine(const fw_grant *grants, int count, bool for_profiler) {
    const long version = landlock_version();
    const ruleset handled = {version < WITH_IOCTL ? EVERYTHING & ~IOCTL : EVERYTHING, 0,
                             version < WITH_SCOPES ? 0 : SCOPE_SOCKETS_AND_SIGNALS};
    const fw_status status = fw_can_confine();
    if (status != FW_OK)
        return status;
    const int rules = (int)syscall(CREATE_RULESET, &handled, sizeof handled, 0);
    bool holds = rules >= 0;
    for (int i = 0; holds && i < count; i++)
        holds = add_rule(rules, &grants[i], handled.files);
    holds = holds && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
            syscall(RESTRICT_SELF, rules, 0) == 0 &&
            keep_capabilities(for_profiler ? 1U << CAP_SYS_ADMIN : 0);
    const fw_status outcome = holds ? fw_filter_system_calls(handled.scopes != 0, for_profiler)
                                    : failed("restrict the process");
    if (rules >= 0)
        close(rules);
    return outcome;
}
