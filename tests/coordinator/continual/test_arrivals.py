"""Rows that keep coming, on the table top: catching up, the live score, and new agreements."""

from dataclasses import replace

import numpy as np
import pytest

from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.watch.views import Views
from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.data.row_hashes import diff
from fedmocha.data.table import Table, Text
from fedmocha.methods.registry import METHODS
from fedmocha.protocol.messages import DataChanged
from fedmocha.protocol.outline import Summary
from fedmocha.simulation.fleet import simulate
from fedmocha.simulation.world import World
from fedmocha.tables.pieces import joined, newest
from support.chaos import as_stored
from support.tabletop import TIMING, Tabletop

NAMES = ("a", "b", "c", "d", "e", "f")
CENTRES = {"sit": [2, 0, 0], "walk": [-2, 0, 0], "cycle": [0, 4, 0], "wlak": [-2, 0, 0]}


def quantities(rows, devices=6, seed=0, width=6):
    random, truth = np.random.default_rng(seed), np.random.default_rng(0)
    common, fleet = truth.normal(size=width), {}
    names = tuple(f"c{i}" for i in range(width))
    for t in range(devices):
        x, own = random.normal(size=(rows, width)), common + truth.normal(size=width) / 2
        fleet[f"d{t}"] = Table(x, names, x @ own + random.normal(size=rows))
    return fleet


def activities(labels, seed=0, places=("home", "work")):
    random = np.random.default_rng(seed)
    levels, codes = np.unique(random.permutation(labels), return_inverse=True)
    x = (
        np.array([CENTRES[each] for each in levels])[codes]
        + random.normal(size=(len(codes), 3)) / 2
    )
    place = Text(places, random.integers(len(places), size=len(codes)))
    return Table(x, NAMES[:3], Text(tuple(levels.tolist()), codes), {"place": place})


def walkers():
    return {f"d{t}": activities(["sit", "walk"] * 50, t) for t in range(3)}


def first(fleet, rows):
    return {name: table.take(slice(rows)) for name, table in fleet.items()}


def more(fleet, **added):
    return {name: joined([fleet[name], rows]) for name, rows in added.items()}


def rmse(model, fleet):
    return np.mean([np.std(model.scores(t, name)[0] - t.target) for name, t in fleet.items()])


def status(top):
    return Views(top.coordinator.run).status(limit=100)


def work(top):
    return top.coordinator.round, sum(
        d.timing.total_passes for d in top.coordinator.devices.values()
    )


@pytest.mark.parametrize("classes", [False, True])
def test_a_hundredth_more_rows_take_a_third_of_the_rounds_and_the_work(classes):
    fleet = quantities(1010, width=30)
    if classes:
        fleet = {name: replace(t, target=np.sign(t.target)) for name, t in fleet.items()}
    top = Tabletop(first(fleet, 1000), Job(), continual=True)
    top.run()
    before, anew = work(top), Tabletop(fleet, Job())
    assert top.give(fleet).converged and anew.run().converged
    assert {each.rows for each in top.coordinator.devices.values()} == {1010}
    assert (3 * np.subtract(work(top), before) <= work(anew)).all()


def test_a_fleet_that_grows_ends_where_a_fresh_one_would():
    fleet, top = quantities(2000), Tabletop(first(quantities(2000), 12), Job(), continual=True)
    early = top.run().job.lam
    for rows in (20, 35, 60, 110, 200, 380, 700, 1100, 1500, 2000):
        assert top.give(first(fleet, rows)).converged
    later, fresh = quantities(2000, seed=1), simulate(fleet, Job(), World.instant())
    assert top.coordinator.job.lam < early / 2
    assert rmse(top.coordinator.model(), later) < 1.02 * rmse(fresh.model(), later)


def test_a_class_on_two_devices_is_predicted_on_a_third_and_a_slip_is_not():
    top = Tabletop(fleet := walkers(), Job(), continual=True)
    top.run()
    slip = more(fleet, d0=activities(["wlak", *["sit"] * 9]))
    assert top.give(slip).model().schema.classes == ("sit", "walk")
    assert "'wlak'" in " ".join(status(top).notes) and not top.goodbyes
    top.give(more(fleet | slip, d0=activities(["cycle"] * 60, 7), d1=activities(["cycle"] * 60, 8)))
    model = top.agents["d2"].model
    assert model.schema.classes == ("cycle", "sit", "walk")
    assert model.labels(model.scores(activities(["cycle"] * 50, 9))).count("cycle") > 40


