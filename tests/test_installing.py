"""The installed C library with its examples, and the Python package from an sdist and from git."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
import torch

import fusewright
from fusewright.core import task_files
from running_plans import with_blas
from support import ROOT

pytestmark = [pytest.mark.xdist_group("installing"), pytest.mark.slow]
# Without optimisation the library builds in a third of the time.
QUICKLY = {"SKBUILD_CMAKE_BUILD_TYPE": "Debug", "CMAKE_BUILD_PARALLEL_LEVEL": "4", "CFLAGS": "-g0"}


def run(*command, folder=None, **environment):
    options = {"cwd": folder, "env": with_blas() | QUICKLY | environment, "text": True}
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installed tree, with the examples built against it. `make test-c` shares the build."""
    folder, build = tmp_path_factory.mktemp("prefix"), ROOT / "build/c-sanitize-OFF"
    run("cmake", "-S", ROOT, "-B", build, "-DCMAKE_BUILD_TYPE=Debug")
    run("cmake", "--build", build, "--target", "fusewright", "fusewright_static", "fusewright-run")
    run("cmake", "--install", build, "--prefix", folder)
    run(
        "cmake",
        "-S",
        ROOT / "examples/c",
        "-B",
        folder / "examples",
        f"-DCMAKE_PREFIX_PATH={folder}",
    )
    run("cmake", "--build", folder / "examples")
    return folder


def printed(prefix, example, *arguments):
    lines = run(prefix / "examples" / example, *arguments).splitlines()
    return {name: float(number) for name, number in map(str.split, lines)}


def filled(number, *shape):
    """As examples/c/example.h fills a port."""
    places = torch.arange(torch.Size(shape).numel()).view(shape)
    return (((places * places + 7 * number) % 101) / 500 - 0.1).double()


def task_on_filled(name, *shapes):
    model = task_files.Definition(ROOT / f"tasks/{name}.py", {}).model(torch.device("cpu")).double()
    for number, parameter in enumerate(model.parameters(), len(shapes)):
        parameter.copy_(filled(number, *parameter.shape))
    return model(*(filled(number, *shape) for number, shape in enumerate(shapes)))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("logsumexp", [(4, 10, 32)]),
        ("voxel_head", [(2, 3, 16, 32, 32)]),
        ("contraction", [(2, 2, 512, 256), (256, 768)]),
    ],
)
def test_the_examples_give_what_their_tasks_do(prefix, name, shapes):
    [square] = printed(prefix, name).values()
    assert square == pytest.approx(task_on_filled(name, *shapes).square().mean().item(), rel=1e-5)


def test_the_cvae_example(prefix):
    _, rebuilt, divergence = task_on_filled("cvae", (128, 256), (128, 10))
    squares = printed(prefix, "cvae")
    assert squares["divergence"] == pytest.approx(divergence.item() ** 2, rel=1e-4)
    assert squares["reconstruction"] == pytest.approx(rebuilt.item() ** 2, rel=0.2)


def test_the_metropolis_example(prefix, device):
    found = printed(prefix, "metropolis", device.type)
    assert 0.15 < found["acceptance"] < 0.5
    for number, (mean, deviation) in enumerate([(-1, 0.5), (0, 1), (1, 1), (2, 2)]):
        assert found[f"mean{number}"] == pytest.approx(mean, abs=0.04 * deviation)
        assert found[f"variance{number}"] == pytest.approx(deviation**2, rel=0.06)


def test_the_saved_plan_example(prefix):
    weight, bias = torch.arange(24.0).view(3, 8).double() / 16 - 0.5, torch.tensor([1, 0, -1])
    expected = (filled(0, 5, 8) @ weight.T + bias).logsumexp(1).square().mean().item()
    found = printed(prefix, "saved_plan", ROOT / "tests/saved/plan-1.fw", 5)
    assert found == {"output": pytest.approx(expected, rel=1e-5)}


def check_decoding(prefix, model, inputs, plan):
    fusewright.export(model, inputs, plan)
    tokens = [5, 299, 17]
    for place in range(10):
        logits = model(torch.tensor([[tokens[place]]]), torch.tensor([place]))
        tokens += [int(logits.argmax())] * (place >= 2)
    command = [prefix / "examples/decode", plan, "8", *map(str, tokens[:3])]
    decoded = subprocess.check_output(command, text=True, env=with_blas())
    assert list(map(int, decoded.split())) == tokens[3:]


