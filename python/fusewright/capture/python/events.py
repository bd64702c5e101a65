"""Has the interpreter announce each function that starts on this thread, and each instruction."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from fusewright import _native
from fusewright.capture.python.bytecode import analyse
from fusewright.core.errors import UncapturableError

# Takes a frame, and says whether its instructions are wanted.
OnStart = Callable[[FrameType], bool]
# Takes a frame that was wanted, before its instruction at an offset runs.
OnInstruction = Callable[[FrameType, int], None]

if sys.version_info >= (3, 12):
    _monitoring, _TOOLS = sys.monitoring, range(6)

    def with_events(
        on_start: OnStart, on_instruction: OnInstruction, run: Callable[[], Any]
    ) -> Any:
        tool = next((tool for tool in reversed(_TOOLS) if _monitoring.get_tool(tool) is None), None)
        if tool is None:
            raise UncapturableError("other tools take all of sys.monitoring", "stop one of them")
        thread, kinds = threading.get_ident(), _monitoring.events
        watched: dict[int, tuple[CodeType, dict[int, Any]]] = {}

        def started(code: CodeType, _offset: int) -> None:
            is_wanted = threading.get_ident() == thread and on_start(sys._getframe(1))
            if is_wanted and id(code) not in watched:
                watched[id(code)] = code, analyse(code).sites
                _monitoring.set_local_events(tool, code, kinds.INSTRUCTION)

        def stepped(code: CodeType, offset: int) -> Any:
            if offset not in watched[id(code)][1]:
                return _monitoring.DISABLE
            if threading.get_ident() == thread and (frame := sys._getframe(1)).f_trace_opcodes:
                on_instruction(frame, offset)
            return None

        _monitoring.use_tool_id(tool, "fusewright")
        try:
            _monitoring.register_callback(tool, kinds.PY_START, started)
            _monitoring.register_callback(tool, kinds.INSTRUCTION, stepped)
            _monitoring.set_events(tool, kinds.PY_START)
            return run()
        finally:
            _monitoring.set_events(tool, 0)
            for code, _ in watched.values():
                _monitoring.set_local_events(tool, code, 0)
            for kind in (kinds.PY_START, kinds.INSTRUCTION):
                _monitoring.register_callback(tool, kind, None)
            _monitoring.free_tool_id(tool)

else:

    def with_events(
        on_start: OnStart, on_instruction: OnInstruction, run: Callable[[], Any]
    ) -> Any:
        def started(frame: FrameType) -> None:
            # A generator is announced each time that it is resumed.
            if not frame.f_trace_opcodes:
                on_start(frame)

        return _native.traced((started, lambda frame: on_instruction(frame, frame.f_lasti)), run)
