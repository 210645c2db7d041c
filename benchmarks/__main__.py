"""Measures fedmocha beside its peers, on Linux, and prints Markdown tables."""

import argparse
import importlib
import os
import subprocess
import sys

PARTS = {
    "rounds": "rounds, seconds and bytes of both steps on the reference problems",
    "stragglers": "the deadline beside waiting for slow devices",
    "transport": "a round with no solver work, beside Flower and a bare gRPC echo",
    "slow_links": "HAR on 3G links, beside Flower",
    "tuned": "HAR over gRPC, cross-validation included",
    "traffic": "bytes and memory of default runs, beside 0.1.0",
    "fits": "tuned fits and one-row predictions, beside scikit-learn",
    "local_solver": "one device's problem, beside LIBLINEAR",
    "estimators": "the Python estimators, beside LinearSVC and CVXPY",
    "start": "start-up times, and an agent's memory beside Flower's client",
    "real_scale": "up to 5,000 devices over gRPC, with a coordinator restart",
    "sleeping": "devices that are awake for two minutes a day, beside the same always on",
    "sleeping_scale": "up to 10,000 devices that take turns over gRPC, with a coordinator restart",
    "simulated_scale": "up to 100,000 simulated devices, beside 0.2.0",
    "watching": "what watching 10,000 devices costs",
    "tall_device": "one device with up to a million rows",
    "new_rows": "five new rows on top of 2,000 and of 200,000",
    "league": "accuracy on five real fleets, beside pooled and local rivals",
    "forecasts": "forecasts on four real fleets, beside MSTL and LightGBM",
    "private": "differential privacy on three data sets, beside DP-SGD",
    "unseen": "recall of a class that a device never labelled",
    "windows": "reading and windowing raw streams, beside pandas",
    "breadth": "every loss and regularizer on fleets of very different shapes",
    "interfaces": "every kind of model through `simulate`, `run` and the estimators",
}
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "GRPC_VERBOSITY": "NONE",
    # An installed package starts from its bytecode.
    "PYTHONDONTWRITEBYTECODE": "",
}


def _measure(name):
    from benchmarks.data import MissingData

    print(f"\n## {name}: {PARTS[name]}\n\nLoad average {os.getloadavg()[0]:.1f}", flush=True)
    try:
        importlib.import_module(f"benchmarks.{name}").report()
    except MissingData as reason:
        print(f"Skipped: {reason}")


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"  {name:16} {summary}" for name, summary in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all of those below")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in parts if name not in PARTS]:
        parser.error(f"{unknown[0]!r} is none of {', '.join(PARTS)}")
    os.environ.update(_ENVIRONMENT)
    if len(parts) == 1:
        return _measure(parts[0])
    # A process each, so that no part inherits another's threads, caches or memory.
    failed = [name for name in parts if subprocess.call([sys.executable, "-m", "benchmarks", name])]
    return f"failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
