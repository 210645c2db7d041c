"""No row is spent twice, and no row decides whether another is spent."""

import os
import stat
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fedmocha.cli.main import main
from fedmocha.methods.private.frames import first_frame
from fedmocha.methods.private.messages import Query
from support.private import OnDisk, request_for

pytestmark = pytest.mark.usefixtures("no_noise")
COLUMNS = {
    "*": {"range": [-5, 5]},
    "smoker": {"values": ["Yes", "No"]},
    "label": {"values": [0, 1]},
}


def people(count, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(count, 3)).round(4), columns=["a", "b", "c"])
    return frame.assign(smoker=random.choice(["Yes", "No"], count), label=np.arange(count) % 2)


class Site(OnDisk):
    """A device on a file, whose first batch has had the rows that it starts with."""

    def __init__(self, folder, frame, columns=COLUMNS, **keywords):
        folder.mkdir(exist_ok=True)
        self.file, self.batch = folder / "rows.csv", 0
        frame.to_csv(self.file, index=False)
        super().__init__(folder / "state", columns, file=self.file, **keywords)
        self.begin()
        self.first = self.count(0)

    def spends_of(self, *frames):
        """The rows in the next batch, once the file has been written anew."""
        pd.concat(frames).to_csv(self.file, index=False)
        self.restart()
        self.batch += 1
        return self.count(self.batch)


