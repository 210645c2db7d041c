"""An honest coordinator need only subtract: no two of a device's figures may isolate a few rows.

The property test looks at messages alone, so it holds however a device comes to keep the rule.
"""

import random
from itertools import combinations, compress

import numpy as np
import pytest

from fedmocha.core.job import Job
from fedmocha.data.table import Declaration, Table, Text
from fedmocha.device_agent.link.state import stored_disclosures
from fedmocha.protocol.messages import DataAppended, DataChanged, FitResult
from fedmocha.protocol.outline import Summary
from fedmocha.tables.pieces import joined
from support.chaos import as_stored
from support.tabletop import Tabletop

NAMES = ("a", "b", "c", "sometimes", "seldom")
CHANCES = (1, 1, 1, 0.8, 0.25)


def person(chance):
    cells = [chance.gauss(0, 1) if chance.random() < each else np.nan for each in CHANCES]
    return (*cells, float(cells[0] + chance.gauss(0, 1) > 0))


def table_of(rows):
    cells = np.array(rows)
    return Table(cells[:, :-1], NAMES, Text(("well", "ill"), cells[:, -1].astype(np.intp)))


class Clinic(Tabletop):
    """The device `d`, whose rows change and whose record of disclosures is on disk."""

    def __init__(self, folder, seed, job=None, rows=40):
        self.folder, self.chance = folder, random.Random(seed)
        self.rows, other = ([person(self.chance) for _ in range(n)] for n in (rows, 60))
        self.salts = random.Random(seed)
        self.ever, self.checkpoints = list(self.rows), []
        fleet = {"other": table_of(other), "d": table_of(self.rows)}
        super().__init__(fleet, job or Job(lam=0.1), continual=True, min_rows=10)
        self.run()

    def join(self, name, table, **options):
        if name == "d":
            options["disclosures"] = stored_disclosures(self.folder)
            options["salt"] = self.salts.randbytes(16)
        super().join(name, table, **options)

    def newcomer(self):
        self.ever.append(person(self.chance))
        return self.ever[-1]

    def change(self, rows):
        self.rows = rows
        self.give({"d": table_of(rows)})

    def kill(self):
        """It comes back with any of its checkpoints, or none."""
        self.checkpoints.append(as_stored(self.agents["d"].holder.snapshot()))
        saved = self.chance.choice([*self.checkpoints, None])
        self.post(self.coordinator.disconnected("d", self.now))
        self.join("d", table_of(self.rows), min_rows=10, saved=saved)
        self.run()

    def sent(self, kind):
        return [each for name, each in self.said if name == "d" and isinstance(each, kind)]

    def disturb(self):
        chance, rows = self.chance, list(self.rows)
        event = chance.choice(["append", "insert", "delete", "edit", "kill", "slide", "undo"])
        before, self.before = getattr(self, "before", rows), list(rows)
        for _ in range(chance.choice([1, 1, 1, 2, 3, 6])):
            place = chance.randrange(len(rows))
            if event in ("append", "slide"):
                rows = [*rows[event == "slide" :], self.newcomer()]
            elif event == "insert":
                rows.insert(chance.choice([0, place]), self.newcomer())
            elif event == "delete" and len(rows) > 25:
                del rows[place]
            elif event == "edit":
                rows[place] = (chance.gauss(0, 1), *rows[place][1:])
                self.ever.append(rows[place])
        if event == "kill":
            self.kill()
        else:
            self.change([*before, self.newcomer()] if event == "undo" else rows)


def sums(summary):
    """For each column: its filled cells, their sum, and the sum of their squares."""
    filled = summary.rows - np.array(summary.empty_cells or [0] * len(NAMES))
    means, spreads = summary.means.astype(float), summary.spreads.astype(float)
    return np.array([filled, filled * means, filled * (means**2 + spreads**2)])


def isolated(one, other, cells):
    """The columns in which two summaries differ by one or two of these cells, gained or lost."""
    found = []
    for name, change, column in zip(NAMES, (sums(one) - sums(other)).T, cells.T, strict=False):
        column = np.unique(column[~np.isnan(column)])
        terms = np.array([column**0, column, column**2]).T
        terms = np.vstack([terms, -terms, np.zeros(3)])
        misses = abs(terms[:, None] + terms - change).max(axis=2)
        if abs(change).max() > 1e-3 and misses.min() < 1e-4:
            found.append(name)
    return found


@pytest.mark.parametrize("seed", range(16))
def test_no_two_summaries_isolate_a_few_rows(tmp_path, seed):
    clinic = Clinic(tmp_path, seed, Job(lam=0.1, test_fraction=0.25 * (seed % 4 == 3)))
    for _ in range(14):
        clinic.disturb()
    summaries = list({each.means.tobytes(): each for each in clinic.sent(Summary)}.values())
    assert len(summaries) > 2
    for one, other in combinations(summaries, 2):
        assert not isolated(one, other, np.array(clinic.ever))
    assert all(each.live.rows >= 5 for each in clinic.sent(DataChanged) if each.live)


