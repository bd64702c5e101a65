"""`fusewright search`: a model writes kernels until its budget is spent.

The database is the only state, so a search goes on from the attempts that its experiment has.
"""

from __future__ import annotations

import dataclasses
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from fusewright.agents import prompts
from fusewright.agents.endpoint import (
    Answer,
    Endpoint,
    Message,
    OutOfTimeError,
    TooLongError,
    estimated_tokens,
)
from fusewright.agents.workbench import Reply, Workbench
from fusewright.core import task_files
from fusewright.core.task_files import TaskError
from fusewright.exporting.candidate import export
from fusewright.judge import hardware, reports
from fusewright.judge.entries import OURS, Candidate, Origin, TaskFile
from fusewright.judge.results import Result
from fusewright.judge.store import ranking

_MOST_TURNS = 6
_MOST_SHOWN = 3
_FEWEST_REPLY_TOKENS = 16
_LEAST_ROOM = 500
_TRANSCRIPT = "transcript.json"


@dataclass
class Budget:
    attempts: int
    tokens: int
    seconds: float
    reply_tokens: int
    # For earlier kernels and their profiles, in one request.
    characters: int


class _OutOfTokensError(Exception):
    pass


class Search:
    def __init__(
        self,
        bench: Workbench,
        task: TaskFile,
        endpoint: Endpoint,
        budget: Budget,
        tell: Callable[[str], None],
    ) -> None:
        self._bench, self._task, self._endpoint, self._tell = bench, task, endpoint, tell
        self._budget, self._room, self._store = budget, budget.characters, bench.judge.store
        self._origin, self._ours = bench.origin, list[str]()
        tools = (
            bench.compile_kernel,
            bench.run_correctness,
            bench.profile_kernel,
            bench.submit_kernel,
        )
        self._tools: dict[str, Callable[..., Reply]] = {tool.__name__: tool for tool in tools}
        self._descriptions = list(map(prompts.tool_description, tools))
        bench.on_submit = self._attach
        # Each transcript has the running totals.
        records = [
            self._store.files(result.id).get(_TRANSCRIPT) for result in self._attempts()[-1:]
        ]
        spent = json.loads(records[0]) if records and records[0] else {}
        self._tokens, self._start = (
            spent.get("tokens", 0),
            time.monotonic() - spent.get("seconds", 0),
        )
        self._messages: list[Message] = []

    def _results(self) -> list[Result]:
        contest, experiment = self._bench.contest(self._task), self._origin.experiment
        return [r for r in (contest.attempts if contest else ()) if r.experiment == experiment]

    def _attempts(self) -> list[Result]:
        return [result for result in self._results() if result.candidate != OURS]

    def _attach(self, result: Result) -> None:
        spent = {"tokens": self._tokens, "seconds": time.monotonic() - self._start}
        result.files[_TRANSCRIPT] = json.dumps(spent | {"messages": self._messages}, indent=1)

    def baseline(self) -> Result:
        """Fusewright's own result, which is the experiment's first."""
        known = [r for r in self._results() if r.candidate == OURS and r.status != "not_judged"]
        if known:
            return known[-1]
        self._tell("judging Fusewright's kernels")
        ours = Candidate.read(OURS, Origin(experiment=self._origin.experiment))
        result = self._bench.judge.judge(self._task, ours)
        if result.status == "not_judged":
            raise TaskError(f"{self._task.name} cannot be judged: {result.message}")
        self._store.add(result)
        return result

    def _shown(self, result: Result) -> prompts.Shown:
        files = self._store.files(result.id)
        if result.candidate != OURS:
            return prompts.Shown(result, files, [files.get("candidate.py", "")])
        if not self._ours:
            try:
                self._ours = list(
                    export(self._task.path, self._bench.judge.device, self._task.settings)[:2]
                )
            except TaskError:
                self._ours = [""]
        return prompts.Shown(result, files, self._ours)

    def _leaders(self) -> list[Result]:
        [contest] = ranking.contests(self._results())
        return [standing.result for standing in contest.standings if standing.rank]

    def _opening(self) -> list[Message]:
        best, last = self._leaders()[:_MOST_SHOWN], self._attempts()[-1:]
        device, task = self._bench.judge.device, self._task
        text = prompts.request(
            task_files.source_with(task.path, task.settings),
            hardware.specifications(device),
            list(map(self._shown, best)),
            self._shown(last[0]) if last and last[0] not in best else None,
            self._room,
        )
        system = prompts.SYSTEM.format(means=prompts.MEANS[device.type])
        return [{"role": "system", "content": system}, {"role": "user", "content": text}]

    def _ask(self) -> Answer:
        budget = self._budget
        left = budget.tokens - self._tokens - estimated_tokens([self._messages, self._descriptions])
        if left < _FEWEST_REPLY_TOKENS:
            raise _OutOfTokensError
        most, deadline = min(left, budget.reply_tokens), self._start + budget.seconds
        answer = self._endpoint.ask(self._messages, self._descriptions, most, deadline)
        self._tokens += answer.tokens
        self._messages.append(answer.message)
        return answer

    def _call(self, tool: str, arguments: str, name: str) -> Reply:
        try:
            code = json.loads(arguments)["kernel_code"]
        except (ValueError, TypeError, KeyError, RecursionError):
            code = None
        if tool not in self._tools or not isinstance(code, str):
            usage = f"call one of {', '.join(self._tools)} with a string kernel_code, in JSON"
            return {"ok": False, "tool": tool, "summary": usage}
        self._draft = code
        return self._tools[tool](code, **({"name": name} if tool == "submit_kernel" else {}))

    def _converse(self, name: str) -> bool:
        """Returns whether a kernel was submitted."""
        for _ in range(_MOST_TURNS):
            answer = self._ask()
            calls = answer.calls
            if answer.is_cut_off:
                # Half a call would make some endpoints refuse the rest of the conversation.
                calls, self._messages[-1] = [], {"role": "assistant", "content": answer.text}
            for number, tool, arguments in calls:
                reply = self._call(tool, arguments, name)
                if tool == "submit_kernel" and "id" in reply:
                    return True
                content = json.dumps(reply)
                self._messages.append({"role": "tool", "tool_call_id": number, "content": content})
            if calls:
                continue
            code = prompts.code_in(answer.text)
            if code and (not answer.is_cut_off or "ModelNew" in code):
                self._draft = code
                return False
            self._messages[-1]["content"] = answer.text or "(nothing)"
            nudge = prompts.CUT_OFF if answer.is_cut_off else prompts.EMPTY
            self._messages.append({"role": "user", "content": nudge})
        return False

    def _finish(self, name: str) -> None:
        """Submits the last code that the model wrote. An attempt with none counts too."""
        if self._draft and "id" in self._bench.submit_kernel(self._draft, name=name):
            return
        result = self._bench.judge.blank(
            self._task, Candidate(name, "python", b"", self._bench.origin)
        )
        result.status, result.message = (
            "compile_error",
            "the replies held no code that could be taken",
        )
        self._attach(result)
        self._store.add(result)

    def _attempt(self, number: int) -> None:
        """The parent is the fastest kernel that the model is shown."""
        parent, name = next((result.id for result in self._leaders()), None), f"attempt {number}"
        self._bench.origin = dataclasses.replace(self._origin, parent=parent, sample_id=number)
        self._draft, self._messages, is_submitted = "", self._opening(), False
        opening = len(self._messages)
        try:
            is_submitted = self._converse(name)
        except TooLongError:
            if len(self._messages) == opening and self._room < _LEAST_ROOM:
                raise
            self._room //= 2
            self._budget.reply_tokens = max(
                self._budget.reply_tokens * 3 // 4, _FEWEST_REPLY_TOKENS
            )
        finally:
            # Tokens that were spent are recorded, whatever ended the attempt.
            if not is_submitted and len(self._messages) > opening and not _is_interrupted():
                self._finish(name)
                is_submitted = True
        if is_submitted:
            result = self._attempts()[-1]
            why = f": {result.message.splitlines()[0]}" if result.message else ""
            self._tell(f"{name}: {reports.headline(result)}{why}")

    def run(self) -> str:
        """Returns which budget ended it."""
        self._tell(f"{OURS}: {reports.headline(self.baseline())}")
        try:
            while (done := len(self._attempts())) < self._budget.attempts:
                self._attempt(done + 1)
        except OutOfTimeError:
            return "time"
        except _OutOfTokensError:
            return "tokens"
        return "attempts"

    def winner(self) -> Result | None:
        """The fastest attempt, if it beats the baseline by more than noise. That is Fusewright's
        result, or eager's where it has none."""
        baseline = self.baseline()
        best = next((result for result in self._leaders() if result.candidate != OURS), None)
        if best and baseline.correctness:
            return None if ranking.are_tied(best, baseline) else best
        return best if best and (best.speedup or 0) > 1 + ranking.LEAST_NOISE else None


def _is_interrupted() -> bool:
    return isinstance(sys.exception(), KeyboardInterrupt)
