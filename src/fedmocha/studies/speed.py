"""The paper's studies of progress against time: networks, stragglers and lost results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import mean

from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.methods.dual.method import Dual
from fedmocha.methods.minibatch.method import Minibatch
from fedmocha.simulation.fleet import MAX_ROUNDS
from fedmocha.simulation.world import NETWORKS, World
from fedmocha.studies.accuracy import split
from fedmocha.studies.baselines import tuned_baselines
from fedmocha.studies.plots import curve_plot
from fedmocha.studies.runs import Curve, Reference, trace
from fedmocha.studies.study import Findings, Record, Study

Panels = dict[str, dict[str, Curve]]

_LEVELS = (1e-1, 1e-2, 1e-3)
_TITLES = {"wifi": "Wi-Fi", "lte": "LTE", "3g": "3G"}
_THETAS = (0.1, 0.9)
_CHANCES = (0.0, 0.3, 0.6, 0.9)
# Stragglers matter only where computing does, so these devices are slow: a pass over the average
# one's rows takes several Wi-Fi round trips.
_PASS_SECONDS = 0.02
_DEADLINES = (0.15, 0.4)
_VARIABILITY = 0.9
_SHORT_ROUNDS = 3
_PATIENCE = 1.25


def networks(study: Study) -> Findings:
    worlds = {_TITLES[name]: World(link) for name, link in NETWORKS.items()}
    return _findings(study, _race(study, worlds, ()), "network", "method")


def stragglers(study: Study) -> Findings:
    skewed = replace(study, tables=split(study.tables, (study.job.seed, 0), skewed=True)[0])
    panels = _race(skewed, {"uneven data": World()}, _DEADLINES)
    panels |= _race(study, {"uneven devices": World(variability=_VARIABILITY)}, _DEADLINES)
    return _findings(study, panels, "stragglers", "method")


def drops(study: Study) -> Findings:
    if len(study.tables) < 2:
        raise InputError("this study needs two devices or more, since one never replies")
    reference = Reference.solve(study.tables, study.job)
    rounds, link = reference.job.max_rounds or MAX_ROUNDS, NETWORKS["lte"]
    runs = {
        f"{chance:g}": (World(link, drop=chance), math.ceil(rounds / (1 - chance)))
        for chance in _CHANCES
    }
    silent = partial(_only, next(iter(study.tables)))
    runs["one never replies"] = (World(link, drop=silent), rounds)
    cases = {
        (method, label): (reference, replace(reference.job, method=method, max_rounds=limit), world)
        for method in ("mocha", "splitting")
        for label, (world, limit) in runs.items()
    }
    panels: Panels = {}
    for (method, label), curve in zip(cases, study.run(trace, list(cases.values())), strict=True):
        panels.setdefault(method, {})[label] = curve
    return _findings(study, panels, "method", "drop chance")


def _only(silent: str, device: str, round_number: int) -> float:
    return float(device == silent)


def _race(study: Study, worlds: Mapping[str, World], deadlines: Sequence[float]) -> Panels:
    """Every method at its best setting in each world. With `deadlines`, devices are slow."""
    reference = Reference.solve(study.tables, study.job)
    if deadlines:
        flops = 4 * reference.weights * mean(map(len, study.tables.values()))
        worlds = {name: replace(w, speed=flops / _PASS_SECONDS) for name, w in worlds.items()}
    job, tried = reference.job, tuned_baselines(study, reference, worlds)

    def attempt(settings: Sequence[tuple[str, Job]], where: Mapping[str, World]) -> None:
        runs = [(name, setting, each) for name in where for setting, each in settings]
        cases = [(reference, each, where[name], setting) for name, setting, each in runs]
        for (name, _, each), curve in zip(runs, study.run(trace, cases), strict=True):
            tried.setdefault((name, each.method), []).append(curve)

    attempt([(f"θ {t:g}", replace(job, method="cocoa", theta=t)) for t in _THETAS], worlds)
    # A deadline makes rounds short, so these methods are limited by CoCoA's time instead.
    times = {name: min(curve.seconds[-1] for curve in tried[name, "cocoa"]) for name in worlds}
    job = replace(job, max_rounds=_SHORT_ROUNDS * (job.max_rounds or MAX_ROUNDS))
    attempt(
        [
            (f"deadline {s:g} s" if s else "", replace(job, method=method, deadline=s))
            for method in ("splitting", "mocha")
            for s in (None, *deadlines)
        ],
        {name: replace(w, time_limit=_PATIENCE * times[name]) for name, w in worlds.items()},
    )
    methods = Dual.names + Minibatch.names
    return {
        name: {each: min(tried[name, each], key=partial(_rank, horizon)) for each in methods}
        for name, horizon in times.items()
    }


def _rank(horizon: float, curve: Curve) -> tuple[float, float]:
    """Settings that never reach the last level are judged by where they are when CoCoA ends."""
    return curve.time_to(_LEVELS[-1]), curve.left_at(horizon)


def _findings(study: Study, panels: Panels, panel_kind: str, curve_kind: str) -> Findings:
    summary = []
    records: list[Record] = []
    for title, curves in panels.items():
        for label, curve in curves.items():
            names = {panel_kind: title, curve_kind: label}
            times = {f"to {level:.1%}".replace(".0", ""): curve.time_to(level) for level in _LEVELS}
            times["to proof"] = curve.proven
            summary.append(
                names
                | {key: "-" if math.isinf(time) else f"{time:.4g}" for key, time in times.items()}
                | {
                    "rounds": f"{curve.rounds[-1]:.0f}",
                    "ended": f"{curve.seconds[-1]:.4g}",
                    "left": f"{curve.suboptimality[-1]:.1e}",
                    "setting": curve.setting,
                }
            )
            records += curve.records(**names)
    caption = (
        "Simulated seconds to come within a share of the optimum, and to a proven gap of "
        f"{study.job.tol:g}; then the rounds, seconds and suboptimality at the run's end."
    )
    lines = {
        title: {label: (curve.seconds, curve.suboptimality) for label, curve in curves.items()}
        for title, curves in panels.items()
    }
    figure = curve_plot(lines, curve_kind, floor=study.job.tol / 100)
    return Findings(caption, summary, records, figure)
