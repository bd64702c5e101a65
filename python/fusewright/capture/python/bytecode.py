"""Where in a function's bytecode the observer must look, and how deep the stack is there.

This file alone knows how Python's versions spell their instructions. One that it does not know
stops the capture when it runs.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# These touch nothing but the frame and objects that they make, or run Python code that is observed.
_HARMLESS = (
    *("BUILD_", "CALL_INTRINSIC_1", "CHECK_EG_MATCH", "CHECK_EXC_MATCH", "CLEANUP_THROW", "COPY"),
    *("DELETE_FAST", "END_FOR", "END_SEND", "FOR_ITER", "IS_OP", "JUMP_BACKWARD", "JUMP_FORWARD"),
    *("KW_NAMES", "LIST_APPEND", "LIST_TO_TUPLE", "LOAD_ASSERTION_ERROR", "LOAD_BUILD_CLASS"),
    *("LOAD_CLOSURE", "LOAD_COMMON_CONSTANT", "LOAD_CONST", "LOAD_FAST", "LOAD_SMALL_INT"),
    *("LOAD_SPECIAL", "MAKE_CELL", "MAP_ADD", "MATCH_MAPPING", "MATCH_SEQUENCE", "NOP"),
    *("NOT_TAKEN", "POP_", "PUSH_", "RAISE_VARARGS", "RERAISE", "RESUME", "RETURN_", "SEND"),
    *("SET_ADD", "SET_FUNCTION_ATTRIBUTE", "STORE_FAST", "SWAP"),
)
# Each instruction's handler in instructions.py, and how many operands that takes from the stack.
_HANDLERS = {
    name: (handler, operands)
    for handler, operands, names in (
        ("load_attribute", 1, "LOAD_ATTR LOAD_METHOD IMPORT_FROM"),
        ("load_super_attribute", 3, "LOAD_SUPER_ATTR"),
        ("store_attribute", 2, "STORE_ATTR"),
        ("delete_attribute", 1, "DELETE_ATTR"),
        ("load_global", 0, "LOAD_GLOBAL"),
        ("store_global", 1, "STORE_GLOBAL"),
        ("load_cell", 0, "LOAD_DEREF"),
        ("store_cell", 1, "STORE_DEREF"),
        ("load_item", 2, "BINARY_SUBSCR"),
        ("store_item", 3, "STORE_SUBSCR"),
        ("delete_item", 2, "DELETE_SUBSCR"),
        ("load_slice", 3, "BINARY_SLICE"),
        ("store_slice", 4, "STORE_SLICE"),
        ("contains", 2, "CONTAINS_OP"),
        ("compute", 1, "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT FORMAT_SIMPLE CONVERT_VALUE"),
        ("compute", 2, "BINARY_OP COMPARE_OP FORMAT_WITH_SPEC MATCH_KEYS"),
        ("hand_over", 1, "YIELD_VALUE"),
        ("iterate", 1, "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX GET_LEN"),
        ("iterate", 1, "LIST_EXTEND SET_UPDATE DICT_UPDATE DICT_MERGE"),
        ("test", 1, "TO_BOOL UNARY_NOT JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP"),
        ("match_class", 3, "MATCH_CLASS"),
        ("enter", 1, "BEFORE_WITH"),
        ("leave", 4 if sys.version_info < (3, 14) else 5, "WITH_EXCEPT_START"),
        ("import_module", 2, "IMPORT_NAME"),
        ("make_function", 1, "MAKE_FUNCTION"),
    )
    for name in names.split()
}
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACK")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# From Python 3.13 on, a call's empty slot or receiver lies above the callee, not below it.
CALLEE_IS_LOWEST = sys.version_info >= (3, 13)


class Site(NamedTuple):
    handler: str
    # The frame's slots that hold the operands.
    start: int
    stop: int
    detail: Any


class Tried(NamedTuple):
    """The offsets at which `except` clauses await an error."""

    offsets: range
    # The global names of the classes that they catch. None stands for any other way to give one.
    classes: set[str | None]


class Analysis(NamedTuple):
    # By offset.
    sites: dict[int, Site]
    tried: list[Tried]
    # The slots of the variables that the function's closure holds.
    free_slots: range


def _depths(steps: list[dis.Instruction], entries: list[Any]) -> dict[int, int]:
    """The stack's depth before each instruction that can run."""
    positions = {step.offset: position for position, step in enumerate(steps)}
    pending = [(0, 0), *((entry.target, entry.depth + 1 + entry.lasti) for entry in entries)]
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        for position in range(positions[offset], len(steps)):
            step = steps[position]
            if step.offset in depths:
                break
            depths[step.offset] = depth
            if step.opcode in _JUMPS:
                effect = dis.stack_effect(step.opcode, step.arg, jump=True)
                pending.append((step.argval, depth + effect))
            if step.opname.startswith(_ENDS):
                break
            # A generator is resumed with a value on its stack, which not every version counts.
            is_start = step.opname == "RETURN_GENERATOR"
            depth += 1 if is_start else dis.stack_effect(step.opcode, step.arg, jump=False)
    return depths


