"""Takes a candidate through its stages: compile, correctness, timing and robustness."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import gc
import secrets
import sys
from collections.abc import Callable, Iterator

import torch

from fusewright.core.task_files import SEED, TaskError
from fusewright.judge import hardware, messages, workloads
from fusewright.judge.checks import dependence
from fusewright.judge.checks.examiner import Examiner, WrongError
from fusewright.judge.checks.loaded_task import LoadedTask
from fusewright.judge.entries import OURS, Candidate, Options, TaskFile
from fusewright.judge.results import Result
from fusewright.judge.store.database import Store
from fusewright.judge.timing.baselines import Baselines
from fusewright.judge.timing.device_sharing import SharedDevice, bytes_to_judge
from fusewright.judge.timing.stopwatch import Stopwatch, ranked
from fusewright.judge.worker import confinement, nsight
from fusewright.judge.worker.sandbox import CandidateError, Sandbox
from fusewright.judge.worker.session import Session

# Reading alone is faster than the copy that the floor is measured by.
_FLOOR_MARGIN = 0.6
_MOST_KERNEL_NAMES = 64


class Stage(enum.IntEnum):
    """How far to go. A profile is of a candidate that has passed, and is not timed."""

    COMPILE, CORRECTNESS, PROFILE, TIMING = range(4)


@dataclasses.dataclass
class _Case:
    task: TaskFile
    candidate: Candidate
    result: Result
    sandbox: Sandbox | None = None


class Judge:
    def __init__(
        self,
        device: torch.device,
        options: Options,
        store: Store,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if options.sandbox:
            confinement.require()
        options = dataclasses.replace(options, database=store.path)
        self.device, self.options, self.store = device, options, store
        self.hardware, self._versions = hardware.Hardware.of(device), hardware.versions()
        self._progress = progress
        # Set if other ranks may use the device.
        self.shared_device: SharedDevice | None = None
        self._prepared: tuple[LoadedTask, Baselines] | None = None

    def blank(self, task: TaskFile, candidate: Candidate) -> Result:
        """A result that says what is judged, and nothing more yet."""
        options = self.options
        return Result(
            task.name,
            candidate.name,
            level=task.level,
            problem_id=task.problem_id,
            settings=task.settings,
            task_digest=task.digest,
            candidate_digest=candidate.digest,
            **dataclasses.asdict(candidate.origin),
            hardware=self.hardware.name,
            card=self.hardware.card,
            versions=self._versions,
            admitted=options.precision,
            backward=options.backward,
            seed=secrets.randbits(32) if options.seed is None else options.seed,
            dtype=task.dtype,
            sandboxed=options.sandbox,
            files={"task.py": task.source_with_settings, candidate.file_name: candidate.source},
        )

    def _loaded_task(self, task: TaskFile) -> tuple[LoadedTask, Baselines]:
        if self._prepared is None or self._prepared[0].file != task:
            self._prepared = None
            self._progress("reading the task")
            loaded_task = LoadedTask(task, self.device)
            self._prepared = (
                loaded_task,
                Baselines(loaded_task, self.store, self.hardware.card, self.options),
            )
        return self._prepared

    def _session(self, case: _Case) -> Session:
        return Session(case.task, case.candidate, self.device, self.options)

    def _compile(self, case: _Case, session: Session) -> bool:
        """Returns whether the candidate can go on."""
        result = case.result
        try:
            session.compile()
        except CandidateError as error:
            result.status, result.message = "compile_error", str(error)
            return False
        result.compiled, result.compile_seconds = True, session.sandbox.last_seconds
        result.status = "not_run"
        if case.candidate.needs_gpu and self.device.type != "cuda":
            result.message = "it has GPU code, and was compiled but not run"
            if "triton" in case.candidate.source:
                result.notes.append(
                    "Triton compiles a kernel at its launch, so it was only imported"
                )
            return False
        return True

    def compile(self, task: TaskFile, candidate: Candidate) -> Result:
        """The first stage alone. Several threads may call this at once."""
        case = _Case(task, candidate, self.blank(task, candidate))
        # A task that fails is reported when the candidate is judged.
        with self._session(case) as session, contextlib.suppress(TaskError):
            self._compile(case, session)
        return case.result

    def _describe_task(self, loaded_task: LoadedTask, baselines: Baselines, result: Result) -> None:
        if loaded_task.ignores_inputs:
            result.notes.append(
                "the task's output does not change with its inputs, so it proves little"
            )
        if skipped := [name for name in baselines.refused if name not in loaded_task.robustness]:
            result.notes.append(f"the task raises or is not finite with {', '.join(skipped)}")
        if loaded_task.rows_at_once:
            result.notes.append(
                "the variants were compared at a reduced batch: the last "
                f"{loaded_task.rows_at_once} of {loaded_task.batch} rows"
            )

    def _survey(
        self, case: _Case, session: Session, loaded_task: LoadedTask, *, keep: bool
    ) -> None:
        result, on_gpu = case.result, self.device.type == "cuda"
        session.give([loaded_task.inputs(SEED)])
        found = session.ask("survey", keep)
        names = [str(name)[:200] for name in found["kernels"]]
        result.kernel_count = len(names) if on_gpu else None
        result.kernel_names = list(dict.fromkeys(names))[:_MOST_KERNEL_NAMES]
        result.only_pytorch, result.peak_bytes = (
            bool(found["only_pytorch"]),
            int(found["peak_bytes"]),
        )
        result.files |= {n: str(found["files"][n]) for n in ("trace.json", "profile.txt") if keep}
        if result.only_pytorch:
            result.notes.append("it only calls PyTorch or NVIDIA's libraries")
        if case.candidate.kind == OURS:
            result.fallbacks, result.files[case.candidate.file_name] = session.ask("explain")

    def _time(self, case: _Case, session: Session, examiner: Examiner) -> None:
        result, (loaded_task, _) = case.result, self._loaded_task(case.task)
        times = Stopwatch(loaded_task, session, result.seed, examiner.check_timed).time()
        result.times_us, result.runtime_stats = times.of, ranked(times.of, self.device.type)
        result.runtime = result.runtime_stats["median"]
        if times.misreported:
            result.notes.append("its own clock ran short, so the call time is by the judge's")

    def _set_beside_the_roofline(self, case: _Case) -> None:
        result, (roofline, floor) = case.result, self._loaded_task(case.task)[1].floors()
        cold = result.times_us["cold"]["median"] / 1e6
        busy = cold if self.device.type == "cuda" and cold else result.runtime / 1e3
        result.roofline_share, result.below_floor = roofline / busy, cold < _FLOOR_MARGIN * floor
        if result.below_floor:
            result.notes.append("it is faster than memory allows, so it cannot read all its data")

    def _set_beside_baselines(self, case: _Case) -> None:
        result, (_, baselines) = case.result, self._loaded_task(case.task)
        for kind in baselines.kinds:
            self._progress(f"timing {kind}")
            try:
                result.baseline_times_us[kind] = times = baselines.times(kind)
            except CandidateError as error:
                result.notes.append(f"the {kind} baseline failed: {str(error).splitlines()[0]}")
                continue
            runtime = ranked(times, self.device.type)["median"]
            if kind == "eager":
                result.eager_runtime, result.speedup = runtime, runtime / result.runtime
            elif kind == "compile":
                result.compile_runtime, result.compile_speedup = runtime, runtime / result.runtime
            elif kind == "compile_graph":
                result.compile_graph_runtime = runtime
                result.compile_graph_speedup = runtime / result.runtime
            else:
                result.compile_tf32_runtime = runtime
        if baselines.disturbed:
            result.unreliable = True
            result.notes.append(
                "the machine was busy while a baseline was timed, so the speed-ups do not rank"
            )
        self._set_beside_the_roofline(case)

    def _time_in_one_turn(self, case: _Case, session: Session, examiner: Examiner) -> None:
        """Any other candidate might disturb its peers, so those are timed once it has ended."""
        with self._alone():
            self._time(case, session, examiner)
            if case.candidate.kind == OURS:
                session.ask("release_all")
                self._set_beside_baselines(case)

    def _try_robustness(self, case: _Case, session: Session, examiner: Examiner) -> None:
        """A crash here is no part of the verdict, and the next trial gets a new process."""
        result, (loaded_task, _) = case.result, self._loaded_task(case.task)
        with contextlib.ExitStack() as sessions:

            def living() -> Session:
                nonlocal session
                if not session.sandbox.is_alive:
                    session = sessions.enter_context(self._session(case))
                    session.compile()
                    session.construct()
                return session

            for name in loaded_task.robustness:
                try:
                    result.robustness[name] = examiner.try_robustness(living(), name)
                except CandidateError as error:
                    result.robustness[name] = str(error).splitlines()[0]
            arguments = (
                dependence.other_arguments(loaded_task) if case.candidate.kind != OURS else {}
            )
            for name, (place, value, other) in arguments.items():
                with contextlib.suppress(CandidateError):
                    if examiner.try_argument(living(), place, other):
                        continue
                result.notes.append(
                    f"it is correct for {name}={value}, and would not be for {other:g}"
                )

    def _profile_kernels(self, case: _Case) -> None:
        self._progress("profiling with Nsight Compute")
        try:
            with Session(
                case.task, case.candidate, self.device, self.options, for_profiler=True
            ) as session:
                case.result.files["nsight.txt"] = session.profile_with_nsight()
        except CandidateError as error:
            case.result.notes.append(f"Nsight Compute failed: {str(error).splitlines()[0]}")

    def _run_stages(self, case: _Case, last: Stage) -> None:
        result, keep = case.result, self.options.profile or last == Stage.PROFILE
        with self._session(case) as session:
            case.sandbox = session.sandbox
            self._progress("compiling")
            if not self._compile(case, session) or last == Stage.COMPILE:
                return
            loaded_task, baselines = self._loaded_task(case.task)
            self._describe_task(loaded_task, baselines, result)
            examiner = Examiner(
                loaded_task, result, baselines.refused, any_order=case.candidate.kind != OURS
            )
            self._progress("checking against float64")
            examiner.examine(session, session.construct())
            if last == Stage.TIMING:
                self._progress("timing")
                baselines.peers.wait()
                self._time_in_one_turn(case, session, examiner)
            if last >= Stage.PROFILE:
                self._survey(case, session, loaded_task, keep=keep)
            self._try_robustness(case, session, examiner)
        if last == Stage.TIMING and case.candidate.kind != OURS:
            with self._alone():
                self._set_beside_baselines(case)
        if keep and self.device.type == "cuda" and nsight.is_installed():
            # A GPU has one set of counters.
            with self._alone():
                self._profile_kernels(case)
        result.status, result.correctness = "correct", True

    def _starting_peers(self, case: _Case, last: Stage) -> contextlib.AbstractContextManager[None]:
        """Only for Fusewright, since other candidates often get no further than their checks."""
        if case.candidate.kind != OURS or last != Stage.TIMING:
            return contextlib.nullcontext()
        return self._loaded_task(case.task)[1].starting_peers()

    def _alone(self) -> contextlib.AbstractContextManager[None]:
        return self.shared_device.alone() if self.shared_device else contextlib.nullcontext()

    def beside_other_ranks(self, task: TaskFile | None) -> contextlib.AbstractContextManager[None]:
        """Waits until the device has room for the task, and nothing is being timed on it."""
        if not self.shared_device:
            return contextlib.nullcontext()
        return self.shared_device.sharing(
            bytes_to_judge(task) / hardware.memory_bytes(self.device) if task else 0
        )

    @contextlib.contextmanager
    def _surroundings(self, task: TaskFile) -> Iterator[None]:
        on_device = torch.cuda.device(self.device if self.device.type == "cuda" else -1)
        # What a task prints must not land among the results.
        with (
            torch.no_grad(),
            on_device,
            contextlib.redirect_stdout(sys.stderr),
            self.beside_other_ranks(task),
        ):
            yield
            if self.device.type == "cuda":
                gc.collect()
                torch.cuda.empty_cache()

    def judge(
        self,
        task: TaskFile,
        candidate: Candidate,
        last: Stage = Stage.TIMING,
        seed: int | None = None,
    ) -> Result:
        """Whatever the task or the candidate does, this returns a result. It stores none."""
        case = _Case(task, candidate, result := self.blank(task, candidate))
        result.seed = result.seed if seed is None else seed
        if task.workloads:
            parts: list[Result] = []
            for each in task.each_workload():
                if all(part.correctness for part in parts):
                    parts.append(self.judge(each, candidate, last, result.seed))
            return workloads.merged(result, parts)
        with self._surroundings(task):
            try:
                with self._starting_peers(case, last):
                    self._run_stages(case, last)
            except WrongError:
                result.status = "wrong"
            except CandidateError as error:
                result.status, result.message = "run_error", str(error)
                if "Error building extension" in result.message:
                    result.status, result.compiled = "compile_error", False
            except Exception as error:
                cause = str(error) if isinstance(error, TaskError) else repr(error)
                result.status, result.message = "not_judged", messages.printable(cause)[:2000]
        if not result.correctness:
            result.runtime, result.runtime_stats, result.times_us = -1.0, {}, {}
        if case.sandbox and result.status in ("wrong", "run_error"):
            result.printed = messages.last_lines(case.sandbox.printed) or None
        return result
