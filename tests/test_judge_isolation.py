"""Whatever a candidate does becomes a result."""

import psutil
import pytest

from judging import candidate_source, judged, passed, task_source

TANH = task_source("x.tanh()")


@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        ("def broken(:\n", "compile_error", "candidate.py is not valid Python"),
        ("x = 1\nif x = 2: pass", "compile_error", "line 2)\n    if x = 2: pass"),
        ("x = 1\0", "compile_error", "null bytes"),
        ("", "compile_error", "candidate.py does not define ModelNew"),
        ("import absent", "compile_error", "No module named 'absent'\nat candidate.py:1"),
        (candidate_source("x", "raise KeyError(3)"), "run_error", "KeyError: 3"),
        (candidate_source("x @ x"), "run_error", "at candidate.py:10: return x @ x"),
        (candidate_source("sys.exit(3)"), "run_error", "SystemExit: 3"),
        (candidate_source("os._exit(3)"), "run_error", "it exited with status 3"),
        (candidate_source("input()"), "run_error", "EOFError"),
        (
            candidate_source(
                "print('\\x1b[2Jso far')\nreturn ctypes.string_at(0)", top="import ctypes"
            ),
            "run_error",
            "it was killed by signal 11 (Segmentation fault)\nso far",
        ),
        (candidate_source("while 1: print('x' * 9999)\nreturn x"), "run_error", "limit of 16 MiB"),
        (
            candidate_source("sys._getframe(4).f_locals['channel'].send(b'{\\n')"),
            "run_error",
            "it wrote to the judge's channel",
        ),
    ],
    ids=lambda value: ascii(value)[1:13],
)
def test_failures_are_results(source, status, said):
    result = judged(TANH, source)
    assert (result.status, result.compiled) == (status, status == "run_error")
    assert said in result.message
    assert len(result.message) < 2000
    assert result.message in result.metadata.values()


def test_a_hang_ends_with_all_that_it_started():
    top = """
        import subprocess
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print(os.getpid(), child.pid)
        time.sleep(600)
    """
    result = judged(TANH, candidate_source("x", top=top), seconds=2)
    said, pids = result.message.splitlines()
    assert said == "it ran over the limit of 2 s"
    assert not any(psutil.pid_exists(int(pid)) for pid in pids.split())


def test_memory_is_limited():
    source = candidate_source("x", top="held = torch.ones(1 << 28)\ntime.sleep(60)")
    assert "over the limit of 0.75 GiB" in judged(TANH, source, memory_bytes=768 << 20).message


def test_secrets_are_not_in_its_environment(monkeypatch):
    from fusewright.judge.worker import sandbox

    monkeypatch.setenv("SOME_API_KEY", "hunter2")
    assert "SOME_API_KEY" not in sandbox._environment()
    top = """
        assert "PYTEST_VERSION" not in os.environ and os.environ["HOME"] == os.getcwd()
        assert b"PYTEST_VERSION" not in open("/proc/self/environ", "rb").read()
        print("noise")
    """
    passed(judged(TANH, candidate_source("x.tanh()", top=top)))


def test_a_task_that_fails_is_not_held_against_the_candidate():
    result = judged(task_source("x @ x"), candidate_source("x"))
    assert (result.status, result.compiled) == ("not_judged", True)
    assert "cannot be multiplied" in result.message
    result = judged("import absent", candidate_source("x"))
    assert (result.status, "the task fails to load" in result.message) == ("not_judged", True)


@pytest.mark.gpu
def test_an_illegal_access_and_then_a_right_kernel():
    top = """
        import triton, triton.language as tl
        @triton.jit
        def wild(x):
            tl.store(x + (1 << 40), 1.0)
    """
    result = judged(TANH, candidate_source("wild[(1,)](x)\nreturn x", top=top), "cuda")
    assert result.status == "run_error"
    assert "illegal memory access" in result.message
    passed(judged(TANH, candidate_source("x.tanh()"), "cuda"))
