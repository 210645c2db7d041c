"""Rivals are installed apart, since they need other versions of fedmocha's own libraries."""

import subprocess
import sys
import venv

from benchmarks.data import ROOT


def python_with(name, *requirements):
    """The interpreter of the environment of that name, which is made when it is first needed."""
    folder = ROOT / ".venv-peers" / name
    python, installed = folder / "bin" / "python", folder / " ".join(requirements)
    if not installed.exists():
        print(f"Installing {installed.name} into {folder}", file=sys.stderr)
        venv.create(folder, clear=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        installed.touch()
    return python
