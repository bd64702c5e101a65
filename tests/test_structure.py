"""Neither the Python packages nor the folders of C import each other in a circle."""

import collections
import graphlib
import re

from support import ROOT


def in_order(edges):
    """Raises CycleError, which names the circle."""
    needs = collections.defaultdict(set)
    for user, used in edges:
        needs[user] |= {used} - {user}
    return list(graphlib.TopologicalSorter(needs).static_order())


def imports():
    """Pairs of modules, as paths within the package. Imports of types alone are left out."""
    package = ROOT / "python/fusewright"
    modules = {path.relative_to(package).with_suffix("").parts for path in package.rglob("*.py")}
    for module in modules:
        text = package.joinpath(*module).with_suffix(".py").read_text()
        for source, names in re.findall(r"(?m)^from fusewright\.?(\S*) import (\([^)]*|.*)", text):
            path = tuple(filter(None, source.split(".")))
            for name in re.findall(r"(\w+)(?: as \w+)?", names):
                found = [(*path, name), (*path, name, "__init__"), path, (*path, "__init__")]
                used = next(each for each in found if each in modules)
                if used != ("__init__",):
                    yield module, used


def test_python_modules():
    order = in_order(imports())
    assert order.index(("core", "errors")) < order.index(("wrappers",))


def test_python_packages():
    order = in_order((user[0], used[0]) for user, used in imports())
    assert order.index("ops") < order.index("capture") < order.index("runtime")


def test_the_judges_packages():
    pairs = [pair for pair in imports() if all(len(x) == 3 and x[0] == "judge" for x in pair)]
    order = in_order((user[1], used[1]) for user, used in pairs)
    assert order.index("worker") < order.index("checks") < order.index("timing")


def test_c_folders():
    order = in_order(
        (path.relative_to(ROOT / "src").parts[0], folder)
        for path in (ROOT / "src").rglob("*.[ch]")
        for folder in re.findall(r'#include "(\w+)/', path.read_text())
    )
    assert order.index("graph") < order.index("skeletons") < order.index("runtime")
