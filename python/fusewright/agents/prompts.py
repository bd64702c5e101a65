"""What the search shows a model, and how it reads code from a reply."""

from __future__ import annotations

import inspect
import json
import re
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

from fusewright.agents.workbench import profiles
from fusewright.judge import reports
from fusewright.judge.results import Result

SYSTEM = """\
You write fast kernels for PyTorch models. Write a whole Python module that defines ModelNew, with \
the same constructor, parameters and forward arguments as the task's Model. {means} It must be as \
accurate as PyTorch, for any values of the inputs and parameters, and leave its inputs unchanged.
Either call submit_kernel with the module, after other tools if you like, or reply with it in one \
fenced code block."""
MEANS = {
    "cuda": "Use CUDA through torch.utils.cpp_extension.load_inline, or Triton.",
    "cpu": "There is no GPU: use C++ through torch.utils.cpp_extension.load_inline, or PyTorch.",
}
EMPTY = "Your reply held no code. Reply with the whole module in one fenced code block."
CUT_OFF = (
    "Your reply was cut off at the token limit. Reply with a shorter module, and no discussion."
)
_BLOCK = re.compile(r"^[ \t]*(`{3,}|~{3,})[^\n`]*\n(.*?)^[ \t]*\1[ \t]*\r?$", re.M | re.S)


class Shown(NamedTuple):
    result: Result
    files: dict[str, str]
    # The whole source, and then anything shorter that will do.
    sources: list[str]


def tool_description(tool: Callable[..., Any]) -> dict[str, Any]:
    code = {"kernel_code": {"type": "string", "description": "The whole module"}}
    function = {
        "name": tool.__name__,
        "description": " ".join((inspect.getdoc(tool) or "").split()),
    }
    parameters = {"type": "object", "properties": code, "required": ["kernel_code"]}
    return {"type": "function", "function": function | {"parameters": parameters}}


def code_in(text: str) -> str | None:
    """The last closed block that defines ModelNew, or else the last one."""
    answer = text.rpartition("</think>")[2]
    blocks = [textwrap.dedent(found[2]) for found in _BLOCK.finditer(answer) if found[2].strip()]
    return next(reversed([block for block in blocks if "ModelNew" in block] or blocks), None)


def _fenced(code: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
    return f"{fence}python\n{code.strip()}\n{fence}"


def _section(title: str, shown: Shown, room: int) -> str:
    """The verdict always; then the source and the profiles, as far as they fit."""
    result = shown.result
    parts = [f"## {title}: {reports.headline(result)}", "\n".join(reports.details(result))]
    fitting = [source for source in shown.sources if source and len(source) <= room]
    if fitting:
        parts += [] if fitting[0] == shown.sources[0] else ["Its kernels are too long to show."]
        parts.append(_fenced(fitting[0]))
    for name, profile in profiles(shown.files).items():
        if len(profile) + sum(map(len, parts)) <= room:
            parts.append(f"Its {name}:\n{profile}")
    return "\n".join(parts)


def request(
    task: str, device: dict[str, Any], best: list[Shown], last: Shown | None, room: int
) -> str:
    """`room` is in characters, for all but the task."""
    titled = [
        (f"Correct kernel {n}, {shown.result.candidate}", shown) for n, shown in enumerate(best, 1)
    ]
    titled += [("Your last attempt", last)] if last else []
    parts = [f"## Task\n{_fenced(task)}", f"## Device\n{json.dumps(device)}"]
    for number, (title, shown) in enumerate(titled):
        parts.append(_section(title, shown, room if number + 1 == len(titled) else room * 2 // 3))
        room -= len(parts[-1])
    return "\n\n".join([*parts, "Write a correct ModelNew that is faster than all of these."])
