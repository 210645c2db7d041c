"""Appended rows that fit the schema join training without a new summary."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from scipy.sparse import csr_array

from fedmocha.api.added import AddedRows
from fedmocha.coordinator.machine import Coordinator
from fedmocha.core.job import Job
from fedmocha.data.table import Declaration, Table, Text
from fedmocha.device_agent.files.followed import FollowedRows
from fedmocha.device_agent.link.state import stored_disclosures
from fedmocha.methods.registry import METHODS
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import DataAppended, Hello
from fedmocha.protocol.outline import Summary
from fedmocha.tables.pieces import Appended, as_read, as_table, last_rows
from support.chaos import as_stored
from support.tabletop import TIMING, Tabletop

FIRST, ALL = 200, 216
PLAIN = Job(lam=0.01, scale="none", tol=1e-6)


def rows_of(seed, *, classes=False, count=260):
    random = np.random.default_rng(seed)
    x, place = random.normal(size=(count, 3)), random.integers(2, size=count)
    y = x @ [1, -1, seed / 2] + place + random.normal(size=count) / 2
    target = Text(("sit", "walk"), (y > 0.5).astype(int)) if classes else y
    return Table(x, ("a", "b", "c"), target, {"place": Text(("home", "work"), place)})


class Logging(Tabletop):
    """Two devices that have trained on their first rows, and of which `d` gets more."""

    def __init__(self, job=PLAIN, *, first=FIRST, rows=None, classes=False, **options):
        self.rows = rows or rows_of(0, classes=classes)
        self.source, self.options = as_read(self.rows.take(slice(first))), options
        other = rows_of(1, classes=classes)
        super().__init__({"e": other, "d": self.source}, job, continual=True, min_rows=10)
        self.run()
        self.said.clear()

    def join(self, name, table, **options):
        super().join(name, table, **options | (self.options if name == "d" else {}))

    def offer(self, rows):
        self.source = Appended(self.source, rows)
        self.say("d", self.agents["d"].replace_table(self.source))

    def next_rows(self, end):
        return last_rows(self.rows.take(slice(end)), end - len(self.source))

    def grow_to(self, *ends):
        for end in ends:
            self.offer(self.next_rows(end))
            self.run()
        return self.coordinator

    def sent(self, kind):
        return [each for name, each in self.said if name == "d" and isinstance(each, kind)]


def test_four_messages_come_before_the_first_round_and_no_old_row_is_touched(monkeypatch):
    monkeypatch.setattr("fedmocha.device_agent.solver.group.MOST_SMALL_CELLS", 0)
    top, heard, transformed = Logging(), [], []
    receive, rows = top.agents["d"].receive, Transform.rows
    monkeypatch.setattr("fedmocha.device_agent.local_dataset.Dataset", None)
    monkeypatch.setattr("fedmocha.device_agent.local_dataset.fingerprint", None)
    # But for the bounded sample on which the device checks a new model.
    monkeypatch.setattr("fedmocha.device_agent.champion._MOST_COMPARED", 5)

    def noting_rows(transform, table, which):
        transformed.append(len(table if which is None else which))
        return rows(transform, table, which)

    def noting_message(message, meter):
        heard.append(type(message).__name__)
        return receive(message, meter)

    monkeypatch.setattr(Transform, "rows", noting_rows)
    monkeypatch.setattr(top.agents["d"], "receive", noting_message)
    assert top.grow_to(205).converged and top.coordinator.devices["d"].rows == 205
    said = [type(each).__name__ for each in top.sent(object)]
    assert said[:3] == ["DataChanged", "DataAppended", "FitResult"] and set(transformed) == {5}
    assert heard[:3] == ["PullData", "Setup", "FitRequest"] and top.agents["d"].holder.caught_up


@pytest.mark.parametrize("test_fraction", [0.0, 0.2])
@pytest.mark.parametrize("loss", ["squared", "hinge", "logistic"])
def test_it_reaches_the_optimum_of_a_fresh_fit(loss, test_fraction, monkeypatch):
    if test_fraction:  # A large device's design matrix grows in place.
        monkeypatch.setattr("fedmocha.device_agent.solver.group.MOST_SMALL_CELLS", 0)
    job, classes = replace(PLAIN, loss=loss, test_fraction=test_fraction), loss != "squared"
    top, fresh = Logging(job, classes=classes), Logging(job, first=ALL, classes=classes)
    wanted = fresh.coordinator.model().weights
    distance = abs(top.coordinator.model().weights - wanted).max()
    grown = top.grow_to(205, 210, ALL)
    assert grown.converged and len(top.sent(DataAppended)) == 3 and not top.sent(Summary)
    assert grown.model().weights == pytest.approx(wanted, abs=distance / 10)
    device = grown.devices["d"]
    assert (device.rows, device.test_rows) == ((160, 56) if test_fraction else (ALL, 0))
    assert device.scores.train.rows == ALL
    assert not test_fraction or device.scores.test.rows == 56


@pytest.mark.parametrize("test_fraction", [0.0, 0.2])
def test_trees_are_fitted_on_the_new_rows_as_after_a_summary(test_fraction, monkeypatch):
    """Trees have no one optimum. The new rows are shifted, so that leaving them out would show."""
    job, rows = Job(model="trees", test_fraction=test_fraction), rows_of(0)
    rows.target[FIRST:] += 3
    top, new = Logging(job, rows=rows), rows.take(slice(FIRST, ALL))

    def bias():
        return np.mean(new.target - top.agents["d"].model.scores(new)[0])

    before, scores = bias(), top.grow_to(ALL).devices["d"].scores
    appended = bias()
    assert top.sent(DataAppended) and not top.sent(Summary) and scores.train.rows == ALL
    assert not test_fraction or scores.test.rows == 56
    monkeypatch.setattr("fedmocha.device_agent.local_dataset.MOST_APPENDED", 0.0)
    top = Logging(job, rows=rows)
    top.grow_to(ALL)
    assert top.sent(Summary) and appended < before - 0.1
    assert appended == pytest.approx(bias(), abs=(before - appended) / 3)


def with_times(rows):
    days = np.datetime64("2024-01-01T00:00") + np.arange(len(rows)) * np.timedelta64(7, "h")
    when = Text(tuple(map(str, days)), np.arange(len(rows)))
    return replace(rows, text={"when": when} | rows.text)


def with_notes(rows):
    words = ["fever", "cough", "dizzy", "tired", "rash", "chills", "pain", "sleepy"]
    notes = [" ".join(each) for each in permutations(words, 3)][: len(rows)]
    rows = rows.with_column("note", Text(tuple(notes), np.arange(len(rows))))
    return replace(rows, declared={"note": Declaration("text")})


KINDS = {
    "times": with_times,
    "free text": with_notes,
    "sparse": lambda rows: Table(csr_array(rows.numbers), None, rows.target),
    "three classes": lambda rows: replace(rows, target=np.digitize(rows.target, [0, 1]) * 1.0),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_table_is_fitted_as_after_a_summary(kind, monkeypatch):
    fleet, models = {name: KINDS[kind](rows_of(seed)) for seed, name in enumerate("de")}, []
    for share in (0.1, 0.0):
        monkeypatch.setattr("fedmocha.device_agent.local_dataset.MOST_APPENDED", share)
        first = as_read(fleet["d"].take(slice(FIRST)))
        top = Tabletop(fleet | {"d": first}, PLAIN, continual=True, min_rows=10)
        models.append(top.run().model().weights)
        rows = last_rows(fleet["d"].take(slice(ALL)), ALL - FIRST)
        models.append(top.give({"d": Appended(first, rows)}).model().weights)
        assert any(isinstance(each, DataAppended) for _, each in top.said) == bool(share)
    before, appended, _, summarised = models
    assert abs(appended - summarised).max() < abs(before - summarised).max() / 10


def changed(rows, column=None, cells=None, **fields):
    numbers = rows.numbers.copy()
    if column is not None:
        numbers[: len(cells), column] = cells
    return replace(rows, numbers=numbers, **fields)


ODD = {
    "label": lambda rows: changed(rows, target=Text(("cycle",), np.zeros(6, int))),
    "category": lambda rows: changed(rows, text={"place": Text(("gym",), np.zeros(6, int))}),
    "wild cell": lambda rows: changed(rows, 0, [1e6]),
    "code": lambda rows: changed(rows, 1, [-999]),
    "few cells": lambda rows: changed(rows, 2, [np.nan] * 3),
}


@pytest.mark.parametrize("odd", ODD)
def test_what_the_fleet_has_not_seen_takes_a_summary(odd):
    top = Logging(classes=True)
    top.offer(ODD[odd](top.next_rows(206)))
    top.run()
    assert top.sent(Summary) and not top.sent(DataAppended)


def test_an_empty_cell_takes_none_if_five_others_are_filled():
    top = Logging()
    top.offer(changed(top.next_rows(206), 2, [np.nan]))
    assert top.run().devices["d"].rows == 206 and not top.sent(Summary)


def test_growth_by_a_tenth_takes_a_summary_and_appending_then_goes_on():
    top = Logging()
    top.grow_to(210, 220, 225, 230)
    counts = [(type(each), each.rows) for each in top.sent(Summary | DataAppended)]
    assert counts == [(DataAppended, 210), (DataAppended, 220), (Summary, 225), (DataAppended, 230)]


def test_identifiers_stay_out_of_the_new_rows():
    rows = rows_of(0)
    rows = rows.with_column("patient_id", np.random.default_rng(0).permutation(260) + 1000.0)
    top = Tabletop({"d": rows.take(slice(FIRST))}, PLAIN, continual=True, min_rows=10)
    top.run()
    top.give({"d": rows.take(slice(ALL))})
    (appended,) = top.agents["d"].holder.data.data_version.appended
    assert np.isnan(appended.column("patient_id")).all()


@pytest.mark.parametrize("test_fraction", [0.0, 0.2])
def test_a_restart_with_the_same_file_is_the_same_data_version(tmp_path, test_fraction):
    path, rows = tmp_path / "d.csv", rows_of(0, classes=True)

    def write(start, end):
        columns = *rows.numbers.T.round(4), np.asarray(rows.text["place"]), np.asarray(rows.target)
        with path.open("a") as file:
            for line in list(zip(*columns, strict=True))[start:end]:
                print(*line, sep=",", file=file)

    path.write_text("a,b,c,place,label\n")
    write(0, FIRST)
    source, job = FollowedRows(path), replace(PLAIN, test_fraction=test_fraction)
    top = Logging(job, rows=source.read(), classes=True, disclosures=stored_disclosures(tmp_path))
    for start, end in ((FIRST, 206), (206, ALL), (ALL, ALL + 2)):
        write(start, end)
        top.give({"d": source.poll()})
    version, last_round = top.sent(DataAppended)[-1].data_version, top.coordinator.round
    saved, top.options = as_stored(top.agents["d"].holder.snapshot()), {}
    top.post(top.coordinator.disconnected("d", top.now))
    disclosures = stored_disclosures(tmp_path)
    top.join("d", FollowedRows(path).read(), min_rows=10, saved=saved, disclosures=disclosures)
    assert top.run().round == last_round and top.sent(Hello)[-1].data_version == version
    assert not top.sent(Summary)


@pytest.mark.parametrize("waiting", [0, 3])
def test_a_restarted_coordinator_gets_a_summary_of_the_appended_rows_too(waiting):
    top = Logging()
    saved = as_stored(top.grow_to(210).snapshot())
    if waiting:
        top.grow_to(210 + waiting)
    top.coordinator = Coordinator(METHODS, PLAIN, 2, TIMING, 2, saved, continual=True)
    for name, agent in top.agents.items():
        top.say(name, [agent.hello()])
    assert top.run().converged and [each.rows for each in top.sent(Summary)] == [210]


def test_rows_that_are_appended_just_as_the_fleet_retrains_are_summarised():
    top = Logging()
    top.frozen.add("d")
    top.offer(top.next_rows(210))
    top.run(lambda: top.unread["d"])
    top.post(top.coordinator.retrain(top.now))
    top.frozen.clear()
    assert top.run().converged and top.sent(DataAppended) and top.sent(Summary)[-1].rows == 210


@pytest.mark.parametrize("rows", [FIRST - 1, 10**9])
def test_counts_that_no_append_could_give_are_not_believed(rows):
    top = Logging()
    sends = top.coordinator.receive("d", DataAppended(7, rows, 0), top.now)
    assert sends[0][1].wants_summary and top.coordinator.devices["d"].rows == FIRST


def test_added_rows_come_apart_from_the_others_unless_one_has_no_label(tmp_path):
    added, x = AddedRows(tmp_path, None, (), None, None, private=False), np.eye(9)
    added.add(x[:3], [1, 2, 1])
    added.poll()
    added.add(x[3:5], [2, 1])
    grown = added.poll()
    assert isinstance(grown, Appended) and as_table(grown).numbers.tolist() == x[:5].tolist()
    added.add(x[5:7], [2, np.nan])
    added.poll()
    added.add(x[7:], [1, 2])
    assert added.poll().places.tolist() == [0, 1, 2, 3, 4, 5, 7, 8]
    added.close()


def test_a_quantitys_interval_follows_the_errors_on_rows_that_arrive():
    def rows(seed, later_noise):
        random = np.random.default_rng(seed)
        x, noise = random.normal(size=(520, 2)), np.where(np.arange(520) < 400, 1.0, later_noise)
        return Table(x, ("a", "b"), x @ [3, -2] + noise * random.normal(size=520))

    fleet = {"calm": rows(0, 1.0), "also calm": rows(1, 1.0), "rough": rows(2, 2.0)}
    top = Tabletop({n: each.take(slice(400)) for n, each in fleet.items()}, Job(), continual=True)
    top.run()
    for end in range(430, 521, 30):
        top.give({name: each.take(slice(end)) for name, each in fleet.items()})
    widths = {
        name: np.ptp(agent.model.interval(np.zeros(1), None, 0.9)) / (2 * 1.645)
        for name, agent in top.agents.items()
    }
    assert widths == pytest.approx({"calm": 1, "also calm": 1, "rough": 2}, rel=0.25)
