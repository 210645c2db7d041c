"""Local, global and multi-task error under the paper's protocol, on whole or skewed data."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.errors import FedmochaError
from fedmocha.core.job import Job
from fedmocha.core.metrics import score
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.studies.plots import error_plot
from fedmocha.studies.study import Findings, Fleet, Record, Study

_TRAINING_SHARE = 0.75
_FEWEST_ROWS = 3
_OURS = "multi-task"
_CHOSEN = ("regularizer", "lam", "ridge", "shared", "scale", "width")


def split(tables: Fleet, seed: tuple[int, int], skewed: bool) -> tuple[Fleet, Fleet]:
    """Training and test rows. Skewed, devices keep from 3 to all of their training rows."""
    rng = np.random.default_rng(seed)
    # Evenly spaced on a log scale, so that every split has both extremes.
    places = rng.permutation(np.linspace(1, 0, len(tables)))
    training, test = {}, {}
    for (name, table), place in zip(tables.items(), places, strict=True):
        size = math.ceil(_TRAINING_SHARE * len(table)) - 1
        if size < 1:
            raise table.error(f"the device {name!r} has too few rows to set some aside")
        kept = min(size, round(_FEWEST_ROWS * (size / _FEWEST_ROWS) ** place)) if skewed else size
        order = rng.permutation(len(table))
        training[name] = table.take(np.sort(order[:kept]))
        test[name] = table.take(np.sort(order[size:]))
    return training, test


def _measure(tables: Fleet, job: Job, model_name: str, number: int, skewed: bool) -> Record:
    training, test = split(tables, (job.seed, number), skewed)
    coordinator = simulate(training, job, World.instant())
    model, result = coordinator.model(), coordinator.result()
    if model is None:
        raise FedmochaError(f"the {model_name} run ended without a model: raise `max_rounds=`")
    classes, transform = bool(model.schema.classes), model.transform
    errors = []
    for name, table in test.items():
        scores = model.scores(table, name) - transform.target_centre
        errors.append(score(scores, transform.targets(table, None), classes).error)
    return {
        "split": number,
        "model": model_name,
        "measure": "error, %" if classes else "RMSE",
        "error": float(np.mean(errors)) * (100 if classes else 1),
        **{option: result["job"][option] for option in _CHOSEN},
        "rounds": result["rounds"],
        "converged": result["converged"],
    }


def _mean_and_error(values: Array, sign: str = "") -> str:
    mean = f"{values.mean():{sign}.3f}"
    if len(values) == 1:
        return mean
    return f"{mean} ± {values.std(ddof=1) / math.sqrt(len(values)):.3f}"


def accuracy(study: Study, skewed: bool = False) -> Findings:
    job = replace(study.job, test_fraction=0.0, compare=False, split="random")
    alone: dict[str, Any] = dict.fromkeys(("graph", "groups", "tasks", "ridge"))
    alone |= {"model": "linear"}
    jobs = {name: replace(job, regularizer=name, **alone) for name in ("global", "local")}
    jobs[_OURS] = job
    cases = [(jobs[name], name, number, skewed) for number in range(study.splits) for name in jobs]
    records = study.run(_measure, cases)
    measure = records[0]["measure"]
    by_model = {name: [each for each in records if each["model"] == name] for name in jobs}
    errors = {name: np.array([each["error"] for each in own]) for name, own in by_model.items()}
    summary = [
        {
            "model": name,
            measure: _mean_and_error(own),
            f"less {_OURS}": "" if name == _OURS else _mean_and_error(own - errors[_OURS], "+"),
            "converged": f"{sum(each['converged'] for each in by_model[name])} of {study.splits}",
        }
        for name, own in errors.items()
    ]
    caption = (
        f"Test error, averaged over devices{' of skewed sizes' if skewed else ''}: mean and "
        f"standard error over splits ({study.splits}). Differences are paired by split."
    )
    return Findings(caption, summary, records, error_plot(errors, measure))


def skew(study: Study) -> Findings:
    return accuracy(study, skewed=True)
