/* Closes with seccomp what Landlock leaves open: the network, files' metadata and other processes.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/fs.h>
#include <linux/seccomp.h>
#include <linux/sockios.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/error.h"
#include "judge/confine.h"

#ifdef __x86_64__
#define OWN_ARCHITECTURE AUDIT_ARCH_X86_64
#else
#define OWN_ARCHITECTURE AUDIT_ARCH_AARCH64
#endif

/* Every architecture has the same numbers from here on. Of them only process and file basics are
 * let through. The others seem not to exist, which a C library expects of new calls. */
enum { FIRST_SHARED = 424 };
enum { PIDFD_OPEN = 434, CLONE3, CLOSE_RANGE, OPENAT2, FACCESSAT2 = 439, EPOLL_PWAIT2 = 441 };
enum { LANDLOCK_CREATE = 444, LANDLOCK_ADD, LANDLOCK_RESTRICT, FUTEX_WAITV = 449 };
static const int new_calls[] = {PIDFD_OPEN,        CLONE3,       CLOSE_RANGE,     OPENAT2,
                                FACCESSAT2,        EPOLL_PWAIT2, LANDLOCK_CREATE, LANDLOCK_ADD,
                                LANDLOCK_RESTRICT, FUTEX_WAITV};

static const int refused[] = {SYS_ptrace,
                              SYS_process_vm_readv,
                              SYS_process_vm_writev,
                              SYS_perf_event_open,
                              SYS_bpf,
                              SYS_unshare,
                              SYS_setns,
                              SYS_add_key,
                              SYS_request_key,
                              SYS_keyctl,
                              SYS_shmget,
                              SYS_shmat,
                              SYS_shmctl,
                              SYS_msgget,
                              SYS_msgsnd,
                              SYS_msgrcv,
                              SYS_msgctl,
                              SYS_semget,
                              SYS_semop,
                              SYS_semtimedop,
                              SYS_semctl,
                              SYS_mq_open,
                              SYS_mq_unlink,
                              SYS_inotify_add_watch,
                              SYS_fanotify_init,
                              SYS_ioprio_set,
                              SYS_syslog,
                              SYS_sethostname,
                              SYS_setdomainname,
                              SYS_swapon,
                              SYS_swapoff,
                              SYS_quotactl};

/* These do nothing and succeed, since linkers and copies call them on their own files. */
static const int ignored[] = {
#ifdef __x86_64__
    SYS_chmod,     SYS_chown,     SYS_lchown,      SYS_utime,        SYS_utimes,      SYS_futimesat,
#endif
    SYS_fchmod,    SYS_fchmodat,  SYS_fchown,      SYS_fchownat,     SYS_utimensat,   SYS_setxattr,
    SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr};

/* Their first argument is a process, and 0 is the caller. */
static const int for_oneself[] = {SYS_prlimit64,     SYS_sched_setscheduler, SYS_sched_setparam,
                                  SYS_sched_setattr, SYS_migrate_pages,      SYS_move_pages};
static const int signals[] = {SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo,
                              SYS_rt_tgsigqueueinfo};

enum { MOST_INSTRUCTIONS = 512, SOCKET_TYPE_BITS = 15 };
static const uint32_t allow = SECCOMP_RET_ALLOW, refuse = SECCOMP_RET_ERRNO | EPERM;

typedef struct filter {
    struct sock_filter code[MOST_INSTRUCTIONS];
    unsigned short count;
} filter;

static void add(filter *to, int operation, uint32_t operand, int if_true, int if_false) {
    to->code[to->count++] =
        (struct sock_filter){(uint16_t)operation, (uint8_t)if_true, (uint8_t)if_false, operand};
}

static void load(filter *to, size_t offset) {
    add(to, BPF_LD | BPF_W | BPF_ABS, (uint32_t)offset, 0, 0);
}

static void answer(filter *to, int call, uint32_t verdict) {
    add(to, BPF_JMP | BPF_JEQ, (uint32_t)call, 0, 1);
    add(to, BPF_RET, verdict, 0, 0);
}