def _handling(step: dis.Instruction, keywords: tuple[str, ...]) -> tuple[str, int, Any] | None:
    """The handler, the count of its operands, and what else it needs to know."""
    name, count = step.opname, step.arg or 0
    # In Python 3.11, PRECALL finds the operands as CALL does later.
    if name == ("PRECALL" if sys.version_info < (3, 12) else "CALL"):
        return "call", count + 2, keywords
    if name == "CALL":
        return None
    if name == "CALL_KW":
        return "call", count + 3, None
    if name == "CALL_FUNCTION_EX":
        return "call_unpacked", 4 if sys.version_info >= (3, 14) else 3 + (count & 1), None
    if name == "FORMAT_VALUE":
        return "compute", 1 + (count >> 2 & 1), None
    if name == "BINARY_OP" and step.argrepr == "[]":
        return "load_item", 2, None
    if name == "BINARY_OP" and step.argrepr.endswith("="):
        return "compute_in_place", 2, step.argrepr
    if name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE")):
        return "test", 1, None
    if name in _HANDLERS:
        return *_HANDLERS[name], count if name.endswith("DEREF") else step.argval
    return None if name.startswith(_HARMLESS) else ("refuse", 0, name)


def _tried(steps: list[dis.Instruction], entries: list[Any]) -> list[Tried]:
    positions = {step.offset: position for position, step in enumerate(steps)}

    def clauses(position: int) -> Iterator[str | None]:
        """Those of one `try`, each of which jumps to the next if it does not match."""
        if steps[position].opname == "POP_TOP":
            yield None
        loads = list(itertools.takewhile(_is_load, steps[position:]))
        if steps[position + len(loads)].opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
            for step in loads:
                if step.opname != "BUILD_TUPLE":
                    yield step.argval if step.opname == "LOAD_GLOBAL" else None
            jump = next(step for step in steps[position + len(loads) :] if step.opcode in _JUMPS)
            yield from clauses(positions[jump.argval])

    def caught(target: int, seen: frozenset[int]) -> Iterator[str | None]:
        """An error that is not caught goes on to the entry that covers the handler's own steps."""
        if steps[positions[target]].opname == "PUSH_EXC_INFO":
            yield from clauses(positions[target] + 1)
        for outer in entries:
            if outer.start <= target < outer.end and outer.target not in seen:
                yield from caught(outer.target, seen | {target})

    found = (Tried(range(e.start, e.end), set(caught(e.target, frozenset()))) for e in entries)
    return [tried for tried in found if tried.classes]


def _is_load(step: dis.Instruction) -> bool:
    return step.opname.startswith(("LOAD_", "BUILD_TUPLE", "EXTENDED_ARG"))


@functools.lru_cache(4096)
def analyse(code: CodeType) -> Analysis:
    bytecode: Any = dis.Bytecode(code)
    steps, entries = list(bytecode), bytecode.exception_entries
    depths = _depths(steps, entries)
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    sites: dict[int, Site] = {}
    keywords: tuple[str, ...] = ()
    # An instruction with a long argument is announced at its first prefix.
    prefix = None
    for step in steps:
        if step.opname == "EXTENDED_ARG":
            prefix = step.offset if prefix is None else prefix
            continue
        if step.offset in depths and (handling := _handling(step, keywords)):
            handler, operands, detail = handling
            top = variables + depths[step.offset]
            sites[step.offset if prefix is None else prefix] = Site(
                handler, top - operands, top, detail
            )
        keywords = code.co_consts[step.arg] if step.opname == "KW_NAMES" else ()
        prefix = None
    free_slots = range(variables - len(code.co_freevars), variables)
    return Analysis(sites, _tried(steps, entries), free_slots)
