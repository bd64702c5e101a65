/* A CPU kernel's entry. Shares TASK_COUNT tasks among the threads, each of which calls run_tasks.
 */

#ifndef AFTER_TASKS
#define AFTER_TASKS
#endif

static void share_tasks(const fw_arguments *a) {
    const fw_index tasks = TASK_COUNT;
    if (a->threads == 1 || tasks == 1) {
        run_tasks(a, 0, tasks);
        return;
    }
    const fw_index parts = a->threads * PARTS_FOR_A_THREAD;
#if PARTS_FOR_A_THREAD > 1
#pragma omp parallel for schedule(dynamic) num_threads(a->threads)
#else
#pragma omp parallel for schedule(static, 1) num_threads(a->threads)
#endif
    for (fw_index part = 0; part < parts; part++)
        run_tasks(a, tasks * part / parts, tasks * (part + 1) / parts);
}

__attribute__((visibility("default"))) void FW_KERNEL(const fw_arguments *a) {
    share_tasks(a);
    AFTER_TASKS
}
