"""Cuts a failure's message down to the lines that say what is wrong."""

from __future__ import annotations

import re
import traceback

_MOST_LINES, _MOST_PRINTED_LINES = 24, 10
_MOST_LINE_LENGTH = 300
_DIAGNOSTIC = re.compile(r"\berror( #[\w-]+)?\s*:|undefined (reference|symbol)|Assertion .* failed")
# A compiler follows its error with the line of source, and a mark under the place.
_QUOTED = re.compile(r"\s")
_NOISE = re.compile(
    r"Search for `cuda|CUDA kernel errors might|For debugging consider|Compile with `TORCH_USE"
    r"|No CUDA runtime is found|gpuGetDeviceCount|\s*$"
)
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without what a terminal would act on."""
    return _ESCAPES.sub("", text).encode(errors="replace").decode()


def describe(error: BaseException, file_name: str) -> str:
    """The exception, then the last places in the candidate's file that it came through."""
    lines = [f"{type(error).__name__}: {error}".removeprefix("TaskError: ")]
    if error.__cause__ and "Error building extension" not in lines[0]:
        lines.append(f"{type(error.__cause__).__name__}: {error.__cause__}")
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if f.filename.endswith(file_name)
    ]
    return "\n".join(lines + [f"at {file_name}:{f.lineno}: {f.line}" for f in frames[-3:]])


def _diagnostics(lines: list[str]) -> list[str]:
    found: dict[str, list[str]] = {}
    for number, line in enumerate(lines):
        if _DIAGNOSTIC.search(line):
            quoted = [text for text in lines[number + 1 : number + 3] if _QUOTED.match(text)]
            found.setdefault(line, [line, *quoted])
    return [line for group in found.values() for line in group]


def last_lines(output: str) -> str:
    lines = [line for line in printable(output).splitlines() if not _NOISE.match(line)]
    return "\n".join(line[:_MOST_LINE_LENGTH] for line in lines[-_MOST_PRINTED_LINES:])


def useful_lines(cause: str, output: str) -> str:
    """`output` is what the process printed, where a verbose build leaves its errors."""
    said, printed = (
        [line for line in printable(text).splitlines() if not _NOISE.match(line)]
        for text in (cause, output)
    )
    if said and "Error building extension" in said[0]:
        first = said[0].partition(": [")[0]
        lines = [first, *(_diagnostics(said[1:] + printed) or (said[1:] + printed)[-8:])]
    elif said and said[0].startswith("it "):
        lines = said + (_diagnostics(printed) or printed[-4:])
    else:
        lines = said + _diagnostics(printed)[:4]
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES - 5], "...", *lines[-4:]]
    return "\n".join(line[:_MOST_LINE_LENGTH] for line in lines)
