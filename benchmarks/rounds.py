"""Both coordinator steps on the reference problems, to a proven gap of 1e-3, in the simulator."""

import time
from typing import NamedTuple

from benchmarks.data import fleet, problem_job, problems
from benchmarks.table import header, row
from fedmocha.simulation.fleet import simulate

_MOST_ROUNDS = 500


class Run(NamedTuple):
    rounds: int | str
    seconds: float
    """Simulated, on Wi-Fi."""
    cpu_seconds: float
    megabytes: float
    bytes_a_round: int
    """For one device, both ways."""
    bytes_once: int
    """For one device: the greeting, its summary, the schema and the final model."""
    excess: str
    """Of the objective over the known optimum."""


def measure(problem, method, most_rounds=_MOST_ROUNDS):
    tables, totals = fleet(problem["data"]), []
    job = problem_job(problem, method=method, max_rounds=most_rounds)
    start = time.process_time()
    done = simulate(tables, job, watch=lambda c: totals.append(c.traffic.up + c.traffic.down))
    cpu_seconds, total = time.process_time() - start, done.traffic.up + done.traffic.down
    a_round = (totals[-2] - totals[0]) / (len(totals) - 2)
    return Run(
        done.round if done.converged else f"over {done.round:,}",
        done.seconds,
        cpu_seconds,
        total / 1e6,
        round(a_round / len(tables)),
        round((total - a_round * done.round) / len(tables)),
        f"{done.primal / problem['optimum'] - 1:.2%}",
    )


def report():
    solved = problems()
    bytes_titles = ("MB", "Bytes a device and round", "Bytes a device, once")
    header("Problem", "Step", "Rounds", "Seconds", "CPU seconds", *bytes_titles, "Above optimum")
    for name, problem in solved.items():
        for method in ("splitting", "mocha"):
            row(name, method, *measure(problem, method))
