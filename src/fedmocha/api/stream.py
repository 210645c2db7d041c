"""A model's current answer, for an app that has one sample at a time."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from fedmocha.core.errors import InputError
from fedmocha.models.forecasting import history_used
from fedmocha.preprocessing.guards import sampling_steps
from fedmocha.preprocessing.windows import parse_window
from fedmocha.protocol.outline import Outlook, Schema

_FEWEST_FOR_A_FORECAST = 3

Answer = Callable[[list[Any]], Any]


class Stream:
    """It holds only the samples that the answer needs. It is for one thread."""

    def __init__(self, answer: Answer, fewest: int, most: int) -> None:
        self._answer, self._fewest = answer, fewest
        self._samples: deque[Any] = deque(maxlen=most)

    def push(self, sample: Any) -> Any:
        """Returns the answer as of this sample, or None while there are not enough. A sample that
        is refused is not kept."""
        sample = dict(sample) if isinstance(sample, Mapping) else list(sample)
        samples = [*self._samples, sample]
        answer = self._answer(samples) if len(samples) >= self._fewest else None
        self._samples.append(sample)
        return answer


def forecasts_stream(outlook: Outlook, forecast: Answer) -> Stream:
    if outlook.known:
        raise InputError("this model needs the future of some columns: give `forecast` those rows")
    return Stream(forecast, _FEWEST_FOR_A_FORECAST, history_used(outlook))


def windows_stream(schema: Schema, predict: Answer) -> Stream:
    if not schema.window:
        raise InputError("this model scores each row by itself: give that to `predict`")
    window = parse_window(schema.window)
    steps = sampling_steps(schema) or (1.0,)
    fewest, most = (
        window.rows or round(window.seconds / each) for each in (max(steps), min(steps))
    )

    def latest(samples: list[Any]) -> Any:
        answer = predict(samples)[-1:].tolist()[0]
        return None if isinstance(answer, float) and math.isnan(answer) else answer

    return Stream(latest, fewest, most + most // 4)
