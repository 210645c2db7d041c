"""What is shown of private training: the budgets and the noisy score."""

import math
from collections.abc import Sequence
from typing import Any

from fedmocha.coordinator.report import Facts, Report, Verdict
from fedmocha.core.figures import error_text
from fedmocha.core.words import listing, quote
from fedmocha.methods.private.budget import STEPS
from fedmocha.methods.private.score import NoisyScore

_STRONG_EPSILON, _WEAK_EPSILON, _BOUNDLESS_EPSILON = 4.0, 10.0, 20.0


def _quality(score: NoisyScore, classes: Sequence[str]) -> Verdict:
    def text(figure: float) -> str:
        figure = max(figure, 0.0)
        return f"{figure:.1%}" if classes else error_text(float(f"{figure:.2g}"), "RMSE")

    gain, level, words = score.naive_error - score.error, "warning", "not clearly better than"
    if abs(gain) > score.margin:
        level, words = ("good", "less than") if gain > 0 else ("bad", "worse than")
    measure = "Error" if classes else "Mean miss"
    answer = "always giving " + ("each device's commonest class" if classes else "the fleet's mean")
    if score.naive_margin < score.naive_error / 3:
        headline = (
            f"{measure} about {text(score.error)}, {words} {answer} ({text(score.naive_error)})"
        )
        detail = (
            f"Noise may move the difference by {text(score.margin)}, and each figure by "
            f"{text(score.naive_margin)}."
        )
    elif level == "warning":
        headline = f"Too noisy to tell whether it beats {answer}"
        detail = "More rows, or a larger `epsilon=`, would tell."
    else:
        headline = f"{measure} {words} {answer}, by about {text(abs(gain))}"
        detail = f"Noise may move that by {text(score.margin)}, and hides the figures themselves."
    if score.margin < score.rare_share / 2:
        share = score.found_share / score.rare_share
        noise = score.margin / score.rare_share / math.sqrt(2)
        found = f"{max(share - noise, 0):.0%} to {min(share + noise, 1):.0%}"
        detail += f" It finds {found} of the rows of {quote(classes[int(score.rare_class)])}."
    detail += (
        " That is the released models, on the rows of the last batch. `fedmocha evaluate` on a "
        "device scores its finished model exactly."
    )
    return Verdict(level, headline, detail)


class PrivateReport(Report):
    while_training = f"Private training takes {STEPS} rounds."
    panels = ()  # Noise would pass for findings among the weights.
    when_converged = ("neutral", "Finished", "More rounds would need more of the budget.")
    loss_reason = "since each row's pull is bounded"
    withheld = ("rows", "test_rows", "empty_cells", "round_trip")
    why_no_comparison = "No exact score leaves a private device."
    why_no_test_rows = "None may be, in private training."

    @property
    def _privacy(self) -> Facts:
        """Empty until training has started."""
        return self.facts.get("privacy") or {}

    def job_text(self) -> str:
        return f"private, with ε {self.job.epsilon:g} and δ {self.job.delta:g}"

    def learned_from(self, rows: int) -> str:
        return "noisy sums over the rows"

    def quality(self, classes: Sequence[str]) -> Verdict | None:
        score = self._privacy.get("score")
        return _quality(NoisyScore(**score), classes) if score else None

    def missed(self) -> Sequence[str]:
        return list(self._privacy.get("missed", ()))

    def missed_advice(self, names: str) -> str:
        return (
            f"The last batch had nothing from {names}. Unspent rows go into a running fleet's next "
            "batch."
        )

    def fleet_status(self, *, idle: bool) -> dict[str, Any]:
        status: dict[str, Any] = {"epsilon": self.job.epsilon, "delta": self.job.delta}
        if not self._privacy:
            return status
        detail = f"{self._spending()} {self._meaning()}"
        if idle:
            detail += (
                " `fedmocha retrain --state DIR` trains on the rows that have come since, with a "
                "new budget."
            )
        status["epsilon_spent"] = max(self._spent(), default=None)
        level, headline = "good", f"Each {self._unit} is private"
        if self._epsilon > _WEAK_EPSILON:
            level, headline = "warning", f"At ε {self._epsilon:.3g}, little is promised"
        elif self._epsilon > _STRONG_EPSILON:
            level, headline = "neutral", f"Each {self._unit} is private, loosely"
        level = "warning" if self._privacy["no_new_rows"] else level
        status["privacy"] = {"level": level, "headline": headline, "detail": detail}
        return status

    def device_status(self, name: str) -> Facts:
        return dict(self._privacy.get("devices", {}).get(name, {}))

    def settings(self, result: Facts) -> str:
        return self._spending() if self._privacy else ""

    @property
    def _unit(self) -> str:
        return "window" if self.job.window else "row"

    @property
    def _epsilon(self) -> float:
        """The most that a device has spent or, until one has spent any, may."""
        return max(self._spent(), default=0.0) or self.job.epsilon or 0.0

    def _meaning(self) -> str:
        odds = "all but any number of"
        if self._epsilon < _BOUNDLESS_EPSILON:
            factor = math.exp(self._epsilon)
            odds = f"at most {factor:,.0f}" if factor >= 10 else f"at most {factor:.3g}"
        return (
            f"So one {self._unit} can make what its device sends {odds} times as likely, but for a "
            "chance of δ. A smaller ε hides more, and adds more noise."
        )

    def _spent(self) -> list[float]:
        return [each["epsilon_spent"] for each in self._privacy["devices"].values()]

    def _spending(self) -> str:
        asked = f"Each device is asked for at most ε {self.job.epsilon:g} and δ {self.job.delta:g}"
        if not (spent := self._spent()):
            return f"{asked}, and none has spent any."
        least, most = f"{min(spent):.3g}", f"{max(spent):.3g}"
        text = f"{asked}, and has spent ε {least if least == most else f'{least} to {most}'}."
        if self._privacy["no_new_rows"]:
            text += " There were too few new rows, so every model stays, and they wait for more."
        if missed := self.missed():
            text += (
                f" The last batch had no gradient from {listing(missed)}; a device without a model "
                "of its own has the fleet's."
            )
        return text