@pytest.mark.parametrize("fixed", [False, True])
def test_a_category_is_taken_in_once_two_devices_have_it_unless_that_is_forbidden(fixed):
    top = Tabletop(fleet := walkers(), Job(fixed_columns=fixed), continual=True)
    top.run()
    gym = activities(["sit", "walk", "cycle"] * 8, places=("gym",))
    assert "place=gym" not in top.give(more(fleet, d0=gym)).model().feature_names
    top.give(more(fleet, d1=gym))
    top.post(top.coordinator.retrain(top.now))
    model = top.run().model()
    assert ("place=gym" in model.feature_names) == ("cycle" in model.schema.classes) == (not fixed)


def test_the_majority_settles_the_columns_at_first_and_later():
    fleet = quantities(40, 4)
    renamed = {name: replace(table, names=NAMES) for name, table in fleet.items()}
    top = Tabletop({"odd": renamed["d0"]} | first(fleet, 40), Job(), continual=True)
    top.coordinator.expected = 4
    assert top.run().converged and list(top.goodbyes) == ["odd"]
    top.post(top.coordinator.disconnected("odd", top.now))

    coordinator = top.give({"d0": renamed["d0"]})
    assert coordinator.converged and "d0" in coordinator.model().devices
    assert "lacks" in status(top).devices[0].last_error and status(top).devices[0].name == "d0"
    assert top.give(renamed).model().schema.names == NAMES
    assert set(coordinator.model().devices) == set(fleet) and list(top.goodbyes) == ["odd"]
    assert not any(each.last_error for each in status(top).devices if each.name != "odd")


def test_a_spoiled_scaling_goes_once_the_files_are_mended():
    fleet = quantities(200, 3)
    spoiled = {name: replace(t, numbers=t.numbers.copy()) for name, t in fleet.items()}
    for table in spoiled.values():
        table.numbers[::5, 2] *= 1e4
    top = Tabletop(spoiled, Job(lam=0.01), continual=True)
    assert top.run().model().schema.spreads[2] > 1000
    assert top.give(fleet).model().schema.spreads[2] == pytest.approx(1, abs=0.2)


def test_a_fleet_that_cannot_agree_yet_waits_for_other_rows():
    top = Tabletop(
        {"d0": activities(["sit"] * 20), "d1": activities(["sit"] * 20)}, Job(), continual=True
    )
    assert top.run().phase == "waiting" and "nothing to learn" in status(top).progress.detail
    assert top.give({"d0": activities(["sit", "walk"] * 20)}).converged


def test_the_live_score_is_of_the_model_before_it_saw_the_rows_and_shows_drift():
    fleet = quantities(700)
    top = Tabletop(first(fleet, 500), Job(), continual=True)
    model, later = top.run().model(), fleet["d1"].take(slice(500, 600))
    top.give(first(fleet, 600))
    by_name = {each.name: each for each in status(top).devices}
    wanted = np.mean((model.scores(later, "d1")[0] - later.target) ** 2) ** 0.5
    assert by_name["d1"].live_error == pytest.approx(wanted, rel=1e-5)
    assert status(top).drifted_devices == 0
    fleet["d4"].target[600:] += 5
    top.now += 60
    top.give(fleet)
    assert [each.name for each in status(top).devices if each.drifted] == ["d4"]
    assert "'d4'" in status(top).drift.detail
    assert [each.rows for each in Views(top.coordinator.run).history().live] == [600, 600]


def test_fewer_than_five_new_rows_stay_on_the_device_even_through_a_restart():
    fleet = quantities(60, 2)
    top = Tabletop(first(fleet, 50), Job(lam=0.01), continual=True, min_rows=10)
    top.run()
    top.give(first(fleet, 54))
    assert [each.waiting_rows for each in status(top).devices] == [4, 4]
    top.join(
        "d0", fleet["d0"].take(slice(54)), min_rows=10, saved=top.agents["d0"].holder.snapshot()
    )
    top.run()
    assert {m.rows for _, m in top.said if isinstance(m, Summary)} == {50}
    assert not any(m.live for _, m in top.said if isinstance(m, DataChanged))
    assert top.give(first(fleet, 55)).devices["d0"].rows == 55


