"""`fusewright serve`, through the SDK's own client."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

from fusewright.judge.store.database import Store
from judging import candidate_source, task_source

mcp = pytest.importorskip("mcp")

NOISY_TASK = "import os\nos.write(1, b'noise')\n" + task_source("x.softmax(1)")
WRONG = candidate_source("print('noise')\nreturn x.exp() / x.exp().sum(1, True)")


async def look_at_problems(call, folder):
    assert (await call("list_problems"))["problems"] == ["level1/1_Softmax", "level2/1_Other"]
    assert "fetch_problem first" in (await call("compile_kernel", kernel_code=""))["summary"]
    for outside in ("../secret", str(folder / "secret.py"), "level1/../../secret"):
        assert not (await call("fetch_problem", problem=outside))["ok"]
    fetched = await call("fetch_problem", problem="1_Softmax")
    assert fetched["source"] == NOISY_TASK
    assert fetched["device"]["last_cache_bytes"] > 0


async def try_bad_kernels(call, folder):
    assert "over the limit" in (await call("submit_kernel", kernel_code="#" * (1 << 21)))["summary"]
    counted = f"open({folder.name!r}, 'a').write('.')\nimport absent"
    for tool in ("compile_kernel", "compile_kernel", "run_correctness"):
        reply = await call(tool, kernel_code=counted)
        assert (reply["ok"], reply["compiled"]) == (False, False)
        assert "No module named 'absent'" in reply["summary"]
    builds = Path(os.environ["FUSEWRIGHT_CACHE"]).glob(f"candidates/*/home/{folder.name}")
    assert [log.read_text() for log in builds] == ["."]
    assert (
        "signal 6"
        in (await call("run_correctness", kernel_code=candidate_source("os.abort()")))["summary"]
    )
    assert (await call("compile_kernel", kernel_code=WRONG))["ok"]
    reply = await call("run_correctness", kernel_code=WRONG)
    assert "with inputs scaled by 128" in reply["summary"]
    assert (await call("leaderboard"))["kernels"] == []
    submitted = await call("submit_kernel", kernel_code=WRONG)
    assert not submitted["ok"]
    assert submitted["failing_input"]["seed"] != reply["failing_input"]["seed"]


async def submit_fusewrights(call):
    code = (await call("fuse_problem"))["kernel_code"]
    assert "Self CPU" in (await call("profile_kernel", kernel_code=code))["profile"]
    await call("fetch_problem", problem="level2/1_Other")
    reply = await call("submit_kernel", kernel_code=code, problem="1_Softmax", name="ours")
    assert (reply["ok"], reply["rank"]) == (True, 1), reply["summary"]
    assert reply["speedup"] == reply["eager_runtime"] / reply["runtime"]
    board = (await call("leaderboard", problem="1_Softmax"))["kernels"]
    assert [(row["candidate"], row["rank"]) for row in board] == [("ours", 1), ("kernel", None)]


def served(folder, options, converse):
    for name, source in (
        ("tasks/level1/1_Softmax.py", NOISY_TASK),
        ("tasks/level2/1_Other.py", task_source("x")),
        ("secret.py", task_source("x")),
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    arguments = ["-m", "fusewright", "serve", "--tasks", "tasks", "--no-compile", *options]
    server = mcp.StdioServerParameters(
        command=sys.executable, args=arguments, cwd=folder, env=dict(os.environ)
    )

    async def run():
        async with mcp.Client(server) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                reply = json.loads(result.content[0].text)
                assert reply == result.structured_content
                assert (reply["tool"], type(reply["ok"]), type(reply["summary"])) == (
                    tool,
                    bool,
                    str,
                )
                return reply

            await converse(client, call)

    asyncio.run(run())


@pytest.mark.slow
def test_a_session_of_every_tool(tmp_path, device):
    async def converse(client, call):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert len(tools) == 8
        assert tools["submit_kernel"].input_schema["required"] == ["kernel_code"]
        await look_at_problems(call, tmp_path)
        await try_bad_kernels(call, tmp_path)
        await submit_fusewrights(call)

    served(tmp_path, ["--device", device.type, "--model", "a model"], converse)
    assert [r.model for r in Store(tmp_path / "fusewright.db").results()] == ["a model"] * 2


@pytest.mark.slow
def test_a_hang_does_not_disturb_the_protocol(tmp_path):
    async def converse(client, call):
        hanging = {"kernel_code": "while True: print(end='')", "problem": "1_Other"}
        hung, tools = await asyncio.gather(call("compile_kernel", **hanging), client.list_tools())
        assert "it ran over the limit of 1 s" in hung["summary"]
        assert tools.tools
        assert (await call("list_problems", level=2))["problems"] == ["level2/1_Other"]

    served(tmp_path, ["--device", "cpu", "--timeout", "1"], converse)
