"""`fusewright serve`: the tools as an MCP server on stdio."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult, TextContent

from fusewright import __version__
from fusewright.agents.workbench import Reply, Workbench

_INSTRUCTIONS = """\
Write a faster kernel for a PyTorch model. Choose a problem with list_problems and fetch_problem.
fuse_problem gives a compiler's kernels to start from. Then compile_kernel, run_correctness and
submit_kernel each take a whole module that defines ModelNew. A build can take over a minute."""


def _as_result(tool: Callable[..., Reply]) -> Callable[..., Any]:
    @functools.wraps(tool)
    def call(**arguments: Any) -> CallToolResult:
        reply = tool(**arguments)
        text = TextContent(type="text", text=json.dumps(reply))
        return CallToolResult(content=[text], structured_content=reply)

    return call


def serve(workbench: Workbench) -> None:
    """The SDK keeps the protocol on a descriptor of its own, and sends other output to stderr."""
    server = MCPServer(
        "fusewright", instructions=_INSTRUCTIONS, version=__version__, log_level="WARNING"
    )
    for tool in workbench.tools:
        server.add_tool(_as_result(tool), description=inspect.getdoc(tool), structured_output=False)
    server.run("stdio")
