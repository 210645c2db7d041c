"""A device's first labels are often of one class, and must not make its model worse."""

import json

import numpy as np
import pandas as pd
import pytest

from fedmocha.cli.main import main
from fedmocha.coordinator.member import MemberStatus
from fedmocha.core.job import Job
from fedmocha.device_agent.meter import ClockMeter
from fedmocha.device_agent.refine import refine
from fedmocha.preprocessing.unseen_classes import share_of_evidence
from fedmocha.tables.arrays import table_of
from support.tabletop import Tabletop


def rows(seed, count, classes, only=None):
    """Each device has its own boundaries, near the fleet's."""
    centres = np.random.default_rng(0).normal(size=(classes, 5))
    centres += np.random.default_rng(seed).normal(size=centres.shape) * 0.6
    random = np.random.default_rng([seed, count])
    labels = np.arange(count) % classes if only is None else np.full(count, only)
    x = centres[labels] + random.normal(size=(count, 5))
    return x, np.array([f"c{label}" for label in labels])


def error(model, seed, classes, name=None):
    x, labels = rows(seed, 1200, classes)
    return np.mean(np.array(model.labels(model.scores(table_of(x, labels), name))) != labels)


def fleet_of(classes):
    tables = {f"d{seed}": table_of(*rows(seed, 240, classes)) for seed in range(1, 9)}
    top = Tabletop(tables, Job(folds=2, scale="standard"), continual=True)
    top.run()
    return top


@pytest.mark.parametrize("classes", [2, 6])
def test_refining_on_one_class_does_no_harm_and_on_all_it_helps(classes):
    model = fleet_of(classes).coordinator.model()

    def refined(count, only):
        tables = {seed: table_of(*rows(seed, count, classes, only)) for seed in range(20, 40)}
        own = {seed: refine(model, table, "new", ClockMeter()) for seed, table in tables.items()}
        return np.mean([error(each, seed, classes, "new") for seed, each in own.items()])

    untouched = np.mean([error(model, seed, classes) for seed in range(20, 40)])
    assert max(refined(4, 0), refined(15, 1)) < untouched + 0.005
    assert refined(120, None) < 0.9 * untouched


def test_one_label_of_another_class_does_not_count_as_knowing_that():
    schema = fleet_of(2).coordinator.model().schema

    shares = [share_of_evidence(schema, np.array(each)) for each in ([20, 0], [20, 1], [3, 3])]

    assert shares == pytest.approx([0, 21 / (21 + 200 * 0.5 * 0.8), 1])


def test_a_late_device_refines_the_fleets_model_until_its_rows_can_speak_for_it():
    top = fleet_of(6)
    fleets, first = top.coordinator.model(), rows(20, 15, 6, only=0)

    top.join("new", table_of(*first))
    top.run()

    assert top.coordinator.devices["new"].status is MemberStatus.HELD_BACK
    assert top.coordinator.converged and "new" not in top.coordinator.model().devices
    assert error(top.agents["new"].model, 20, 6, "new") < error(fleets, 20, 6) + 0.005

    top.give({"new": table_of(*map(np.concatenate, zip(first, rows(20, 120, 6), strict=True)))})

    assert top.coordinator.converged and "new" in top.coordinator.model().devices
    assert error(top.agents["new"].model, 20, 6, "new") < 0.9 * error(fleets, 20, 6)


@pytest.mark.slow
def test_the_wrists_newcomers_are_no_worse_for_their_first_labels(shared, tmp_path, capsys):

    wrists, out, ignored = shared / "league/wrists", tmp_path / "out", ("--ignore", "timestamp")
    assert main(["simulate", str(wrists / "train"), "--window=80", f"--out={out}", *ignored]) == 0

    def later_error(model, name):
        capsys.readouterr()
        later = str(wrists / f"newcomers/test/{name}.csv.gz")
        assert main(["evaluate", str(model), later, "--json", *ignored]) == 0
        return json.loads(capsys.readouterr().out)["error"]

    for name in ("f2", "m2"):
        stream, file = (
            pd.read_csv(wrists / f"newcomers/train/{name}.csv.gz"),
            tmp_path / "first.csv",
        )
        stream[(stream.label != stream.label[0]).cumsum() == 0].to_csv(file, index=False)
        adapted = tmp_path / f"{name}.npz"
        assert main(["adapt", str(out), str(file), f"--out={adapted}", *ignored]) == 0
        assert later_error(adapted, name) <= later_error(out, name)
