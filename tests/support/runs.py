"""Rounds and runs written by hand, for tests of what the operator is shown."""

from fedmocha.coordinator.history import History
from fedmocha.coordinator.record import RoundRecord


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
