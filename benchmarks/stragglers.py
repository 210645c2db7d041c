"""Simulated seconds to a gap of 1e-2 on Wi-Fi, with every third device twenty times slower."""

from benchmarks.data import fleet, problem_job, problems
from benchmarks.table import header, row
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World

_SLOWDOWN = 20
_MOST_ROUNDS = {"splitting": 10_000, "cocoa": 300}


def measure(problem, speed, *, patient=False, method="splitting"):
    tables = fleet(problem["data"])
    slow = dict.fromkeys(list(tables)[::3], _SLOWDOWN)
    job = problem_job(problem, tol=1e-2, method=method, max_rounds=_MOST_ROUNDS[method])
    return simulate(tables, job, World(speed=speed, slowdown=slow, patient=patient))


def _seconds(run):
    return run.seconds if run.converged else f"over {run.seconds:.3g}"


def report():
    # The other problems are so small that even a slow device spends its round on the link.
    heavy = {name: p for name, p in problems().items() if p["data"] in ("har", "vehicle")}
    header("Problem", "GFLOPS", "Deadline, s", "Waiting for all, s", "Times faster", "CoCoA, s")
    for name, problem in heavy.items():
        for speed in (1e9, 1e8):
            ours, patient = (measure(problem, speed, patient=each) for each in (False, True))
            cocoa, ratio = measure(problem, speed, method="cocoa"), patient.seconds / ours.seconds
            row(name, speed / 1e9, _seconds(ours), _seconds(patient), ratio, _seconds(cocoa))
