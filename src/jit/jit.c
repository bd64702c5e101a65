#include "jit/jit.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/integer.h"
#include "jit/embedded.h"

enum { MAX_WORKERS = 16 };

typedef struct queue {
    const fw_target *target;
    fw_build *builds;
    int count;
    atomic_int next;
    atomic_int status; /* of the first failure, whose thread writes the message */
    char message[FW_MESSAGE_CAPACITY];
} queue;

fw_status fw_identify(const fw_target *target, fw_identity *identity) {
    return target->is_gpu ? fw_nvrtc_identify(target->architecture, identity)
                          : fw_cc_identify(identity);
}

const char *fw_build_key(fw_arena *arena, const fw_identity *identity, const char *source) {
    return fw_format(arena, "%s\n%s\n%s", identity->text, fw_embedded_digest, source);
}

/* A key that a thread is building. Another that wants it waits, and then finds it in the cache. */
typedef struct claim {
    const char *key;
    struct claim *next;
} claim;

static claim *claims;
static pthread_mutex_t claims_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t claim_ended = PTHREAD_COND_INITIALIZER;

static claim **claim_on(const char *key) {
    claim **link = &claims;
    while (*link && strcmp((*link)->key, key) != 0)
        link = &(*link)->next;
    return link;
}

static void begin_claim(claim *own) {
    pthread_mutex_lock(&claims_lock);
    while (*claim_on(own->key))
        pthread_cond_wait(&claim_ended, &claims_lock);
    *claim_on(own->key) = own;
    pthread_mutex_unlock(&claims_lock);
}

static void end_claim(const claim *own) {
    pthread_mutex_lock(&claims_lock);
    *claim_on(own->key) = own->next;
    pthread_cond_broadcast(&claim_ended);
    pthread_mutex_unlock(&claims_lock);
}

static fw_status build_one(const fw_target *target, fw_build *build) {
    if (fw_cache_find(build->key, &build->binary))
        return FW_OK;
    build->compiled = true;
    fw_status status = target->is_gpu
                           ? fw_nvrtc_compile(target->architecture, build->source, &build->binary)
                           : fw_cc_compile(build->source, &build->binary);
    if (status == FW_OK)
        fw_cache_store(build->key, &build->binary);
    return status;
}

static void *work(void *state) {
    queue *jobs = state;
    for (int job; jobs->status == FW_OK && (job = jobs->next++) < jobs->count;) {
        claim own = {jobs->builds[job].key, NULL};
        begin_claim(&own);
        fw_status status = build_one(jobs->target, &jobs->builds[job]);
        end_claim(&own);
        int none = FW_OK;
        if (status != FW_OK && atomic_compare_exchange_strong(&jobs->status, &none, (int)status))
            (void)snprintf(jobs->message, sizeof jobs->message, "%s", fw_last_error());
    }
    return NULL;
}

fw_status fw_build_all(const fw_target *target, fw_build *builds, int count) {
    queue jobs = {.target = target, .builds = builds, .count = count};
    cpu_set_t usable;
    int cores = sched_getaffinity(0, sizeof usable, &usable) == 0 ? CPU_COUNT(&usable) : 1;
    pthread_t helpers[MAX_WORKERS];
    int started = 0;
    while (started + 1 < fw_min(fw_min(cores, MAX_WORKERS), count) &&
           pthread_create(&helpers[started], NULL, work, &jobs) == 0)
        started++;
    work(&jobs);
    for (int i = 0; i < started; i++)
        pthread_join(helpers[i], NULL);
    return jobs.status == FW_OK ? FW_OK : fw_fail((fw_status)jobs.status, "%s", jobs.message);
}
