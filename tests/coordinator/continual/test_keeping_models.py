"""No mishap takes a model away, or puts a clearly worse one in its place."""

import json
from dataclasses import replace

import numpy as np
import pytest

from fedmocha.api.predictor import Predictor
from fedmocha.coordinator.machine import Coordinator
from fedmocha.coordinator.watch.views import Views
from fedmocha.core.job import Job
from fedmocha.data.table import Table
from fedmocha.methods.registry import METHODS
from fedmocha.storage.model_file import read_model, write_model
from fedmocha.storage.model_json import to_json
from fedmocha.tables.pieces import joined
from support.chaos import as_stored
from support.forests import error_of
from support.tabletop import TIMING, Tabletop

NAMES = ("a", "b", "c", "d")
TRUTH = np.array([2.0, -1.0, 1.0, 0.5])
JOBS = {"linear": Job(), "given": Job(lam=1e-3), "trees": Job(model="trees")}


class Living(Tabletop):
    def __init__(self, job, rows=400, kind="two", devices=4, seed=0):
        self.random, self.kind, self.job = np.random.default_rng(seed), kind, job
        self.tables = {f"d{t}": self.draw(rows) for t in range(devices)}
        super().__init__(self.tables, job, continual=True, min_rows=10, salt=bytes(16))
        self.run()

    def draw(self, rows, sign=1):
        x = self.random.normal(size=(rows, len(NAMES)))
        score = sign * x @ TRUTH + self.random.normal(size=rows) / 4
        target = {"two": score > 0, "three": np.digitize(score, [-1, 1]), "quantity": score}
        return Table(x, NAMES, target[self.kind].astype(float))

    def change(self, **tables):
        self.tables |= tables
        return self.give(tables)

    def append(self, **tables):
        return self.change(**{name: joined([self.tables[name], t]) for name, t in tables.items()})

    def errors(self, name, sign=1):
        """Of its model on fresh rows: on the device, and on the coordinator."""
        fresh = self.draw(2000, sign)
        return [error_of(each, fresh, name) for each in (self.agents[name].model, self.in_use)]

    @property
    def in_use(self):
        return self.coordinator.model()

    def leave(self, *names):
        for name in names:
            self.frozen.add(name)
            self.post(self.coordinator.disconnected(name, self.now))

    def come_back(self, *names):
        for name in names:
            self.frozen.discard(name)
            self.unread[name].clear()
            self.say(name, [self.agents[name].hello()])
        return self.run()

    def restart_agent(self, name):
        agent = self.agents[name]
        saved = as_stored(agent.holder.snapshot())
        self.join(name, self.tables[name], min_rows=10, saved=saved, model=agent.model)

    def restart_coordinator(self, job=None):
        saved = as_stored(self.coordinator.snapshot())
        self.coordinator = Coordinator(
            METHODS, job or self.job, len(self.agents), TIMING, 2, saved, continual=True
        )
        return self.come_back(*self.agents.keys() - self.frozen)

    def retrain(self):
        self.post(self.coordinator.retrain(self.now))
        return self.run()

    def status(self, name=None):
        status = Views(self.coordinator.run).status(limit=100)
        return next(each for each in status.devices if each.name == name) if name else status


@pytest.mark.parametrize("job", JOBS)
def test_a_file_that_is_written_again_slowly_costs_no_model(job):
    top = Living(JOBS[job])
    whole, (before, _) = dict(top.tables), top.errors("d0")
    for rows in (3, 14, 60, 150, 300):
        top.change(**{name: table.take(slice(rows)) for name, table in whole.items()})
        if rows == 14:
            top.restart_agent("d0")
            top.restart_coordinator()
        assert max(top.errors("d0")) < 1.1 * before + 0.015
    assert top.status("d0").declined and "earlier model" in top.status("d0").reason
    assert top.change(**whole).converged and max(top.errors("d0")) < 1.1 * before + 0.015
    assert job == "trees" or not top.status("d0").declined  # Each forest is a new draw.
    assert top.status("d0").rows == 400 and top.status().drifted_devices == 0


def test_a_model_of_the_few_rows_that_are_left_is_taken_if_it_is_better_or_was_ordered():
    top = Living(Job(lam=1e-4, regularizer="local"), devices=2)
    good = top.draw(70)
    top.append(d0=joined([top.draw(600, sign=-1).take(slice(None, None, -1)), good]))
    top.change(d0=good, d1=top.tables["d1"].take(slice(30)))
    assert max(top.errors("d0")) < 0.1 and top.status("d0").rows == 70
    assert top.status("d1").declined
    top.agents["d1"].holder.forget()
    top.change(d1=top.tables["d1"])
    assert not top.status("d1").declined and top.status("d1").rows == 30