def test_a_new_model_that_does_clearly_worse_does_not_replace_the_old(monkeypatch):
    fleet = quantities(500)
    top = Tabletop(first(fleet, 200), Job(), continual=True)
    lam, later, errors = top.run().job.lam, quantities(300, seed=1), []
    monkeypatch.setattr("fedmocha.methods.dual.search.Search._first_strength", lambda *_: 1e12)
    for name, table in fleet.items():
        top.say(name, top.agents[name].replace_table(table))

    def watch():
        own = top.agents["d0"].model.scores(later["d0"])[0]
        errors.append(max(np.std(own - later["d0"].target), rmse(top.coordinator.model(), later)))

    coordinator = top.run(watch)
    assert coordinator.converged and coordinator.job.lam == lam and max(errors) < 1.3
    assert "did worse" in status(top).notes[0] and coordinator.devices["d0"].rows == 500


@pytest.mark.parametrize("rounds", [0, 3, 12])
def test_a_restart_in_the_middle_of_a_change_loses_nothing(rounds):
    top = Tabletop(fleet := walkers(), Job(), continual=True)
    old = top.run().model()
    for name, table in more(
        fleet, d0=activities(["cycle"] * 60), d1=activities(["cycle"] * 60)
    ).items():
        top.say(name, top.agents[name].replace_table(table))
    top.run(lambda: top.coordinator.monitor.agreements)
    saved = as_stored(top.rounds(rounds).snapshot())
    top.coordinator = Coordinator(METHODS, Job(), 3, TIMING, 2, saved, continual=True)
    assert top.coordinator.model().schema.classes == old.schema.classes
    for name, agent in top.agents.items():
        top.unread[name].clear()
        top.say(name, [agent.hello()])
    assert top.run().converged and "cycle" in top.agents["d2"].model.schema.classes


def test_leaving_out_during_a_change_erases_the_standing_model_too():
    top = Tabletop(quantities(40), Job(), continual=True)
    top.post(top.run().retrain(top.now))
    top.post(top.rounds(2).leave_out("d3", top.now))
    assert "d3" not in top.coordinator.model().devices
    assert "d3" not in top.coordinator.snapshot().arrays["incumbent.model.devices"]


def test_the_limit_on_rounds_holds_for_each_spell():
    fleet = quantities(60)
    top = Tabletop(first(fleet, 40), Job(lam=1e-4, tol=1e-9, max_rounds=4), continual=True)
    assert (top.run().round, top.give(fleet).round) == (4, 8)


def test_retraining_needs_a_fleet_that_lasts_and_has_started():
    with pytest.raises(InputError, match="not started"):
        Coordinator(METHODS, Job(), 2, TIMING, 1, continual=True).retrain(0.0)
    with pytest.raises(InputError, match="ends with its training"):
        Tabletop(quantities(20, 2), Job(lam=0.1)).run().retrain(0.0)


def test_a_cap_keeps_the_newest_rows_and_scores_every_arrival():
    fleet = {name: replace(t, numbers=t.numbers.round()) for name, t in quantities(400, 2).items()}
    top = Tabletop(first(fleet, 100), Job(lam=0.01), continual=True)
    top.run()
    for rows in range(120, 401, 20):
        top.give({name: newest(table, 100) for name, table in first(fleet, rows).items()})
    assert top.coordinator.devices["d0"].rows == 100
    assert sum(each.tally.rows for each in top.coordinator.monitor.curve.points) == 600


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_paired_with_equal_ones_and_none_twice(seed):
    random = np.random.default_rng(seed)
    before, after = (random.integers(6, size=random.integers(12)).astype(np.uint64) for _ in "ab")
    sources = diff(before, after).sources
    paired = sources[sources >= 0]
    assert (before[paired] == after[sources >= 0]).all() and len(set(paired)) == len(paired)