/* Refuses a call by the low half of an argument. A rule starts and ends with the call's number. */
static void refuse_if(filter *to, int call, int argument, uint32_t mask, bool equals,
                      uint32_t value) {
    add(to, BPF_JMP | BPF_JEQ, (uint32_t)call, 0, 5);
    load(to, offsetof(struct seccomp_data, args) + sizeof(uint64_t) * (size_t)argument);
    add(to, BPF_ALU | BPF_AND, mask, 0, 0);
    add(to, BPF_JMP | BPF_JEQ, value, !equals, equals);
    add(to, BPF_RET, refuse, 0, 0);
    load(to, offsetof(struct seccomp_data, nr));
}

/* CUDA listens on a local socket of its own, and looks for a server that need not be there. A
 * datagram could be sent without connecting. */
static void close_the_network(filter *to, bool may_connect) {
    const int makers[] = {SYS_socket, SYS_socketpair};
    for (int i = 0; i < FW_COUNT(makers); i++) {
        refuse_if(to, makers[i], 0, ~0U, false, AF_UNIX);
        refuse_if(to, makers[i], 1, SOCKET_TYPE_BITS & ~4U, false, SOCK_STREAM); /* or SEQPACKET */
    }
    if (!may_connect)
        answer(to, SYS_connect, SECCOMP_RET_ERRNO | ENOENT);
}

/* A file's owner is sent a signal when the file is ready. */
static void keep_signals_inside(filter *to) {
    for (int i = 0; i < FW_COUNT(signals); i++)
        refuse_if(to, signals[i], 0, ~0U, false, (uint32_t)getpid());
    refuse_if(to, SYS_fcntl, 1, ~0U, true, F_SETOWN);
    refuse_if(to, SYS_fcntl, 1, ~0U, true, F_SETOWN_EX);
    refuse_if(to, SYS_ioctl, 1, ~0U, true, FIOSETOWN);
    refuse_if(to, SYS_ioctl, 1, ~0U, true, SIOCSPGRP);
}

fw_status fw_filter_system_calls(bool has_scopes, bool may_connect) {
    filter rules = {0};
    load(&rules, offsetof(struct seccomp_data, arch));
    add(&rules, BPF_JMP | BPF_JEQ, OWN_ARCHITECTURE, 1, 0);
    add(&rules, BPF_RET, SECCOMP_RET_KILL_PROCESS, 0, 0);
    load(&rules, offsetof(struct seccomp_data, nr));
    refuse_if(&rules, SYS_ioctl, 1, ~0U, true, FS_IOC_SETFLAGS);
    refuse_if(&rules, SYS_ioctl, 1, ~0U, true, FS_IOC_FSSETXATTR);
    if (!has_scopes)
        keep_signals_inside(&rules);
    close_the_network(&rules, may_connect);
    for (int i = 0; i < FW_COUNT(refused); i++)
        answer(&rules, refused[i], refuse);
    for (int i = 0; i < FW_COUNT(ignored); i++)
        answer(&rules, ignored[i], SECCOMP_RET_ERRNO);
    for (int i = 0; i < FW_COUNT(for_oneself); i++)
        refuse_if(&rules, for_oneself[i], 0, ~0U, false, 0);
    for (int argument = 0; argument < 2; argument++)
        refuse_if(&rules, SYS_setpriority, argument, ~0U, false, 0);
    for (int i = 0; i < FW_COUNT(new_calls); i++)
        answer(&rules, new_calls[i], allow);
    add(&rules, BPF_JMP | BPF_JGE, FIRST_SHARED, 0, 1);
    add(&rules, BPF_RET, SECCOMP_RET_ERRNO | ENOSYS, 0, 0);
    add(&rules, BPF_RET, allow, 0, 0);
    const struct sock_fprog program = {rules.count, rules.code};
    /* Without the flag, older kernels would turn off speculation past stores, and so slow code. */
    if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &program))
        return fw_fail(FW_UNAVAILABLE, "cannot filter system calls: %s", strerror(errno));
    return FW_OK;
}
