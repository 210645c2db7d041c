"""The whole of `fedmocha run` on HAR with nothing chosen by hand, start-up included."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.data import HAR_SITTING, shared
from benchmarks.processes import FEDMOCHA
from benchmarks.table import header, row


def report():
    words = [FEDMOCHA, "run", shared() / "data" / "har.npz", f"--positive={HAR_SITTING}"]
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        subprocess.run([*words, "--out", out], capture_output=True, check=True)
        seconds = time.perf_counter() - start
        result = json.loads(Path(out, "result.json").read_text())
    megabytes = (result["bytes_up"] + result["bytes_down"]) / len(result["devices"]) / 1e6
    header("Rounds", "MB a device", "Seconds")
    row(result["rounds"], megabytes, seconds)