@pytest.mark.parametrize("job", JOBS)
def test_a_device_that_is_away_keeps_its_model_through_new_columns_and_classes(job, tmp_path):
    top = Living(JOBS[job], rows=200)
    fresh, own = top.draw(50), top.agents["d3"].model
    top.leave("d3")
    top.kind = "three"
    more = {f"d{t}": top.draw(200) for t in range(3)}
    top.change(**{n: t.with_column("e", top.random.normal(size=200)) for n, t in more.items()})
    write_model(tmp_path / "model.npz", top.restart_coordinator().model())
    model = read_model(tmp_path / "model.npz")
    assert model.schema.classes == ("0", "1", "2") and "e" in model.schema.names
    wanted, predictor = Predictor(own), Predictor(model)
    assert (predictor.predict(fresh.numbers, "d3") == wanted.predict(fresh.numbers)).all()
    chances = predictor.predict_proba(fresh.numbers, "d3")
    np.testing.assert_allclose(chances[:, :2], wanted.predict_proba(fresh.numbers), atol=1e-5)
    assert json.loads(json.dumps(to_json(model)))["devices"]["d3"]["classes"] == ["0", "1"]
    with np.load(tmp_path / "model.npz") as arrays:
        place = arrays["devices"].tolist().index("d3")
        if job != "trees":
            scores = fresh.numbers @ arrays["coef"][place][:, :4].T + arrays["intercept"][place]
            assert (scores.argmax(axis=1) == wanted.predict(fresh.numbers)).all()
    top.post(top.coordinator.leave_out("d3", top.now))
    assert "d3" not in top.in_use.devices and not top.in_use.earlier


def test_nothing_is_agreed_on_a_minority_and_a_request_waits_for_the_others():
    top = Living(Job(), rows=100)
    top.leave("d1", "d2", "d3")
    top.restart_coordinator()
    assert top.retrain().monitor.agreements == 0 and "1 of 4" in top.status().notes[0]
    top.restart_coordinator()
    assert top.come_back("d1").monitor.agreements == 0
    assert top.come_back("d2").monitor.agreements == 1
    assert sorted(top.in_use.devices) == sorted(top.agents)


def test_a_retraining_that_most_devices_leave_is_made_up_for():
    top = Living(Job(lam=1e-3), rows=100)
    top.post(top.coordinator.retrain(top.now))
    top.leave("d1", "d2", "d3")
    assert "Most devices left" in top.run().monitor.outcome
    monitor = top.come_back("d1", "d2", "d3").monitor
    assert monitor.agreements == 2 and "The new models replaced the old" in monitor.outcome


def test_a_class_of_one_device_outlasts_its_absence():
    top = Living(Job(lam=1e-3), rows=100)
    top.kind = "three"
    top.append(d3=top.draw(200))
    top.leave("d3")
    top.restart_coordinator()
    assert top.retrain().monitor.agreements == 2 and top.in_use.schema.classes == ("0", "1", "2")


def test_an_idle_fleet_checks_what_retraining_gives(monkeypatch):
    top = Living(Job(), kind="quantity")
    assert "of the devices' newest" in top.retrain().monitor.outcome
    before, _ = top.errors("d0")
    monkeypatch.setattr("fedmocha.methods.dual.search.Search._first_strength", lambda *_: 1e12)
    assert "did worse" in top.retrain().monitor.outcome and top.coordinator.converged
    assert max(top.errors("d0")) < 1.1 * before


@pytest.mark.parametrize("job", JOBS)
def test_rows_are_known_again_when_a_column_is_added(job):
    top = Living(JOBS[job], rows=300)
    whole = {name: top.draw(300) for name in top.tables}
    top = Tabletop({n: t.without("c") for n, t in whole.items()}, JOBS[job], continual=True)
    top.run()
    model = top.give(whole).model()
    assert "c" in model.schema.names and not model.earlier
    assert not top.coordinator.monitor.curve.points, "old rows were scored as new ones"


