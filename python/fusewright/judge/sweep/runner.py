"""Judges many candidates, and goes on from where an earlier run stopped."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing.pool import ThreadPool

from tqdm import tqdm

from fusewright.judge.entries import OURS
from fusewright.judge.judging import Judge
from fusewright.judge.results import Result
from fusewright.judge.sweep.folders import Job
from fusewright.judge.sweep.torchrun import Ranks

# Candidates are compiled so many for each compiler, and then judged on a quiet machine.
_BATCH_DEPTH = 4


def _finished(judge: Judge, job: Job) -> Result | None:
    wanted = judge.blank(*job)
    same = (
        "hardware",
        "versions",
        "admitted",
        "backward",
        "sample_id",
        "task",
        "level",
        "sandboxed",
    )
    for result in reversed(judge.store.results(job.task.digest, job.candidate.digest)):
        peers = [
            result.compile_runtime,
            not judge.options.compile_tf32 or result.compile_tf32_runtime,
        ]
        lacks_peer = judge.options.compile and result.correctness and not all(peers)
        is_same = all(getattr(result, name) == getattr(wanted, name) for name in same)
        lacks_peer |= judge.options.remeasure and result.unreliable
        if is_same and result.status != "not_judged" and not lacks_peer:
            return result
    return None


def _share(jobs: list[Job], pending: list[int], ranks: Ranks) -> list[int]:
    """A task's candidates stay together, beside one set of baselines on one card."""
    own = set(list(dict.fromkeys(jobs[n].task.path for n in pending))[ranks.own :: ranks.size])
    return [number for number in pending if jobs[number].task.path in own]


def _compiled_ahead(judge: Judge, jobs: dict[int, Job], compilers: int) -> dict[int, Result]:
    """The results of those that get no further."""
    files = {number: job for number, job in jobs.items() if job.candidate.kind != OURS}
    # Its threads are daemons, so Ctrl-C does not wait for the compilers.
    with judge.beside_other_ranks(None), ThreadPool(compilers) as pool:
        results = pool.starmap(judge.compile, files.values(), chunksize=1)
    return {number: result for number, result in zip(files, results, strict=True) if result.message}


def sweep(
    judge: Judge, jobs: list[Job], ranks: Ranks, compilers: int, tell: Callable[[Result], None]
) -> list[Result]:
    """A result for each job. Each rank stores its own at once, and the first all at the end."""
    held = {n: result for n, job in enumerate(jobs) if (result := _finished(judge, job))}
    for result in held.values() if ranks.own else ():
        result.files = judge.store.files(result.id)
    done = {number for numbers in ranks.gathered(list(held)) for number in numbers}
    own = _share(jobs, [number for number in range(len(jobs)) if number not in done], ranks)
    resumed, size = len(done) if ranks.size == 1 else 0, _BATCH_DEPTH * compilers
    label = f"rank {ranks.own}" if ranks.size > 1 else None
    with tqdm(total=resumed + len(own), initial=resumed, desc=label, position=ranks.own) as bar:
        for start in range(0, len(own), size):
            batch = {number: jobs[number] for number in own[start : start + size]}
            bar.set_postfix_str("compiling")
            stopped = _compiled_ahead(judge, batch, compilers)
            judge.store.add(*stopped.values())
            for number, job in batch.items():
                bar.set_postfix_str(ascii(job.task.name[:32])[1:-1])
                held[number] = result = stopped.get(number) or judge.judge(*job)
                judge.store.add(result)
                with bar.external_write_mode():
                    tell(result)
                bar.update()
    results = {n: result for share in ranks.gathered(held) for n, result in share.items()}
    if ranks.own == 0 and ranks.size > 1:
        judge.store.add(*results.values())
    return [results[number] for number in range(len(jobs))]
