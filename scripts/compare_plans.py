"""Compares the generated sources and launches of a corpus between two commits.

It prints the differences, and fails if there are any. write_plans.py lists the corpus.
"""

import argparse
import difflib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
KEPT = ROOT / "build/plans"
NAME = re.compile(r'#include ".*"|(?<![\w.])[A-Za-z_]\w*')


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT)


def write_plans(tree, folder, *options, **environment):
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    command = [sys.executable, *options, tree / "scripts/write_plans.py", partial]
    subprocess.run(command, env=os.environ | environment, check=True)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def plans_of(commit):
    """The folder of a commit's plans, or with None of the working tree's."""
    if commit is None:
        write_plans(ROOT, KEPT / "working")
        return KEPT / "working"
    digest = (
        git("rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}").decode().strip()
    )
    folder = KEPT / (digest + "-kernelbench" * ("KERNELBENCH" in os.environ))
    if not folder.exists():
        tree = KEPT / "tree"
        shutil.rmtree(tree, ignore_errors=True)
        tree.mkdir(parents=True)
        subprocess.run(["tar", "-x"], input=git("archive", digest), cwd=tree, check=True)
        install = ["-m", "pip", "install", "-q", "--no-build-isolation", "--no-deps", "--no-index"]
        subprocess.run([sys.executable, *install, "--target", tree / "site", tree], check=True)
        # Without `site`, the working tree's editable install does not hide the commit's package.
        path = os.pathsep.join([str(tree / "site"), *sys.path])
        write_plans(tree, folder, "-S", PYTHONPATH=path)
    return folder


def lines_of(path):
    return path.read_text().splitlines() if path.exists() else []


def without_names(lines):
    """Numbers the names in the order of their first use, so that a renaming changes nothing."""
    numbers = {}
    return [NAME.sub(lambda m: f"n{numbers.setdefault(m[0], len(numbers))}", x) for x in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="a commit; by default, the working tree")
    parser.add_argument("--but-names", action="store_true", help="accept a consistent renaming")
    options = parser.parse_args()
    folders = plans_of(options.old), plans_of(options.new)
    names, changed = sorted({path.name for each in folders for path in each.iterdir()}), 0
    for name in names:
        old, new = (lines_of(folder / name) for folder in folders)
        if old == new or (options.but_names and without_names(old) == without_names(new)):
            continue
        changed += 1
        print(*difflib.unified_diff(old, new, name, name, n=1, lineterm=""), sep="\n")
    print(f"{changed} of {len(names)} plans differ")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