@pytest.mark.parametrize(
    ("job", "kind", "chunk"),
    [
        ("linear", "two", 25),
        ("linear", "quantity", 500),
        ("given", "three", 100),
        ("trees", "two", 125),
    ],
)
def test_a_device_relearns_when_its_labels_change_their_meaning(job, kind, chunk):
    top = Living(JOBS[job], rows=1500, kind=kind, devices=3)
    (before, _), (others, _) = top.errors("d0"), top.errors("d1")
    for number in range(500 // chunk):
        top.append(d0=top.draw(chunk, sign=-1))
        if number == 1:
            top.restart_agent("d0")
            top.run()
        if top.errors("d0", sign=-1)[0] > 0.5:
            assert top.status("d0").drifted and "'d0'" in top.status().drift.detail
    assert max(top.errors("d0", sign=-1)) < 2 * before + 0.02
    assert max(top.errors("d1")) < 1.1 * others + 0.015
    for _ in range(3):
        top.append(d0=top.draw(60, sign=-1))
    assert not top.status("d0").drifted


def test_a_spell_of_senseless_labels_costs_no_model_and_no_rows():
    top = Living(Job(lam=1e-3), rows=1000, devices=2)
    before, _ = top.errors("d0")
    for _ in range(4):
        rows = top.draw(50)
        top.append(d0=replace(rows, target=top.random.permutation(rows.target)))
        assert top.status("d0").drifted and max(top.errors("d0")) < before + 0.02
    for _ in range(3):
        top.append(d0=top.draw(50))
    assert not top.status("d0").drifted and top.status("d0").rows == 1350


def test_a_spell_of_one_class_that_is_mistaken_sets_no_rows_aside():
    top = Living(Job(lam=1e-3), rows=600, kind="three", devices=2)
    rows = top.draw(900)
    rows = rows.take(np.flatnonzero(rows.target == 0)[:150])
    top.append(d0=replace(rows, target=np.tile([1.0, 2.0], 75)))
    assert top.status("d0").drifted and top.status("d0").rows == 750


def test_too_few_rows_to_tell_are_not_called_no_drift():
    top = Living(Job(lam=1e-3), rows=200, devices=2)
    top.append(d0=top.draw(6, sign=-1))
    assert "too early to tell" in top.status().drift.headline
    top = Living(Job(lam=1e-3), rows=200, devices=2)
    top.append(d0=top.draw(80))
    assert "no drift" in top.status().drift.headline


def test_the_models_of_another_job_are_taken_even_if_they_are_worse():
    top = Living(Job(), kind="quantity", devices=2)
    before, _ = top.errors("d0")
    assert top.restart_coordinator(Job(lam=100.0, ridge=100.0, regularizer="mean")).converged
    assert min(top.errors("d0")) > 3 * before


@pytest.mark.parametrize("job", JOBS)
def test_a_new_class_sets_no_rows_aside(job):
    top = Living(JOBS[job], rows=500, devices=2)
    for _ in range(3):
        rows = top.draw(100)
        rows.numbers[::3, 3], rows.target[::3] = rows.numbers[::3, 3] / 4 + 4, 2
        top.append(d0=rows)
    assert top.in_use.schema.classes == ("0", "1", "2") and top.status("d0").rows == 800


def test_rows_that_were_set_aside_come_back_once_the_labels_are_corrected():
    top = Living(Job(lam=1e-3), rows=600, devices=2)
    right, old = top.draw(300), top.tables["d0"]
    top.append(d0=replace(right, target=1 - right.target))
    assert top.status("d0").rows == 300 and top.status("d0").drifted
    top.change(d0=joined([old, right]))
    assert top.status("d0").rows == 900 and not top.status("d0").drifted
    assert max(top.errors("d0")) < 0.06


def test_labels_that_change_while_the_agent_is_stopped_are_named():
    top = Living(Job(lam=1e-3), rows=600, devices=2)
    top.tables["d0"] = joined([top.tables["d0"], top.draw(200, sign=-1)])
    top.restart_agent("d0")
    top.run()
    assert top.status("d0").drifted and max(top.errors("d0", sign=-1)) < 0.08


def test_a_device_that_returns_without_a_new_column_is_still_scored():
    top = Living(Job(lam=1e-3), rows=200)
    top.leave("d3")
    top.restart_coordinator()
    wider = {n: t.with_column("e", top.random.normal(size=200)) for n, t in top.tables.items()}
    del wider["d3"]
    top.change(**wider)
    assert "e" in top.come_back("d3").model().of("d3").schema.names
    assert max(top.errors("d3")) < 0.06
