"""New models against those that they would replace, on rows that neither has seen."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from fedmocha.coordinator.online_metrics import error_of
from fedmocha.core.figures import count, error_text
from fedmocha.protocol.messages import Challenge, ErrorSums

# New models lose if their errors are greater by this many standard errors, and by this share.
_ERRORS, _SHARE = 2.0, 0.1


class Verdict(NamedTuple):
    accepted: bool
    text: str


def judge(challenges: Iterable[Challenge], *, classes: bool) -> Verdict:
    before, excess = 0.0, ErrorSums()
    for each in challenges:
        before, excess = before + each.before, excess + each.excess
    if not excess.rows:
        return Verdict(True, "There were no unseen rows to check the new models on.")
    measure = "error" if classes else "RMSE"
    old, new = (
        error_text(error_of(ErrorSums(excess.rows, total), classes=classes), measure)
        for total in (before, before + excess.total)
    )
    figures = f"{new} against {old}, on {count(excess.rows, 'row')} that neither had seen"
    if excess.mean > max(_ERRORS * math.sqrt(excess.variance), _SHARE * before / excess.rows):
        return Verdict(False, f"New models did worse ({figures}), so the earlier settings stay.")
    return Verdict(True, f"The new models replaced the old: {figures}.")
