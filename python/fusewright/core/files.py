"""Writes a command's output files."""

import glob
import os
from pathlib import Path

from fusewright.core.task_files import TaskError


def check_writable(path: Path, source: Path) -> None:
    """Refuses before the work is done what would fail after it, or lose the source."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise TaskError(f"cannot write {path}: it must be a file in a folder that can be written")
    if path.exists() and path.samefile(source):
        raise TaskError(f"writing {path} would replace the task")


def _remove_orphans(path: Path) -> None:
    """The drafts of writers that were killed."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        writer = draft.suffixes[-2][1:]
        if writer.isdecimal() and not Path("/proc", writer).exists():
            draft.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes) -> None:
    """A reader finds the old file or the new one, whatever happens."""
    _remove_orphans(path)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
