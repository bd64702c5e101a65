"""Runs the conformance cases in processes that may crash, and prints mismatches and counts."""

import argparse
import collections
import fnmatch
import multiprocessing
import os
import random
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from conformance import cases
from conformance.comparing import EXCUSES
from conformance.running import run_unit, start_worker
from fusewright.core.tables import table

_thread = threading.local()


def parse():
    parser = argparse.ArgumentParser("conformance", description=__doc__)
    parser.add_argument(
        "entries", nargs="*", default=["*"], help="names or patterns of ops and modules"
    )
    parser.add_argument("--device", default="cuda" if cases.torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtypes", nargs="+", default=cases.DTYPES, choices=cases.DTYPES)
    kinds = cases.OP_KINDS + cases.MODULE_KINDS
    usual = [kind for kind in kinds if kind not in cases.EXTREME_KINDS]
    parser.add_argument("--kinds", nargs="+", default=usual, choices=kinds)
    parser.add_argument("--limit", type=int, help="the most cases for an entry, dtype and kind")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no case after")
    parser.add_argument("--seed", type=int, default=0, help="chooses the cases, and their order")
    parser.add_argument("--skip", type=int, default=0, help="sets that an earlier run got through")
    parser.add_argument("--sets", type=int, help="the most sets of an entry, dtype and kind")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    return parser.parse_args()


def in_a_worker(unit, options, deadline):
    if time.monotonic() > deadline:
        return unit, None
    if not hasattr(_thread, "worker"):
        _thread.worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_worker)
    try:
        return unit, _thread.worker.submit(
            run_unit, unit, options.device, options.limit, options.seed, True
        ).result()
    except BrokenProcessPool:
        del _thread.worker
        return unit, [("a case", "the process crashed or hung", False)]
    except Exception as error:
        # After a device assertion the process can use the GPU no more.
        _thread.worker.shutdown()
        del _thread.worker
        return unit, [("a case", f"it could not be compared: {error!r:.200}", False)]


def main():
    options, counts, is_whole = parse(), collections.defaultdict(collections.Counter), {}
    units = [
        unit
        for unit in cases.units()
        if unit.dtype in options.dtypes and unit.kind in options.kinds
        if any(fnmatch.fnmatch(unit.entry, pattern) for pattern in options.entries)
    ]
    random.Random(options.seed).shuffle(units)
    units = units[options.skip :][: options.sets]
    deadline, unreached = time.monotonic() + 60 * options.minutes, 0
    with ThreadPoolExecutor(options.jobs) as threads:
        for unit, verdicts in threads.map(lambda unit: in_a_worker(unit, options, deadline), units):
            unreached += verdicts is None
            for label, fault, whole in verdicts or ():
                kind = fault and (fault if fault in EXCUSES else "mismatches")
                for row in (unit.kind, "all"):
                    counts[row].update(
                        ["cases", kind, {True: "fused whole", None: "errors"}.get(whole)]
                    )
                if unit[1:] == ("float32", "samples") and whole is not None:
                    is_whole[unit.entry] = is_whole.get(unit.entry, True) and whole
                if fault:
                    print(*unit, f"{label}: {fault}", flush=True)
    columns = ["cases", "fused whole", "errors", *EXCUSES, "mismatches"]
    rows = [
        [row, *(str(counts[row][column]) for column in columns)] for row in (*options.kinds, "all")
    ]
    print(table([[options.device, *columns], *rows]))
    print(
        f"{sum(is_whole.values())} of {len(is_whole)} float32 ops fuse whole in every sample run."
    )
    print(
        f"{len(units) - unreached} of {len(units)} sets of an entry, a dtype and a kind were run."
    )
    return bool(counts["all"]["mismatches"])


if __name__ == "__main__":
    sys.exit(main())