@pytest.mark.parametrize("seed", range(20))
def test_no_two_sets_of_rows_in_use_are_a_few_rows_apart_in_any_column(tmp_path, seed, monkeypatch):
    """And a deleted row is in none that comes after. The last seeds append without summaries."""
    monkeypatch.setattr("fedmocha.device_agent.local_dataset.MOST_APPENDED", 1.0)
    clinic, used = Clinic(tmp_path, seed), []
    for step in range(14):
        if seed >= 16 and step % 3 < 2:
            clinic.change([*clinic.rows, clinic.newcomer(), *(complete(clinic) for _ in range(5))])
        else:
            clinic.disturb()
        if clinic.coordinator.devices["d"].status == "enrolled":
            version = clinic.agents["d"].holder.data.data_version
            numbers = joined([version.dataset.table, *version.appended]).numbers
            # The first three cells are always filled, and name a row.
            rows = [tuple(row[:3]) for row in numbers]
            used.append([set(compress(rows, ~np.isnan(column))) for column in numbers.T])
            assert set(rows) <= {row[:3] for row in clinic.rows}
            assert len(rows) >= len(clinic.rows) - 15
    for one, other in combinations(used, 2):
        for ours, theirs in zip(one, other, strict=True):
            assert max(len(ours - theirs), len(theirs - ours)) not in range(1, 5)
    assert seed < 16 or clinic.sent(DataAppended)


def test_the_property_test_finds_the_rows_of_a_device_that_does_not_hide_them():
    chance = random.Random(0)
    rows = [person(chance) for _ in range(41)]
    top = Tabletop({"d": table_of(rows[1:])}, Job(lam=0.1), continual=True, min_rows=1)
    top.run()
    top.give({"d": table_of(rows)})
    one, other = (each for _, each in top.said if isinstance(each, Summary))
    assert {"a", "b", "c"} <= set(isolated(one, other, np.array(rows)))


def complete(clinic):
    clinic.ever.append((*(clinic.chance.gauss(0, 1) for _ in NAMES), 1.0))
    return clinic.ever[-1]


def test_a_row_at_the_top_of_the_file_waits_for_four_more(tmp_path):
    clinic = Clinic(tmp_path, 0)
    for count in range(1, 6):
        clinic.change([complete(clinic), *clinic.rows])
        assert clinic.coordinator.devices["d"].rows == (45 if count == 5 else 40)


def test_a_deleted_row_leaves_at_once_with_four_others_which_come_back(tmp_path):
    clinic = Clinic(tmp_path, 0)
    clinic.change(clinic.rows[:7] + clinic.rows[8:])
    assert clinic.coordinator.devices["d"].rows == 35
    clinic.change(clinic.rows + [complete(clinic) for _ in range(10)])
    assert clinic.coordinator.devices["d"].rows == 49


def test_a_row_that_was_waiting_at_a_kill_goes_on_waiting(tmp_path):
    clinic = Clinic(tmp_path, 0)
    clinic.change([*clinic.rows, complete(clinic)])
    clinic.post(clinic.coordinator.disconnected("d", clinic.now))
    clinic.join("d", table_of(clinic.rows), min_rows=10)
    clinic.run()
    assert len({each.means.tobytes() for each in clinic.sent(Summary)}) == 1
    assert clinic.coordinator.devices["d"].rows == 40


def test_a_device_that_lost_its_folder_sends_no_second_exact_summary(tmp_path):
    clinic = Clinic(tmp_path, 0)
    (tmp_path / "disclosed.npz").unlink()
    clinic.post(clinic.coordinator.disconnected("d", clinic.now))
    clinic.join("d", table_of([*clinic.rows, complete(clinic)]), min_rows=10)
    clinic.run()
    assert not isolated(*clinic.sent(Summary), np.array(clinic.ever))


def test_a_cell_that_is_alone_among_the_new_rows_waits_and_its_row_does_not(tmp_path):
    clinic = Clinic(tmp_path, 0)
    new = [(*complete(clinic)[:4], np.nan, 0.0) for _ in range(5)]
    clinic.change([*clinic.rows, complete(clinic), *new])
    first, last = clinic.sent(Summary)
    assert last.rows == 46 and sums(last)[0, 4] == sums(first)[0, 4]


def test_one_row_more_is_not_shown_by_a_file_in_another_form(tmp_path):
    clinic = Clinic(tmp_path, 0)
    clinic.change([tuple(np.round(row, 3)) for row in [*clinic.rows, complete(clinic)]])
    assert {each.rows for each in clinic.sent(Summary)} == {40}


@pytest.mark.parametrize("loss", ["hinge", "logistic"])
def test_the_first_v_of_new_rows_is_not_the_last_but_for_a_few_of_them(tmp_path, loss):
    """Even where the device has no time to work, and so sends the α that it kept."""
    clinic = Clinic(tmp_path, 1, Job(lam=0.1, loss=loss), rows=80)
    client = clinic.agents["d"].holder.seat.client
    before = dict(
        zip(client.examples.datasets[0].table.numbers[:, 0], client._latest().alpha[0], strict=True)
    )
    clinic.say("d", clinic.agents["d"].replace_table(table_of(clinic.rows[1:])))
    clinic.run(lambda: clinic.agents["d"].holder.seat.client is not client)
    client = clinic.agents["d"].holder.seat.client
    kept = np.array([before[each] for each in client.examples.datasets[0].table.numbers[:, 0]])
    ratios = client._latest().alpha[0][kept != 0] / kept[kept != 0]
    assert len(np.unique(ratios.round(6))) >= 5 and np.median(ratios) > 0.7


