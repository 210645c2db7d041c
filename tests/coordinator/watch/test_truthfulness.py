"""Figures and findings that must hold for fleets of unlike devices."""

import numpy as np
import pytest

from fedmocha.coordinator.timing import Timing
from fedmocha.coordinator.watch import mistakes
from fedmocha.coordinator.watch.views import Views
from fedmocha.core.job import Job
from fedmocha.core.metrics import Scores
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.synthetic import demo_fleet
from fedmocha.simulation.world import World
from fedmocha.tables.fleet import from_arrays
from support.runs import device, record, scores, views_of
from support.tabletop import Tabletop


@pytest.fixture(scope="module")
def stores():
    """Their sales differ in size by up to a thousand times."""
    random, owner = np.random.default_rng(0), np.arange(8).repeat(80)
    x = random.normal(size=(len(owner), 2)) * [5, 1]
    y = np.geomspace(1, 1000, 8)[owner] * (100 + x[:, 0] + random.normal(size=len(owner)))
    job = Job(compare=True, test_fraction=0.25, scale="standard", folds=2)
    done = simulate(from_arrays(x, y, owner), job, World.instant())
    assert len({each.target_gain for each in done.model().scaling.values()}) > 1
    return done


def test_a_columns_effect_is_in_the_targets_units(stores):
    model, views = stores.model(), Views(stores.run)
    effects = model.coef[:, 0] * model.schema.spreads[0]

    first = views.insights().columns[0]
    own = views.details([stores.devices["7"]])[0].departures[0]

    assert (first.effect, first.spread) == pytest.approx((effects.mean(), effects.std()), 1e-5)
    assert (own.name, own.own) == ("x0", pytest.approx(effects[7], 1e-5))


def test_the_verdict_has_the_rmse_that_the_table_has(stores):
    result = stores.result()

    for match in result["verdict"]["matches"]:
        assert match["own"] == pytest.approx(result["test_error"])
        assert match["theirs"] == pytest.approx(
            result["comparison"][match["baseline"]]["test_error"]
        )
    assert result["tuning_measure"] == "rescaled RMSE"


@pytest.mark.parametrize(("error", "suspect"), [(0.047, False), (0.4, True)])
def test_labels_are_suspected_only_of_a_device_that_is_often_wrong(error, suspect):
    devices = [device(f"d{i}", i, test=scores(error if i == 3 else 0.002)) for i in range(10)]

    status = views_of(devices, [record(1, "r" * 10)], classes=("no", "yes")).status(limit=1)

    assert "far above the median" in status.devices[0].reason
    assert ("Check the labels and columns of 'd3'" in status.caution.detail) == suspect


@pytest.mark.parametrize(("wrong", "shown"), [(10, True), (32, False)])
def test_confusions_are_shown_only_if_they_hold_most_of_the_mistakes(wrong, shown):
    test = Scores(100, wrong / 100, None, None, confusions=(0, 60, 9, 1, 9, 1, 20, 0, 0, 0))

    found, note = mistakes.confusions([test], "abcdef")

    assert bool(found) == shown and f"9 of the {wrong} mistakes" in note


@pytest.mark.parametrize("activity", ["tuning", "training"])
def test_a_forest_that_waits_for_absent_devices_says_so(activity):
    top = Tabletop(demo_fleet(4), Job(model="trees"), Timing(), continual=True)
    top.run(lambda: top.coordinator.round > 2 and top.coordinator.activity == activity)
    absent = list(top.agents)[:2]

    top.frozen.update(absent)
    for name in absent:
        top.post(top.coordinator.disconnected(name, top.now))
    waiting = top.run(lambda: top.now > 300)

    progress = Views(waiting.run).status().progress
    assert waiting.activity == activity and progress.headline == "Held up by 2 absent devices"
    assert all(name in progress.detail for name in absent) and "proof" not in progress.detail
