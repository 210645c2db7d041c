"""Random faults never make the gap a lie, and once they stop the run reaches the optimum."""

import pytest

from fedmocha.coordinator.scheduler import Scheduler
from fedmocha.methods.dual.client import DualClient
from fedmocha.optimize import screening
from fedmocha.optimize.problem import Problem
from support.chaos import run_fault_plan


@pytest.mark.parametrize(
    "first", [0, 10, 20, *(pytest.param(n, marks=pytest.mark.slow) for n in range(30, 100, 10))]
)
def test_fault_plans(first):
    assert sum(run_fault_plan(seed) for seed in range(first, first + 10)) > 0


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(211, id="a readmitted device starts warm"),
        pytest.param(2512, id="an offer is lost after training has ended"),
        pytest.param(2073, id="a device is forgotten just after it reconnects"),
    ],
)
def test_rare_fault_plans(seed):
    assert run_fault_plan(seed) > 0


def count_repeats(monkeypatch):
    receive = Scheduler.receive

    def forgetful(self, numbers, *others):
        unanswered = self._unanswered.copy()
        taken = [] if numbers[0] in self._answered else receive(self, numbers, *others)
        self._unanswered = unanswered
        return taken

    monkeypatch.setattr(Scheduler, "receive", forgetful)


def keep_old_bounds(monkeypatch):
    monkeypatch.setattr(Problem, "forget_bounds", lambda self: None)


def believe_everything(monkeypatch):
    monkeypatch.setattr(screening, "_ROUNDING", 1e9)


def guess_the_base(monkeypatch):
    bases = DualClient._bases

    def careless(self, members, request):
        return [each or self._latest() for each in bases(self, members, request)]

    monkeypatch.setattr(DualClient, "_bases", careless)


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
            run_fault_plan(seed)
    assert caught.value.__notes__[0].startswith("seed ")
