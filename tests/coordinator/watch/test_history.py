import json
import math
from dataclasses import replace

import numpy as np
import pytest

from fedmocha.coordinator.history import History, Outcome
from fedmocha.core.errors import InputError
from support.runs import history_of, record


def stored(history):
    return json.dumps(history.to_json(), allow_nan=False)


def test_a_hundred_thousand_rounds_stay_small_and_cover_the_whole_run():
    history = history_of(record(i, "r" * 30, gap=1 / i) for i in range(1, 100_001))

    rounds = [each.round for each in history.curve()]
    assert 256 < len(rounds) < 650
    assert rounds[0] == 1 and rounds[-100:] == list(range(99_901, 100_001))
    assert np.diff(rounds).min() >= 1 and np.diff(rounds).max() < 400
    assert len(stored(history)) < 80_000


def test_a_hundred_thousand_devices_stay_small_even_when_outcomes_are_random():
    rng = np.random.default_rng(0)
    history = history_of(
        replace(record(i), outcomes=rng.integers(1, 5, 100_000, np.uint8).tobytes())
        for i in range(1, 201)
    )

    assert sum(len(each.outcomes) for each in history.curve()) <= 2**20
    assert len(history.curve()) == 200
    assert len(stored(history)) < 500_000


def test_a_restored_history_goes_on_as_if_it_had_never_stopped():
    records = [record(i, "rpm" + "l" * (i // 1450), gap=1 / i) for i in range(1, 3000)]
    records[1480] = replace(records[1480], deadline=math.inf, gap=None)
    before = history_of(records[:1500])

    restored = History.from_json(json.loads(stored(before)))

    assert restored.curve() == before.curve()
    for each in records[1500:]:
        restored.add(each)
    assert restored.curve() == history_of(records).curve()


def test_an_empty_history_can_be_stored():
    assert History.from_json(History().to_json()).curve() == []


def test_forgetting_erases_one_device_only():
    history = history_of([record(1, "r"), record(2, "rml")])

    history.forget(1)

    assert [list(each.outcomes) for each in history.recent] == [
        [Outcome.REPLIED],
        [Outcome.REPLIED, Outcome.ABSENT, Outcome.LATE],
    ]


def test_a_newer_format_is_refused_by_name():
    with pytest.raises(InputError, match="version 2"):
        History.from_json(History().to_json() | {"version": 2})
