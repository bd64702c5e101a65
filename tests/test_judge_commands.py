"""`fusewright judge` and `sweep`, and the results database."""

import json
import math
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fusewright.cli.main import main
from fusewright.judge.store.database import Store, StoreError
from fusewright.judge.timing import baselines, stopwatch
from judging import candidate_source, made_up, task_source
from support import ROOT, run_two_ranks

QUICK = ["--device", "cpu", "--no-compile"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    return str(path)


def test_judge_prints_and_stores_each_result(tmp_path, capsys, monkeypatch):
    # However busy the machine is, the first baseline is kept.
    monkeypatch.setattr(stopwatch, "_MOST_WAITING", math.inf)
    monkeypatch.setattr(baselines, "_MOST_DRIFT", math.inf)
    task = write(tmp_path / "level2/7_it's; é.py", task_source("print('noise')\nreturn x.tanh()"))
    right = write(tmp_path / "right.py", candidate_source("x.view(rows, 64).tanh()"))
    broken = write(tmp_path / "broken.py", "def")
    origin = ["--author", "a'); --", "--model", "m", "--temperature", "0.5", "--parent", "p"]
    assert main(["judge", task, broken, right, "--json", "--set", "rows=3", *origin, *QUICK]) == 1
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["compiled"], first["correctness"], first["runtime"]) == (False, False, -1)
    assert (second["level"], second["problem_id"], second["settings"]) == (2, 7, {"rows": 3})
    assert {"mean", "std", "min", "max", "num_trials"} < second["runtime_stats"].keys()
    assert second["runtime"] == pytest.approx(second["times_us"]["call"]["median"] / 1000)
    store = Store(tmp_path / "fusewright.db")
    assert [result.as_json() for result in store.results()] == [first, second]
    assert (second["author"], second["temperature"]) == ("a'); --", 0.5)
    assert "x.view(rows, 64)" in store.files(second["id"])["candidate.py"]

    seed = str(second["seed"])
    assert main(["judge", task, right, "--set", "rows=3", "--profile", "--seed", seed, *QUICK]) == 0
    assert "right.py on 7_it's; é" in capsys.readouterr().out
    third = store.results()[-1]
    assert (third.eager_runtime, third.error) == (
        second["eager_runtime"],
        pytest.approx(second["error"], 0.5),
    )
    assert "aten::tanh" in store.files(third.id)["profile.txt"]
    assert json.loads(store.files(third.id)["trace.json"])["traceEvents"]


def test_a_measurement_can_be_replaced_once(tmp_path):
    first, second = Store(tmp_path / "one.db"), Store(tmp_path / "one.db")
    values = iter(range(9))
    asked = (first, False), (second, False), (second, True), (second, True), (first, False)
    assert [s.cached("key", values.__next__, anew=anew) for s, anew in asked] == [0, 0, 1, 1, 1]


