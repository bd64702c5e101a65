"""Says which files a candidate may use. src/judge/confine.c holds it to that."""

from __future__ import annotations

import contextlib
import enum
import hashlib
import os
import shutil
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import fusewright
from fusewright import _native
from fusewright.core.task_files import TaskError

_SYSTEM = "bin sbin lib lib32 lib64 usr opt sys nix/store run/opengl-driver"
_SETTINGS = "ld.so.* passwd group nsswitch.conf localtime os-release nvidia python3* mime.types"
_PROCESS_FILES = "cpuinfo meminfo stat devices modules filesystems version driver sys/kernel sys/vm"
_DEVICES = "null zero full random urandom nvidia* dxg"
_SEARCH_PATHS = ("CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH")
_TOOLS = ("cc", "c++", "nvcc", "ncu", "ninja")
_TOOL_VARIABLES = ("CC", "CXX", "CUDAHOSTCXX", "FUSEWRIGHT_CC")


class Access(enum.IntEnum):
    """As in src/judge/confine.h."""

    LIST, READ, WRITE, OWN = range(4)


Grant = tuple[Path, Access]


class Cell(NamedTuple):
    """Absolute paths, as text so that they pass as JSON."""

    folder: str
    task_files: list[str]
    # Never readable, even where they lie among installed files.
    hidden: list[str]
    home: str
    for_profiler: bool = False


def require() -> None:
    try:
        _native.confine(None, False)
    except RuntimeError as error:
        cause = str(error).removeprefix("fusewright: ")
        raise TaskError(
            f"this machine cannot confine candidates ({cause}). --no-sandbox runs them anyway, "
            "with all your rights"
        ) from None


def _matching(folder: str, patterns: str) -> list[Path]:
    return [path for pattern in patterns.split() for path in Path(folder).glob(pattern)]


def _toolchain(home: Path) -> Iterator[Path]:
    for variable in _SEARCH_PATHS:
        yield from map(Path, filter(os.path.isabs, os.environ.get(variable, "").split(os.pathsep)))
    for tool in (*_TOOLS, *filter(None, map(os.environ.get, _TOOL_VARIABLES))):
        if found := shutil.which(tool):
            program = Path(found).resolve()
            # A tool's libraries are beside its `bin`, unless that is one of the user's own.
            prefix = program.parents[program.parent.name == "bin"]
            yield program if prefix == home / ".local" or home.is_relative_to(prefix) else prefix


def _is_importable(path: Path) -> bool:
    is_module = path.suffix in (".py", ".so", ".dist-info", ".egg-info")
    return is_module or os.path.exists(path / "__init__.py")


def _modules_in(folder: Path) -> list[Path]:
    return list(filter(_is_importable, folder.glob("*")))


def _python() -> Iterator[Grant]:
    """Of a folder on the path that is no installation, such as a project's, only the modules."""
    installed = [sys.prefix, sys.base_prefix, *site.getsitepackages(), site.getusersitepackages()]
    packages = [os.path.dirname(str(module.__file__)) for module in (fusewright, _native)]
    yield from ((Path(path), Access.READ) for path in (*installed, *packages))
    for entry in map(Path, filter(os.path.isabs, sys.path)):
        if entry.name.endswith("-packages") or any(map(entry.is_relative_to, installed)):
            yield entry, Access.READ
        elif entry.is_dir():
            yield entry, Access.LIST
            yield from ((path, Access.READ) for path in _modules_in(entry))


def _without(hidden: list[Path], path: Path, access: Access) -> Iterator[Grant]:
    """Landlock only allows. So a folder that holds something hidden is allowed entry by entry."""
    if any(map(path.is_relative_to, hidden)):
        return
    if access == Access.LIST or not any(each.is_relative_to(path) for each in hidden):
        yield path, access
        return
    yield path, Access.LIST
    for entry in path.iterdir():
        if not entry.is_symlink():
            yield from _without(hidden, entry, access)


def _grants(cell: Cell) -> Iterator[Grant]:
    home, hidden = Path(cell.home), [Path(path).resolve() for path in cell.hidden]
    shared = [*_matching("/", _SYSTEM), *_matching("/etc", _SETTINGS), *_toolchain(home)]
    for given, access in {*((path, Access.READ) for path in shared), *_python()}:
        path = given.resolve()
        if path.exists():
            # A home folder may lie under /opt or /usr.
            apart = [*hidden, home] if home.is_relative_to(path) else hidden
            yield from _without(apart if access == Access.READ else hidden, path, access)
    yield from ((path, Access.READ) for path in _matching("/proc", _PROCESS_FILES))
    yield from ((path, Access.WRITE) for path in _matching("/dev", _DEVICES))
    yield from ((Path(path), Access.READ) for path in cell.task_files)
    # CUDA names its threads, and the profiler starts the process that does so.
    yield Path("/proc" if cell.for_profiler else "/proc/self"), Access.WRITE
    yield from ((Path(path), Access.LIST) for path in ("/etc", "/dev"))
    yield Path(cell.folder), Access.OWN


def _can_list(folder: str) -> bool:
    try:
        os.scandir(folder).close()
    except PermissionError:
        return False
    return True


def _link_modules(modules: dict[str, list[Path]], folder: str) -> None:
    """Imports list each folder on the path. One that is closed gives way to a folder of links."""
    links = []
    for entry in (entry for entry in modules if not _can_list(entry)):
        own = Path(folder, "modules", hashlib.sha256(os.fsencode(entry)).hexdigest()[:16])
        own.mkdir(parents=True, exist_ok=True)
        for module in modules[entry]:
            with contextlib.suppress(FileExistsError):
                (own / module.name).symlink_to(module)
        sys.path[sys.path.index(entry)] = str(own)
        links.append(str(own))
    if links:
        given = filter(None, [os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join([*links, *given])


def enter(cell: Cell) -> None:
    """Confines this thread, and all that it starts."""
    folders = filter(os.path.isdir, filter(os.path.isabs, sys.path))
    modules = {entry: _modules_in(Path(entry)) for entry in folders}
    # The right to list a folder extends to all below it. So only the profiler has it, whose
    # process lists those folders to confine itself further, before it imports the candidate.
    grants = [
        (os.fsencode(path), int(access))
        for path, access in _grants(cell)
        if cell.for_profiler or access != Access.LIST
    ]
    _native.confine(grants, cell.for_profiler)
    _link_modules(modules, cell.folder)
