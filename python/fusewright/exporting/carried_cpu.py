"""A candidate for a CPU carries a copy of what follows."""

import os
import platform
import subprocess
from pathlib import Path

from fusewright.exporting.carried import name_for


def built(source: str, attempts: list[list[str]]) -> str:
    """The kernels are C, and load_inline takes only C++. Each set of flags is tried in turn."""
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache/torch_extensions")
    library = folder / f"{name_for(source, (attempts, platform.node()))}.so"
    draft, errors = f"{library}.{os.getpid()}", ""
    folder.mkdir(parents=True, exist_ok=True)
    for flags in [] if library.exists() else attempts:
        command = ["cc", "-xc", "-", "-o", draft, *flags]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        errors = errors or done.stderr
        if done.returncode == 0:
            os.replace(draft, library)
            break
    if not library.exists():
        raise RuntimeError(f"Error building extension {library.stem!r}\n{errors}")
    return str(library)