@pytest.mark.slow
def test_torch_compile_is_a_baseline(tmp_path, capsys):
    """A product goes to the library, which spares Inductor most of its compiling."""
    task = write(tmp_path / "task.py", task_source("x @ x.T"))
    assert main(["judge", task, "fusewright", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["compile_speedup"] == result["compile_runtime"] / result["runtime"]


def test_bad_arguments_are_named(tmp_path, capsys):
    task = write(tmp_path / "task.py", task_source("x"))
    write(tmp_path / "huge.py", "#" * (1 << 20))
    write(tmp_path / "run/level_1_problem_9_sample_0_kernel.py", "")
    for arguments, said in (
        (["judge", task, "absent.py"], "cannot read absent.py"),
        (["judge", task, "kernel.txt"], "not a .py file, a .cu file or the word fusewright"),
        (["judge", task, "huge.py"], "over the limit of 1,048,576 bytes"),
        (["judge", task, "fusewright", "--set", "height=1"], "no task has a module-level height"),
        (["judge", task, "fusewright", "--db", task], "file is not a database"),
        (["sweep", "run"], "give its tasks with --tasks"),
        (["sweep", "run", "--tasks", "."], "no problem 9 of level 1"),
        (["sweep", ".", "--levels", "4"], "nothing in . has those levels"),
        (["board"], "there is no fusewright.db"),
    ):
        assert main(arguments) == 2
        assert said in capsys.readouterr().err


def test_concurrent_writers_lose_nothing(tmp_path):
    def add(writer):
        for number in range(10):
            Store(tmp_path / "shared.db").add(made_up(f"{writer}.{number}", 1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, range(6)))
    assert len({result.candidate for result in Store(tmp_path / "shared.db").results()}) == 60


def test_other_databases_are_refused_and_left_alone(tmp_path):
    Store(tmp_path / "newer.db")
    for name, statement, said in (
        ("newer.db", "PRAGMA user_version = 2", "version 2, which needs a newer Fusewright"),
        ("other.db", "CREATE TABLE results (x)", "not a database of Fusewright's"),
    ):
        database = sqlite3.connect(tmp_path / name, isolation_level=None)
        database.execute(statement)
        database.close()
        before = (tmp_path / name).read_bytes()
        with pytest.raises(StoreError, match=said):
            Store(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_a_database_of_version_1_opens_whole(tmp_path, capsys):
    database = sqlite3.connect(tmp_path / "old.db")
    database.executescript((ROOT / "tests/saved/results-1.sql").read_text())
    rows = [json.loads(fields) for (fields,) in database.execute("SELECT fields FROM results")]
    database.close()
    store = Store(tmp_path / "old.db")
    for result, row in zip(store.results(), rows, strict=True):
        assert result.as_json().items() >= row.items()
    assert "x.exp().sum(0).log()" in store.files(rows[1]["id"])["candidate.py"]
    assert (
        main(["board", "--db", "old.db", "--html", "site"])
        == main(["board", "--db", "old.db"])
        == 0
    )
    assert "logsumexp_unstable.py" in capsys.readouterr().out


@pytest.fixture
def run_folder(tmp_path):
    """Problem 3 has no sample. The last one waits for as long as a file is there."""
    for number, forward in enumerate(("x.tanh()", "x.relu()", "x.exp()"), 1):
        write(tmp_path / f"checkout/KernelBench/level1/{number}_Name.py", task_source(forward))
    hold = tmp_path / "hold"
    waits = f"""
        while os.path.exists({str(hold)!r}):
            open({str(hold)!r}, "a").write(f"{{os.getpid()}} ")
            time.sleep(0.1)
    """
    sources = {
        (1, 0): "def",
        (1, 1): candidate_source("x.tanh()"),
        (2, 0): candidate_source("x + 0", waits),
    }
    for (problem, sample), source in sources.items():
        write(tmp_path / f"run/level_1_problem_{problem}_sample_{sample}_kernel.py", source)
    return ["sweep", "run", "--tasks", "checkout", *QUICK]


def check_run(tmp_path):
    written = json.loads((tmp_path / "run/eval_results.json").read_text())
    found = {
        problem: [(each["sample_id"], each["compiled"], each["correctness"]) for each in samples]
        for problem, samples in written.items()
    }
    assert found == {"1": [(0, False, False), (1, True, True)], "2": [(0, True, False)]}
    assert len(Store(tmp_path / "fusewright.db").results()) == 3


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_a_killed_sweep_goes_on(run_folder, tmp_path, capsys):
    hold = tmp_path / "hold"
    hold.touch()
    run_folder.append("--no-sandbox")
    with subprocess.Popen([sys.executable, "-m", "fusewright", *run_folder]) as process:
        try:
            wait_for(hold.read_text)
        finally:
            process.kill()
    wait_for(lambda: not psutil.pid_exists(int(hold.read_text().split()[0])))
    hold.unlink()
    assert main([*run_folder, "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["problem_id"] == 2
    assert ["1", "3", "1", "33%"] in [line.split()[:4] for line in printed.err.splitlines()]
    check_run(tmp_path)


@pytest.mark.slow
def test_two_ranks_share_a_sweep(run_folder, tmp_path, capfd):
    run_two_ranks("-m", "fusewright", *run_folder)
    check_run(tmp_path)
    printed = capfd.readouterr()
    assert printed.out.count("fast_p is") == 1
    assert "rank 0: 100%" in printed.err
    assert "rank 1: 100%" in printed.err


def test_a_folder_of_tasks_is_for_fusewright(tmp_path, capsys):
    write(tmp_path / "tasks/good.py", task_source("x.softmax(1)"))
    write(tmp_path / "tasks/bad.py", task_source("x @ x"))
    write(tmp_path / "tasks/helper.py", "")
    assert main(["sweep", "tasks", "--set", "rows=5", *QUICK]) == 1
    assert "Kernels: 1 not judged, 1 correct." in capsys.readouterr().out
    written = json.loads((tmp_path / "eval_results.json").read_text())
    assert {name: each["correctness"] for name, [each] in written.items()} == {
        "bad": False,
        "good": True,
    }


@pytest.mark.gpu
def test_ranks_share_a_gpu_and_time_tf32_where_it_matters(tmp_path):
    write(tmp_path / "tasks/product.py", task_source("x @ x", "torch.rand(4096, 4096)"))
    write(tmp_path / "tasks/pointwise.py", task_source("x.tanh() + 1"))
    run_two_ranks("-m", "fusewright", "sweep", "tasks", "--device", "cuda:0", "--compile-tf32")
    results = {result.task: result for result in Store(tmp_path / "fusewright.db").results()}
    assert [result.status for result in results.values()] == ["correct"] * 2
    product, pointwise = (results[name].baseline_times_us for name in ("product", "pointwise"))
    assert pointwise["compile_tf32"] == pointwise["compile"]
    assert product["compile_tf32"] != product["compile"]
    assert results["product"].compile_tf32_runtime > 0
