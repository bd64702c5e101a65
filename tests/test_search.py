"""`fusewright search`, against a scripted endpoint on loopback."""

import http.server
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from fusewright.agents.prompts import code_in
from fusewright.cli.main import main
from fusewright.judge.store.database import Store
from judging import candidate_source, task_source

pytest.importorskip("openai")

KEY = "sk-a-secret-of-the-test"
TASK = task_source("torch.diag(x) @ y", "torch.rand(900), torch.rand(900, 96)")
WRONG, RIGHT = candidate_source("x.abs()[:, None] * y"), candidate_source("x[:, None] * y")


def said(content, finish="stop", calls=None, **extra):
    message = {"role": "assistant", "content": content, "tool_calls": calls} | extra
    return 200, {
        "choices": [{"message": message, "finish_reason": finish}],
        "usage": {"total_tokens": 5000},
    }


def fenced(code):
    return said(f"Here it is.\n```python\n{code}```\nAnd so:\n```\npython it.py\n```")


def called(tool, arguments):
    function = {"name": tool, "arguments": arguments}
    return said(None, "tool_calls", [{"id": "1", "type": "function", "function": function}])


def failure(status, message):
    return status, {"error": {"message": message}}


class Scripted(http.server.BaseHTTPRequestHandler):
    """A step is a status and a body, or a function to call in place of any reply."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"key": self.headers["Authorization"]})
        step = self.server.script.pop(0) if self.server.script else failure(404, "past the script")
        if callable(step):
            step()
            return
        data = json.dumps(step[1]).encode()
        self.send_response(step[0])
        for name, value in (("Content-Type", "application/json"), ("Content-Length", len(data))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (tmp_path / "task.py").write_text(TASK)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.requests, url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.command = ["search", "task.py", "--model", "scripted", "--base-url", url]
        server.command += ["--device", "cpu", "--no-compile"]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_from_a_syntax_error_to_a_faster_kernel_across_a_kill(endpoint, tmp_path, capfd):
    spy = """
        seen = [open("/proc/self/environ").read(), *os.environ.values()]
        raise SystemExit(f"found {sum('a-secret-of' in text for text in seen)} keys")
    """
    endpoint.script = [
        failure(429, f"slow down, {KEY}"),
        fenced(f"class ModelNew(:  # {KEY}\n"),
        called("compile_kernel", json.dumps({"kernel_code": candidate_source("x", top=spy)})),
        called("run_correctness", '{"kernel_code": '),
        called("submit_kernel", json.dumps({"kernel_code": WRONG})),
        lambda: os.kill(process.pid, signal.SIGKILL),
        lambda: time.sleep(2),
        said(""),
        said("```python\nclass ModelNew", "length"),
        fenced(RIGHT),
    ]
    command = [*endpoint.command, "--attempts", "3", "--temperature", "0.7"]
    process = subprocess.Popen([sys.executable, "-m", "fusewright", *command])
    assert process.wait(timeout=240) == -9
    assert main([*command, "--reply-seconds", "1"]) == 0
    assert (tmp_path / "task_best.py").read_text() == RIGHT

    store = Store(tmp_path / "fusewright.db")
    ours, *attempts = store.results()
    assert [result.status for result in attempts] == ["compile_error", "wrong", "correct"]
    assert {(r.model, r.temperature, r.parent) for r in attempts} == {("scripted", 0.7, ours.id)}
    transcript = json.loads(store.files(attempts[1].id)["transcript.json"])
    replies = [
        message["content"] for message in transcript["messages"] if message["role"] == "tool"
    ]
    assert "found 0 keys" in replies[0]
    assert "with a string kernel_code" in replies[1]
    assert json.loads(store.files(attempts[2].id)["transcript.json"])["tokens"] == 35_000

    first, last = (json.dumps(endpoint.requests[n]["messages"]) for n in (0, -1))
    assert all(text in first for text in ("torch.diag(x) @ y", "class ModelNew(Model)", "aten::mm"))
    assert all(text in last for text in ("negated inputs", "held no code", "was cut off"))
    assert {request["key"] for request in endpoint.requests} == {f"Bearer {KEY}"}
    assert KEY not in str(capfd.readouterr())
    assert KEY.encode() not in (tmp_path / "fusewright.db").read_bytes()
    assert "OPENAI_API_KEY" not in os.environ


def test_budgets_and_an_endpoint_with_limits(endpoint, tmp_path, capsys):
    endpoint.script = [
        failure(400, "the request exceeds the available context size"),
        failure(400, "this model does not support tools"),
        failure(400, "use 'max_completion_tokens' instead"),
        (200, {"choices": []}),
        *[said("Let me think.")] * 6,
    ]
    assert main([*endpoint.command, "--tokens", "29000", "--shown", "4000"]) == 1
    printed = capsys.readouterr()
    assert "No attempt beat the baseline" in printed.out
    assert "The budget of tokens is spent" in printed.err
    last = endpoint.requests[-1]
    assert "tools" not in last
    assert last["max_completion_tokens"] < 8192
    assert not (tmp_path / "task_best.py").exists()
    assert "held no code" in Store(tmp_path / "fusewright.db").results()[1].message

    endpoint.script = [lambda: time.sleep(5)]
    assert main([*endpoint.command, "--minutes", "0.01"]) == 1
    assert "The budget of time is spent" in capsys.readouterr().err
    endpoint.script = [failure(401, "bad key")]
    assert main(endpoint.command) == 2
    assert "the endpoint refused the request" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("```\nx\n```", "x\n"),
        ("1. So:\r\n   ```py\r\n   ModelNew\r\n   ```\r\n", "ModelNew\r\n"),
        ("````python\nModelNew = '''\n```\n'''\n````", "ModelNew = '''\n```\n'''\n"),
        ("<think>\n```\nModelNew 1\n```\n</think>\n~~~\ny\n~~~", "y\n"),
        ("```python\nclass ModelNew", None),
    ],
)
def test_code_is_read_from_a_reply(reply, code):
    assert code_in(reply) == code


def test_an_endpoints_own_fields_go_back_and_a_passing_500_keeps_tools(endpoint):
    function = {"name": "compile_kernel", "arguments": json.dumps({"kernel_code": RIGHT})}
    signed = {"google": {"thought_signature": "abc"}}
    call = {"id": "1", "type": "function", "function": function, "extra_content": signed}
    endpoint.script = [
        *[failure(500, "the tool parser is restarting")] * 2,
        said(None, "tool_calls", [call], reasoning_content="So."),
        fenced(WRONG),
    ]
    assert main([*endpoint.command, "--attempts", "1"]) == 1
    assert ["tools" in request for request in endpoint.requests] == [True, True, False, True]
    turn = endpoint.requests[-1]["messages"][2]
    assert (turn["reasoning_content"], turn["tool_calls"]) == ("So.", [call])
