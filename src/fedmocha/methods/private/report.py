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


def _against_naive(score: NoisyScore) -> tuple[str, str]:
    """A level, and words."""
    gain = score.naive_error - score.error
    if abs(gain) > score.margin:
        return ("good", "less than") if gain > 0 else ("bad", "worse than")
    return "warning", "not clearly better than"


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
        if "score" not in self._privacy:
            return None
        score = NoisyScore(**self._privacy["score"])
        level, words = _against_naive(score)
        error, naive, margin = (
            f"{each:.1%}" if classes else error_text(float(f"{each:.2g}"), "RMSE")
            for each in (score.error, score.naive_error, score.margin)
        )
        measure, answer = ("Error", "commonest class") if classes else ("Mean miss", "mean")
        headline = f"{measure} about {error}, {words} always giving the fleet's {answer} ({naive})"
        details = [f"Noise may move the difference by {margin}."]
        if score.rare_rows and score.margin < score.naive_error:
            share = score.rare_found / score.rare_rows
            noise = score.margin / score.naive_error / math.sqrt(2)
            low, high = max(share - noise, 0), min(share + noise, 1)
            label = quote(classes[int(score.rare_class)])
            details.append(f"It finds {low:.0%} to {high:.0%} of the rows of {label}.")
        details.append(
            "That is the released models, on the rows of the last batch. `fedmocha evaluate` on a "
            "device scores its finished model exactly."
        )
        return Verdict(level, headline, " ".join(details))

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
