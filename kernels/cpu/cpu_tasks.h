/* A CPU kernel's entry. Shares TASK_COUNT tasks among the threads, each of which calls run_tasks.
 */

__attribute__((visibility("default"))) void FW_KERNEL(const fw_arguments *a) {
    const fw_index tasks = TASK_COUNT;
    if (a->threads == 1 || tasks == 1) {
        run_tasks(a, 0, tasks);
        return;
    }
#pragma omp parallel for schedule(static, 1) num_threads(a->threads)
    for (fw_index part = 0; part < a->threads; part++)
        run_tasks(a, tasks * part / a->threads, tasks * (part + 1) / a->threads);
}