def test_the_decoding_example(prefix, plan):
    sizes = {"vocabulary": 300, "width": 64, "hidden": 96, "heads": 4, "kv_heads": 2, "depth": 2}
    sizes |= {"capacity": 16, "position": 3}
    task = task_files.load(ROOT / "bench/models/decoder.py", torch.device("cpu"), sizes)
    check_decoding(prefix, task.model, task.inputs, plan)


class Rolling(torch.nn.Embedding):
    def forward(self, ids, place):
        logits = place - super().forward(ids) @ self.weight.T
        self.weight.copy_(self.weight.roll(1, 0))
        return logits


def test_a_product_reads_the_weights_that_the_last_run_left(prefix, plan):
    check_decoding(prefix, Rolling(300, 2000), (torch.tensor([[0]]), torch.tensor([0])), plan)


def test_only_fw_symbols_are_exported(prefix):
    for library, option in (
        ("libfusewright.so", "--dynamic"),
        ("libfusewright.a", "--extern-only"),
    ):
        listed = run("nm", option, "--defined-only", next(prefix.rglob(library))).splitlines()
        names = [line.split()[2] for line in listed if len(line.split()) == 3]
        assert "fw_model_run" in names
        assert [name for name in names if not name.startswith("fw_")] == []
        assert ("fw_plan_create" in names) == library.endswith(".a")


@pytest.mark.parametrize("language", [["cc", "-std=c11"], ["c++", "-std=c++11", "-xc++"]])
def test_pkg_config_builds_c_and_cpp(prefix, language, tmp_path):
    if not (shutil.which("pkg-config") and shutil.which(language[0])):
        pytest.skip(f"needs pkg-config and {language[0]}")
    folder = next(prefix.rglob("pkgconfig"))
    flags = run("pkg-config", "--cflags", "--libs", "fusewright", PKG_CONFIG_PATH=str(folder))
    source, strict = ROOT / "examples/c/saved_plan.c", ["-Wall", "-Wextra", "-pedantic", "-Werror"]
    run(*language, *strict, source, "-o", tmp_path / "program", *flags.split())
    arguments = tmp_path / "program", ROOT / "tests/saved/plan-1.fw", 5
    assert run(*arguments, LD_LIBRARY_PATH=str(folder.parent)).startswith("output")


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    code = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", code, folder, folder=ROOT)
    return next(folder.glob("*.tar.gz"))


def runs_from_outside_the_checkout(source, folder):
    """The checkout's editable install is hidden, by leaving out the path files that find it."""
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-build-isolation",
        "--no-deps",
        "--no-index",
    ]
    run(*pip, "--no-compile", "--target", folder / "site", source)
    paths = [
        str(folder / "site"),
        *(path for path in sys.path if not path.startswith(f"{ROOT}/python")),
    ]
    command = [sys.executable, "-S", "-m", "fusewright", "run", "--device", "cpu", "--json"]
    task = folder / "site/fusewright/tasks/logsumexp.py"
    assert json.loads(run(*command, task, folder=folder, PYTHONPATH=os.pathsep.join(paths)))[
        "correct"
    ]
    assert "usage" in run(folder / "site/bin/fusewright-run", "--help")


def test_a_wheel_from_the_sdist(sdist, tmp_path):
    pip = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "--no-index"]
    run(*pip, "--no-cache-dir", "--wheel-dir", tmp_path, sdist)
    [wheel] = tmp_path.glob("fusewright-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        wanted = {
            "py.typed",
            "_native.pyi",
            "judge/site/templates/board.js",
            "tasks/cpu_sizes.toml",
        }
        assert {f"fusewright/{name}" for name in wanted} <= set(archive.namelist())
    runs_from_outside_the_checkout(wheel, tmp_path)


def test_installing_from_git(sdist, tmp_path, monkeypatch):
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "Debug")
    if not shutil.which("git"):
        pytest.skip("needs git")
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path, filter="data")
    [tree] = tmp_path.iterdir()
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a", "commit", "-m", "a"],
    ):
        run("git", *command, folder=tree)
    runs_from_outside_the_checkout(f"git+file://{tree}", tmp_path)
