"""Peak memory and CPU time of training one device with very many rows, on Linux.

For other settings: python -m benchmarks.tall_device [--single] [--tuned]
"""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

COLUMNS = 100


def write_device(path: Path, rows: int, dtype: type) -> int:
    """Two classes that overlap, in columns of very different sizes."""
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, COLUMNS), dtype)
    y = np.sign(X @ np.full(COLUMNS, 0.1, dtype) + random.normal(0, 0.5, rows))
    X *= np.geomspace(0.01, 100, COLUMNS, dtype=dtype)
    np.savez(path, X=X, y=y, task=np.zeros(rows, np.int8))
    return int(X.nbytes)


def measure(folder: Path, rows: int, dtype: type, options: list[str]) -> str:
    # A child's peak memory starts from its parent's, so the parent never holds the rows.
    with ProcessPoolExecutor(1) as pool:
        size = pool.submit(write_device, folder / "rows.npz", rows, dtype).result()
    words = ["-m", "fedmocha.cli", "simulate", folder / "rows.npz", *options, "--out", folder]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    child = os.posix_spawn(sys.executable, [sys.executable, *words], os.environ, file_actions=quiet)
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit("the run failed")
    rounds = json.loads((folder / "result.json").read_text())["rounds"]
    peak, seconds = usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime
    return (
        f"{rows:>9,} rows: {size / 1e6:4.0f} MB of data, peak {peak / 1e6:5.0f} MB, "
        f"{seconds:5.1f} s of CPU, {rounds} rounds"
    )


def report(single: bool = False, tuned: bool = False) -> None:
    dtype = np.float32 if single else np.float64
    options = [] if tuned else ["--lam=1e-3"]
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), 1_000, dtype, options)  # Compiles the kernels.
        for rows in (1_000, 100_000, 1_000_000):
            print(measure(Path(folder), rows, dtype, options), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--single", action="store_true", help="float32 rows, not float64")
    parser.add_argument("--tuned", action="store_true", help="cross-validate in place of --lam")
    report(**vars(parser.parse_args()))
