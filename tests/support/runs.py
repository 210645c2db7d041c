"""Rounds and runs written by hand, for tests of what the operator is shown."""

from dataclasses import replace
from types import SimpleNamespace

from fedmocha.coordinator.history import History, RoundRecord
from fedmocha.coordinator.member import DeviceTiming, Member, MemberStatus, Scorecard, Timings
from fedmocha.coordinator.results.run import Run
from fedmocha.coordinator.watch.views import Views
from fedmocha.core.job import Job
from fedmocha.core.metrics import Scores
from fedmocha.methods.dual.report import DualReport


def record(number, outcomes="r", gap=0.1, activity="training"):
    """A round of one second, with a letter of the timeline for each device."""
    return RoundRecord(
        round=number,
        seconds=float(number),
        activity=activity,
        primal=1.0,
        dual=None if gap is None else 1 - gap,
        gap=gap,
        deadline=1.0,
        sigma_prime=1.0,
        replied=sum(letter in "rpl" for letter in outcomes),
        enrolled=sum(letter != "." for letter in outcomes),
        outcomes=bytes(map(".rplm".index, outcomes)),
    )


def history_of(records):
    history = History()
    for each in records:
        history.add(each)
    return history


def device(name, number, **facts):
    facts = {"standing": "enrolled", "connected": True, "rows": 50, "last_round": 1} | facts
    timing, card = (
        kind(**{key: facts.pop(key) for key in kind.__match_args__ if key in facts})
        for kind in (DeviceTiming, Scorecard)
    )
    card.compared = card.test if card.baselines else None
    timings = Timings()
    timings.add(number, timing)
    return Member(name, number, timings, MemberStatus(facts.pop("standing")), scores=card, **facts)


def scores(error):
    return Scores(1000, error, None, None, None, error, (error * (1 - error)) ** 0.5)


def weightless(relationships=None):
    """A model that is not linear."""
    return SimpleNamespace(relationships=relationships)


def views_of(devices=(), records=(), **facts):
    history = history_of(records)
    last = history.recent[-1] if history.recent else record(0, gap=None)
    job = facts.pop("job", Job(loss="hinge", lam=0.1))
    run = Run(
        job=job,
        report=DualReport(job),
        phase="training",
        activity=last.activity,
        converged=False,
        round=last.round,
        gap=last.gap,
        primal=last.primal,
        dual=last.dual,
        sigma_prime=1.0,
        deadline=1.0,
        bytes_up=1200,
        bytes_down=3400,
        expected=len(devices),
        devices={each.name: each for each in devices},
        history=history,
        trials=[],
        model=lambda: None,
        live=True,
    )
    return Views(lambda: replace(run, **facts))