EXPORTS = {
    "another order": lambda old: old.sample(frac=1, random_state=1),
    "other columns' order": lambda old: old[["label", "c", "smoker", "b", "a"]],
    "a renamed column": lambda old: old.rename(columns={"a": "weight"}),
    "fewer decimals": lambda old: old.round(2),
    "other spellings": lambda old: old.assign(smoker=old.smoker.str.lower(), label=old.label * 1.0),
    "single precision": lambda old: old.astype({"a": np.float32}).astype({"a": float}),
    "other units": lambda old: old.assign(a=old.a * 0.3),
    "other units in two columns": lambda old: old.assign(a=old.a * 0.3, b=old.b - 1),
    "a few rows rounded": lambda old: pd.concat([old[:8].round(1), old[8:]]),
    "a few cells edited": lambda old: old.assign(b=old.b.mask(old.index < 4, 3.21)),
    "twice over": lambda old: pd.concat([old, old]),
    "again with fewer decimals": lambda old: pd.concat([old, old.round(3)]),
    "an overlap": lambda old: pd.concat([old, old[-20:]]),
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
@pytest.mark.parametrize("moved", [False, True], ids=["in place", "moved"])
def test_a_file_that_is_exported_again_is_not_spent_again(tmp_path, export, moved):
    old, later = people(100), people(30, 1)
    with Site(tmp_path, old) as site:
        assert site.first == 100
        again = export(old)
        again = again.sample(frac=1, random_state=2) if moved else again
        assert site.spends_of(again) == 0
        # And what is appended to that is new.
        later = later.rename(columns={"a": "weight"}) if "weight" in again else later
        assert site.spends_of(again, later) == 30


def test_new_rows_at_the_top_of_a_sorted_export_are_spent_and_the_old_are_not(tmp_path):
    old, new = people(100), people(20, 1)
    with Site(tmp_path, old) as site:
        assert site.spends_of(new, old.sort_values("a")) == 20
        assert site.spends_of(old, new) == 0


def patients(count, seed):
    """Many have equal cells."""
    frame = people(count, seed)
    return frame.assign(a=frame.a.round(), b=frame.b.round(), c=0)


@pytest.mark.parametrize("count", [5, 60, 500, 5000])
def test_new_people_whose_cells_equal_old_ones_are_spent(tmp_path, count):
    with Site(tmp_path, old := patients(300, 0)) as site:
        assert site.spends_of(old, patients(count, 1)) == count


def test_an_overlap_of_rows_that_take_few_values_is_not_spent(tmp_path):
    with Site(tmp_path, old := patients(300, 0)) as site:
        assert 95 <= site.spends_of(old, old[-120:], patients(100, 1)) <= 100


def test_the_owners_count_holds_for_rows_that_equal_spent_ones(tmp_path):
    with Site(tmp_path, patients(300, 0)) as site:
        new = patients(200, 1)
        new.to_csv(site.file, index=False)
        site.device.vouch(200)
        assert (site.spends_of(new), site.spends_of(new)) == (200, 0)


def test_a_last_row_that_is_corrected_is_not_new(tmp_path):
    with Site(tmp_path, old := people(100)) as site:
        assert site.spends_of(old[:-1], old[-1:].assign(a=1.5, b=2.5), people(9, 1)) == 9


def test_rows_are_carried_over_only_from_a_batch_that_had_one_step(tmp_path):
    def rows_in_the_scales(batch):
        """The constant's part of each row is the same here."""
        frame = replace(first_frame(5, 1.0), scale=np.full(5, 1e9, np.float32))
        query = Query(batch, 1, frame, np.empty(0, np.float32), carry=True)
        return round(site.say(request_for(query))[0].payload.values[5])

    with Site(tmp_path, old := people(30)) as site:
        pd.concat([old, people(8, 1)]).to_csv(site.file, index=False)
        site.restart()
        assert (rows_in_the_scales(1), site.count(1), rows_in_the_scales(2)) == (38, 8, 0)


def test_a_row_that_is_rewritten_in_its_place_is_not_new(tmp_path):
    old, new = people(100), people(20, 1)
    with Site(tmp_path, old) as site:
        assert site.spends_of(old[:40], people(1, 2), old[41:], new) == 20


def test_a_file_that_is_caught_half_rewritten_is_not_spent_once_it_is_whole(tmp_path):
    with Site(tmp_path, old := people(100)) as site:
        assert site.spends_of(old[:10].round(2)) == 0
        assert site.spends_of(old.round(2)) == 0
        assert site.spends_of(old.round(2), people(7, 1)) == 7


@pytest.mark.parametrize("place", [0, 50, 100])
def test_a_row_of_an_earlier_batch_has_no_bearing_on_a_later_one(tmp_path, place):
    old, new, extra = people(100), people(40, 1), people(1, 2)
    with Site(tmp_path / "with", pd.concat([old[:place], extra, old[place:]])) as site:
        assert site.spends_of(old, new) == 40
    with Site(tmp_path / "without", old) as site:
        assert site.spends_of(old, new) == 40


def test_one_spelling_that_becomes_the_commonest_does_not_change_the_other_rows(tmp_path):
    old = people(40).assign(smoker=["Yes", "yes"] * 20)
    with Site(tmp_path, old) as site:
        before = site.ask(3).values
        pd.concat([old, people(1, 1).assign(smoker="yes")]).to_csv(site.file, index=False)
        site.restart()
        assert np.array_equal(site.ask(4).values, before)


STREAM = {"at": {"kind": "time"}, "x": {"range": [-1, 1]}, "label": {"values": [0, 1]}}


def samples(times):
    return pd.DataFrame({"at": times, "x": np.sin(np.arange(len(times))).round(3), "label": 1})


def test_a_timestamp_of_zero_does_not_change_the_unit_of_the_clock(tmp_path):
    milliseconds = 1_700_000_000_000 + 100 * np.arange(200)
    with Site(tmp_path, samples(np.append(milliseconds, 0)), STREAM, window="2s") as site:
        assert site.first == 10


@pytest.mark.parametrize(("clock", "spent"), [({"day_first": True}, (4, 1)), ({}, (0, 0))])
def test_one_more_date_does_not_flip_day_and_month(tmp_path, caplog, clock, spent):
    def dated(days):
        return samples([f"{day} 10:00:{second:02}" for day in days for second in range(8)])

    days = ["03/01/2024", "03/02/2024", "03/03/2024", "03/04/2024"]
    columns = STREAM | {"at": {"kind": "time"} | clock}
    with Site(tmp_path, dated(days), columns, window="10s") as site:
        assert (site.first, site.spends_of(dated([*days, "13/04/2024"]))) == spent
    assert ("day_first" in caplog.text) == (not clock)


def test_windows_are_not_spent_again_in_another_time_zone(tmp_path):
    times = 1.7e9 + np.arange(8000) / 2
    with Site(tmp_path, samples(times), STREAM, window="10s") as site:
        assert (site.first, site.spends_of(samples(times + 60))) == (400, 0)


def test_the_owner_can_vouch_for_the_last_rows_once(tmp_path, caplog):
    old, new = people(100), people(25, 1)
    with Site(tmp_path, old) as site:
        assert site.spends_of(old.round(1), new) == 0 and "fedmocha vouch" in caplog.text
        assert main(["vouch", "25", "--state", str(site.folder)]) == 0
        assert site.spends_of(old.round(1), new) == 25
        assert site.spends_of(old.round(2), new.round(2)) == 0
        site.device.vouch("all")
        assert site.spends_of(old, people(60, 2)) == 60


def test_vouching_needs_a_private_device(tmp_path, capsys):
    assert main(["vouch", "all", "--state", str(tmp_path)]) == 2
    assert "no ledger" in capsys.readouterr().err


def test_a_device_that_takes_over_a_name_spends_nothing_without_its_owners_word(tmp_path):
    x = people(90)
    rows, labels = x.drop(columns="label"), x["label"]
    with OnDisk(tmp_path, COLUMNS) as device:
        device.add(rows[:30], labels[:30])
        device.begin(returning=True)
        assert device.count(0) == 0
        device.add(rows[30:], labels[30:])
        device.restart()
        assert device.count(1) == 0
        device.device.vouch(10)
        device.look()
        assert device.count(2) == 10


def test_a_device_that_has_its_ledger_is_no_stranger_to_its_name(tmp_path):
    x = people(30)
    with OnDisk(tmp_path, COLUMNS) as device:
        device.add(x.drop(columns="label"), x["label"])
        device.restart()
        device.begin(returning=True)
        assert device.count(0) == 30


def test_rows_that_a_restarted_program_adds_again_in_chunks_are_not_new(tmp_path):
    x = people(70)
    rows, labels = x.drop(columns="label"), x["label"]
    with OnDisk(tmp_path, COLUMNS) as device:
        device.add(rows[:50], labels[:50])
        device.restart()
        assert device.count(0) == 50
        for start in range(0, 70, 7):
            device.add(rows[start : start + 7], labels[start : start + 7])
        assert device.count(1) == 20


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot sync a folder")
def test_the_ledgers_rename_is_synced_before_a_sum_leaves(tmp_path, monkeypatch):
    with Site(tmp_path, people(20)) as site:
        synced, fsync = [], os.fsync

        def noting(descriptor):
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):
                synced.append("sent.1" in np.load(site.folder / "ledger.npz"))
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", noting)
        site.ask(1)
        assert synced == [True]
