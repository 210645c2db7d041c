"""Random faults never make the gap a lie, and once they stop the run reaches the optimum."""

import pytest

from fedmocha.coordinator import batch
from fedmocha.coordinator.problem import Problem
from fedmocha.coordinator.rounds import Rounds
from fedmocha.device_agent.work import Work
from support.chaos import weather


@pytest.mark.parametrize("first", range(0, 100, 10))
def test_storms(first):
    assert sum(weather(seed) for seed in range(first, first + 10)) > 0


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(211, id="a readmitted device starts warm"),
        pytest.param(2512, id="an offer is lost after training has ended"),
        pytest.param(2073, id="a device is forgotten just after it reconnects"),
    ],
)
def test_rare_storms(seed):
    assert weather(seed) > 0


def count_repeats(monkeypatch):
    accept = Rounds.accept

    def forgetful(self, fit, device, reply, now):
        unanswered = self._unanswered.get(device.name)
        counted = accept(self, fit, device, reply, now)
        if counted:
            self._unanswered[device.name] = unanswered
        return counted

    monkeypatch.setattr(Rounds, "accept", forgetful)


def keep_old_bounds(monkeypatch):
    monkeypatch.setattr(Problem, "forget_bounds", lambda self: None)


def believe_everything(monkeypatch):
    monkeypatch.setattr(batch, "_ROUNDING", 1e9)


def guess_the_base(monkeypatch):
    answer = Work.answer

    def careless(self, order, *rest):
        if order.base and order.base not in self.states:
            self.states[order.base] = next(reversed(self.states.values()), self._origin())
        return answer(self, order, *rest)

    monkeypatch.setattr(Work, "answer", careless)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (count_repeats, "v is not the device's"),
        (keep_old_bounds, "the primal is not the model's|the dual exceeds"),
        (guess_the_base, "v is not the device's"),
        (believe_everything, "the primal is not the model's|the dual exceeds"),
    ],
)
def test_a_planted_bug_is_caught_and_its_seed_named(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom) as caught:
        for seed in range(20):
            weather(seed)
    assert caught.value.__notes__[0].startswith("seed ")
