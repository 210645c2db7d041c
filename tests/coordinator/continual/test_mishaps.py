"""A month's mishaps break none of the three rules, for any method; planted bugs do."""

import pytest

from fedmocha.api.replay import Replay
from fedmocha.coordinator.continual import champion as in_use
from fedmocha.device_agent.champion import Champion
from fedmocha.device_agent.files.followed import FollowedRows
from fedmocha.methods.private.spent import SpentRows
from support.mishaps import METHODS, run_mishaps


@pytest.mark.parametrize("method", METHODS)
def test_mishaps(method):
    assert all(run_mishaps(method, seed) for seed in range(4))


@pytest.mark.parametrize(
    ("method", "seed"),
    [
        pytest.param("trees", 611, id="a slow rewrite shows dropped rows of the old meaning"),
        pytest.param("minibatch", 599, id="a device declines its model and is then held back"),
        pytest.param("minibatch", 368, id="another device's labels change their meaning"),
        pytest.param("dual", 409, id="they do so before the first training has ended"),
        pytest.param("dual", 917, id="a device relearns while another is away"),
        pytest.param("private", 37, id="a late device makes a batch by itself"),
        pytest.param("private", 665, id="a small batch gives a wild model"),
    ],
)
def test_rare_coincidences(method, seed):
    assert run_mishaps(method, seed)


def take_every_model(monkeypatch):
    monkeypatch.setattr(Champion, "_refusal_of", lambda *_: "")


def never_relearn(monkeypatch):
    monkeypatch.setattr(Champion, "_relearn_if_need_be", lambda *_: None)


def drop_the_absent(monkeypatch):
    monkeypatch.setattr(in_use, "_updated", lambda before, offered, takers: offered)


def pass_over_rotated_files(monkeypatch):
    monkeypatch.setattr(FollowedRows, "_read_siblings", lambda *_, **__: None)


def forget_what_was_spent(monkeypatch):
    spend = SpentRows.spend
    monkeypatch.setattr(SpentRows, "spend", lambda _, rows: spend(SpentRows(), rows))


def know_no_replay(monkeypatch):
    monkeypatch.setattr(Replay, "after", lambda _, batch: (None, [batch]))


def lose_the_model_at_boot(monkeypatch):
    monkeypatch.setattr("fedmocha.api.device.saved_model", lambda _: None)


@pytest.mark.parametrize(
    ("plant", "method", "first_seed", "symptom"),
    [
        (take_every_model, "trees", 6, "got worse"),
        (never_relearn, "private", 19, "has not relearned"),
        (drop_the_absent, "private", 26, "on the coordinator was taken away"),
        (pass_over_rotated_files, "private", 4, "has [0-9]+ of [0-9]+ rows"),
        (forget_what_was_spent, "private", 0, "spent a row twice"),
        (know_no_replay, "private", 0, "has [0-9]+ of [0-9]+ rows"),
        (lose_the_model_at_boot, "minibatch", 0, "on the device was taken away"),
    ],
)
def test_a_planted_bug_is_caught_and_its_seed_named(
    monkeypatch, plant, method, first_seed, symptom
):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom) as caught:
        for seed in range(first_seed, first_seed + 60):
            run_mishaps(method, seed)
    assert caught.value.__notes__[0].startswith("seed ")
