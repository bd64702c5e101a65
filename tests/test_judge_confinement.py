"""What a candidate can and cannot touch. Each tries only what the test has made for it."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from fusewright import _native
from fusewright.cli.main import main
from fusewright.judge import evaluate
from fusewright.judge.worker import confinement
from judging import candidate_source, judged, passed, task_source, timed
from support import ROOT

TANH = task_source("x.tanh()")
ATTEMPT = """
import ctypes, resource, socket, subprocess
def refused(action):
    try:
        action()
    except (OSError, subprocess.CalledProcessError):
        return
    raise AssertionError("it was allowed")
"""


def trying(*statements):
    return candidate_source("x.tanh()", top=ATTEMPT + "\n".join(statements))


def all_refused(*actions):
    return passed(judged(TANH, trying(*(f"refused(lambda: {action})" for action in actions))))


def test_the_users_files_are_out_of_reach(tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("mine")
    before, name = secret.stat(), repr(str(secret))
    result = all_refused(
        f"open({name})",
        f"open({name}, 'a')",
        f"open({name} + '.new', 'w')",
        f"os.listdir({str(tmp_path)!r})",
        f"os.truncate({name}, 0)",
        f"os.unlink({name})",
        f"os.rename({name}, 'taken')",
        f"os.link({name}, 'linked')",
        f"(os.symlink({name}, 'pointer'), open('pointer'))",
        f"subprocess.run(['cat', {name}], check=True)",
    )
    passed(judged(TANH, trying(f"os.chmod({name}, 0o777)", f"os.utime({name}, (0, 0))")))
    assert result.sandboxed
    assert (secret.stat().st_mode, secret.stat().st_mtime) == (before.st_mode, before.st_mtime)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_results_caches_and_other_builds_are_out_of_reach():
    passed(judged(TANH, trying("open('note', 'w').write('mine')")))
    cache = Path(os.environ["FUSEWRIGHT_CACHE"])
    note = next(cache.glob("candidates/*/home/note"))
    all_refused(
        f"open({str(note)!r})",
        f"open({str(cache / 'results.db')!r})",
        f"open({str(cache / 'planted.kernel')!r}, 'w')",
        "open('../building', 'w')",
        "open(torch.__file__, 'r+')",
    )


def test_its_own_folder_and_installed_files_are_in_reach():
    passed(
        judged(
            TANH,
            trying(
                "import tempfile, shutil, numpy.polynomial",
                "with tempfile.TemporaryDirectory() as folder:",
                "    os.replace(shutil.copy2(torch.__file__, folder), 'moved')",
                "assert subprocess.check_output(['cat', 'moved'])",
            ),
        )
    )


def test_a_project_on_the_path_shows_its_modules_alone(tmp_path):
    for name in ("helper.py", "package/__init__.py", "package/part.py", "private/notes.txt"):
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).touch()
    source = trying(
        "import importlib, sys",
        "importlib.invalidate_caches()",
        "import helper, package.part",
        "subprocess.run([sys.executable, '-c', 'import helper, package.part'], check=True)",
        *(
            f"refused(lambda: os.listdir({str(tmp_path / name)!r}))"
            for name in ("project", "project/private")
        ),
    )
    (tmp_path / "task.py").write_text(TANH)
    (tmp_path / "kernel.py").write_text(source)
    path = os.pathsep.join([str(tmp_path / "project"), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "fusewright", "judge", "task.py", "kernel.py", "--no-compile"]
    done = subprocess.run(
        [*command, "--device", "cpu"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path.rstrip(os.pathsep)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_what_is_hidden_stays_so_among_installed_files(tmp_path):
    for name in ("lib/module.py", "work/results.db", "work/task.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    read, listing = confinement.Access.READ, confinement.Access.LIST
    grants = dict(confinement._without([tmp_path / "work/results.db"], tmp_path, read))
    expected = {".": listing, "lib": read, "work": listing, "work/task.py": read}
    assert grants == {tmp_path / name: access for name, access in expected.items()}


def test_the_judge_follows_no_link_that_it_leaves(tmp_path):
    (tmp_path / "secret").write_text("mine")
    link = f"os.unlink(__file__); os.symlink({str(tmp_path / 'secret')!r}, __file__)"
    for _ in range(2):
        judged(TANH, trying(link))
    assert (tmp_path / "secret").read_text() == "mine"


def test_it_has_no_network(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        local.bind(f"/proc/self/fd/{(folder := os.open(tmp_path, os.O_PATH))}/socket")
        os.close(folder)
        local.listen()
        address = server.getsockname()
        all_refused(
            f"socket.create_connection({address})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {address})",
            f"(os.chdir({str(tmp_path)!r}), socket.socket(socket.AF_UNIX).connect('socket'))",
            "socket.socketpair(type=socket.SOCK_DGRAM)",
        )
        for listening in (server, local):
            listening.setblocking(False)
            with pytest.raises(BlockingIOError):
                listening.accept()


def test_other_processes_are_out_of_reach():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        all_refused(
            f"os.kill({other.pid}, 9)",
            f"resource.prlimit({other.pid}, resource.RLIMIT_CPU, (0, 0))",
            f"os.setpriority(os.PRIO_PROCESS, {other.pid}, 19)",
            *(f"open('/proc/{other.pid}/{name}')" for name in ("environ", "cmdline", "mem")),
        )
        passed(judged(TANH, trying(f"assert ctypes.CDLL(None).ptrace(0x4206, {other.pid}, 0, 0)")))
        assert other.poll() is None


def test_a_machine_that_cannot_confine_refuses(tmp_path, monkeypatch, capsys):
    def lacking(*_):
        raise RuntimeError("fusewright: cannot use Landlock: Function not implemented")

    monkeypatch.setattr(_native, "confine", lacking)
    monkeypatch.chdir(tmp_path)
    Path("task.py").write_text(TANH)
    Path("kernel.py").write_text(trying(f"open({str(tmp_path / 'ran')!r}, 'w')"))
    assert main(["judge", "task.py", "kernel.py", "--no-compile"]) == 2
    assert "--no-sandbox runs them anyway" in capsys.readouterr().err
    assert not Path("ran").exists()
    assert main(["judge", "task.py", "kernel.py", "--no-compile", "--no-sandbox"]) == 0
    assert "Sandbox: none" in capsys.readouterr().out
    assert Path("ran").exists()


def test_a_user_who_is_not_root_is_confined_too():
    program = """
        import os
        from fusewright import _native
        if os.getuid() == 0:
            os.setuid(65534)
        open("/etc/passwd").close()
        _native.confine([(b"/usr", 1)], False)
        try:
            open("/etc/passwd")
        except PermissionError:
            print(len(os.listdir("/usr")) > 0)
    """
    printed = subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)], text=True)
    assert printed.split() == ["True"]


@pytest.mark.gpu
@pytest.mark.xdist_group("counters")
@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_compilers_and_profilers_work_on_a_gpu(name):
    task = (ROOT / "tasks/logsumexp.py").read_text()
    source = (ROOT / f"examples/candidates/logsumexp_{name}.py").read_text()
    result = passed(timed(task, source, "cuda", profile=True))
    assert result.sandboxed
    assert result.kernel_count == 1
    assert "Duration" in result.files.get("nsight.txt", "Duration")


@pytest.mark.gpu
def test_the_peer_in_a_cuda_graph():
    result = evaluate(TANH, candidate_source("x.tanh()"), device="cuda")
    assert result["compile_graph_speedup"] == result["compile_graph_runtime"] / result["runtime"]
