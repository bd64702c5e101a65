"""Makes a virtual environment that sees this Python's packages, and installs those still missing.

Usage: environment.py FOLDER PACKAGE...
"""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

OLDEST_PYTHON = (3, 11)
OLDEST = {"torch": (2, 11), "scikit-build-core": (0, 10)}
VERSION_OF = "import importlib.metadata as m, sys; print(m.version(sys.argv[1]))"


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout.strip() if done.returncode == 0 else ""


def create(folder):
    """A path file, since --system-site-packages misses the packages of a virtual environment."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    own = output(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
    outer = [*site.getsitepackages(), *([site.getusersitepackages()] * bool(site.ENABLE_USER_SITE))]
    lines = [f"import site; site.addsitedir({path!r})\n" for path in outer if path != own]
    Path(own, "outer.pth").write_text("".join(lines), encoding="utf-8")
    if not output(python, "-m", "pip", "--version") and not output(python, "-m", "ensurepip"):
        shutil.rmtree(folder)
        sys.exit("pip is missing: on Debian or Ubuntu, install python3-venv and python3-dev")


def is_installed(python, package):
    if package == "cmake" and shutil.which("cmake"):
        return True
    version = output(python, "-c", VERSION_OF, package)
    if not version or package not in OLDEST:
        return bool(version)
    return tuple(map(int, version.split(".")[:2])) >= OLDEST[package]


def main(folder, packages):
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("Fusewright needs Python 3.11 or newer: try `make PYTHON=python3.11`")
    python = folder / "bin" / "python"
    if not python.exists():
        create(folder)
    missing = [
        f"{name}>={'.'.join(map(str, OLDEST[name]))}" if name in OLDEST else name
        for name in packages
        if not is_installed(python, name)
    ]
    if missing:
        sys.exit(subprocess.call([python, "-m", "pip", "install", *missing]))


main(Path(sys.argv[1]).absolute(), sys.argv[2:])
