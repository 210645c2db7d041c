"""New models against those that they would replace, over the whole fleet."""

from collections.abc import Iterable
from typing import NamedTuple

from fedmocha.coordinator.online_metrics import error_of
from fedmocha.core.figures import count, error_text
from fedmocha.protocol.messages import Challenge, ErrorSums


class Verdict(NamedTuple):
    accepted: bool
    text: str


TOO_FEW = Verdict(False, "Most devices left while it tuned, so the earlier settings stay.")


def judge(challenges: Iterable[Challenge], *, classes: bool) -> Verdict:
    pooled = sum(challenges, Challenge(0.0, ErrorSums()))
    if not (rows := pooled.excess.rows):
        return Verdict(True, "No device had a model of the earlier settings to compare.")
    measure = "error" if classes else "RMSE"
    old, new = (
        error_text(error_of(ErrorSums(rows, total), classes=classes), measure)
        for total in (pooled.before, pooled.before + pooled.excess.total)
    )
    which = "of the devices' newest" if pooled.seen else "that neither had seen"
    figures = f"{new} against {old}, on {count(rows, 'row')} {which}"
    if pooled.is_clearly_worse(classes=classes):
        return Verdict(False, f"New models did worse ({figures}), so the earlier settings stay.")
    noise = ", which is not clearly worse" if pooled.excess.total > 0 else ""
    return Verdict(True, f"The new models replaced the old: {figures}{noise}.")
