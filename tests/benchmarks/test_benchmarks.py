import subprocess
import sys
from pathlib import Path

_IMPORT_ALL = (
    "from benchmarks.__main__ import PARTS; import importlib, benchmarks.devices\n"
    "print(all(callable(importlib.import_module(f'benchmarks.{name}').report) for name in PARTS))"
)


def test_every_part_can_be_imported():
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", _IMPORT_ALL], cwd=root).strip() == b"True"