def test_nor_is_it_where_rows_are_appended_without_a_summary(tmp_path):
    clinic = Clinic(tmp_path, 1, Job(lam=0.1, loss="logistic"), rows=80)
    holder = clinic.agents["d"].holder
    client = holder.seat.client
    before = client._latest().alpha[0]
    rows = clinic.rows + [complete(clinic) for _ in range(5)]
    clinic.say("d", clinic.agents["d"].replace_table(table_of(rows)))
    clinic.run(lambda: holder.seat.client is not client)
    ratios = holder.seat.client._latest().alpha[0][:80] / before
    assert clinic.sent(DataAppended) and len(np.unique(ratios.round(6))) >= 40


def test_appended_rows_are_on_record_before_they_are_told_of(tmp_path):
    """So a device that is then killed, and loses one of them, does not come back a row short."""
    clinic = Clinic(tmp_path, 0, rows=80)
    clinic.change(clinic.rows + [complete(clinic) for _ in range(6)])
    assert [each.rows for each in clinic.sent(DataAppended)] == [86]
    clinic.rows.pop()
    clinic.kill()
    assert clinic.coordinator.devices["d"].rows <= 80


def test_rows_that_arrive_twice_are_not_scored_a_row_apart(tmp_path):
    clinic = Clinic(tmp_path, 0)
    clinic.frozen.add("d")
    old, new = clinic.rows, [complete(clinic) for _ in range(7)]
    for rows in (old + new[:6], old, old + new):
        clinic.say("d", clinic.agents["d"].replace_table(table_of(rows)))
    assert [each.live.rows for each in clinic.sent(DataChanged) if each.live] == [6]


def test_a_row_that_comes_and_goes_is_not_scored_five_times(tmp_path):
    clinic = Clinic(tmp_path, 0)
    old, new = clinic.rows, complete(clinic)
    for _ in range(6):
        clinic.change([*old, new])
        clinic.change(old)
    assert not any(each.live for each in clinic.sent(DataChanged))


@pytest.mark.parametrize("seed", range(4))
def test_with_test_rows_a_deletion_takes_few_others_out(tmp_path, seed):
    clinic = Clinic(tmp_path, seed, Job(lam=0.1, test_fraction=0.2), rows=70)
    for _ in range(6):
        place = clinic.chance.randrange(len(clinic.rows))
        clinic.change(clinic.rows[:place] + clinic.rows[place + 1 :])
        device = clinic.coordinator.devices["d"]
        assert device.rows + device.test_rows >= len(clinic.rows) - 16
    for one, other in combinations(clinic.sent(Summary), 2):
        assert not isolated(one, other, np.array(clinic.ever))


def test_one_note_among_copies_of_another_waits():
    def notes(cells):
        levels, codes = np.unique(cells, return_inverse=True)
        x = np.random.default_rng(0).normal(size=(len(cells), 1))
        text, said = {"note": Text(tuple(levels.tolist()), codes)}, {"note": Declaration("text")}
        return Table(x, ("a",), np.sign(x[:, 0]), text, declared=said)

    words = ["fever", "cough", "pregnant", "overdose", "anxiety", "dizzy"]
    old = [" ".join(each) for each in combinations(words, 2)] + ["nothing to report"] * 30
    top = Tabletop({"d": notes(old), "e": notes(old)}, Job(lam=0.1), continual=True, min_rows=10)
    top.run()
    top.give({"d": notes([*old, "pregnant overdose anxiety", *["nothing to report"] * 4])})
    first, last = (each for name, each in top.said if name == "d" and isinstance(each, Summary))
    assert (first.rows, last.rows) == (45, 50) and first.free_text == last.free_text


def test_a_trees_level_is_no_exact_mean_once_rows_have_changed():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(70, 2)), random.normal(size=70)
    fleet = {name: Table(x[:60], ("a", "b"), y[:60]) for name in "de"}
    top = Tabletop(fleet, Job(model="trees"), continual=True, min_rows=10)
    top.run()
    top.said.clear()
    top.give({"d": Table(x, ("a", "b"), y)})
    replies = [each for name, each in top.said if name == "d" and isinstance(each, FitResult)]
    scales = [scale for each in replies for scale in each.payload.scales]
    edges = top.coordinator.model().bin_edges
    exact = y.std() * (edges.scale / y.std()) ** (2 / 72)
    assert scales and all(abs(scale - exact) > 1e-4 for scale in scales)


def test_no_score_is_of_fewer_than_five_test_rows(tmp_path):
    clinic = Clinic(tmp_path, 0, Job(lam=0.1, test_fraction=0.25), rows=12)
    scores = clinic.coordinator.devices["d"].scores
    assert scores.train.rows == 12 and scores.test is None
