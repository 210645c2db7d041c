"""Tuning the mini-batch methods.

Their rounds wait for everybody, so the world changes how long a round takes and nothing else. Each
is therefore tuned and run once, and then timed in every world.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from statistics import median_low

from fedmocha.methods.minibatch.method import Minibatch
from fedmocha.simulation.fleet import MAX_ROUNDS, simulate
from fedmocha.simulation.world import World
from fedmocha.studies.runs import Curve, Reference, trace
from fedmocha.studies.study import Fleet, Study

_FACTOR = 4.0
_MOST_MOVES = 8
_PILOT_SHARE = 8  # A step size is tried for one in this many rounds.
_TIMED_ROUNDS = 10


def tuned_baselines(
    study: Study, reference: Reference, worlds: Mapping[str, World]
) -> dict[tuple[str, str], list[Curve]]:
    """For each world and method, a curve for each size of batch, at its best step size."""
    sizes = [len(table) for table in study.tables.values()]
    batches = sorted({max(1, median_low(sizes) // 5), max(sizes)})
    cases = [(reference, m, batch, worlds) for m in Minibatch.names for batch in batches]
    curves: dict[tuple[str, str], list[Curve]] = {}
    for case, timed in zip(cases, study.run(_tune, cases), strict=True):
        for world, curve in timed.items():
            curves.setdefault((world, case[1]), []).append(curve)
    return curves


def _tune(
    tables: Fleet, reference: Reference, method: str, batch: int, worlds: Mapping[str, World]
) -> dict[str, Curve]:
    job = replace(reference.job, method=method, batch=batch)
    rounds, dual = job.max_rounds or MAX_ROUNDS, method == "minibatch-sdca"

    def size(power: int) -> float:
        # β may go below the paper's 1, which is too much where tasks are tightly coupled.
        return min(_FACTOR**power, batch) if dual else _FACTOR**power

    @cache
    def left(step_size: float) -> float:
        pilot = replace(job, step_size=step_size, max_rounds=max(rounds // _PILOT_SHARE, 2))
        return float(trace(tables, reference, pilot, World.instant()).suboptimality[-1])

    # Walk downhill until both neighbours are worse, so that no grid has an edge to hit.
    power = -1
    for way in (-1, 1):
        for _ in range(_MOST_MOVES):
            if left(size(power + way)) >= left(size(power)):
                break
            power += way
    job = replace(job, step_size=size(power))
    setting = f"batch {batch}, {'β' if dual else 'step'} {job.step_size:.3g}"
    curve = trace(tables, reference, job, World.instant(), setting)
    timed = {}
    for name, world in worlds.items():
        sample = simulate(tables, replace(job, max_rounds=_TIMED_ROUNDS), world)
        seconds = curve.rounds * sample.seconds / sample.round
        proven = float(seconds[-1]) if curve.proven < float("inf") else curve.proven
        timed[name] = replace(curve, seconds=seconds, proven=proven)
    return timed
