"""What is shown of private training: the budgets, and nothing that tells of a device's rows."""

from collections.abc import Sequence
from typing import Any

from fedmocha.coordinator.report import Facts, Report
from fedmocha.core.words import listing
from fedmocha.methods.private.budget import STEPS


class PrivateReport(Report):
    while_training = f"Private training takes {STEPS} rounds."
    when_converged = ("Finished", "Private training has no gap to prove.")
    loss_reason = "since each row's pull is bounded"
    withheld = ("rows", "test_rows", "empty_cells", "round_trip")
    why_no_comparison = "No score leaves a private device."
    why_no_test_rows = "None may be, in private training."

    @property
    def _privacy(self) -> Facts:
        """Empty until training has started."""
        return self.facts.get("privacy") or {}

    def job_text(self) -> str:
        return f"private, with ε {self.job.epsilon:g} and δ {self.job.delta:g}"

    def learned_from(self, rows: int) -> str:
        return "noisy sums over the rows"

    def missed(self) -> Sequence[str]:
        return list(self._privacy.get("missed", ()))

    def missed_advice(self, names: str) -> str:
        return (
            f"The last batch had nothing from {names}. Unspent rows go into the next batch, which "
            "`fedmocha retrain` opens."
        )

    def fleet_status(self, *, finished: bool) -> dict[str, Any]:
        status: dict[str, Any] = {"epsilon": self.job.epsilon, "delta": self.job.delta}
        if not self._privacy:
            return status
        detail = self._spending()
        if finished:
            detail += (
                " `fedmocha retrain` trains on the rows that have come since, with a new budget."
            )
        status["epsilon_spent"] = max(self._spent(), default=None)
        status["privacy"] = {
            "level": "warning" if self._privacy["no_new_rows"] else "good",
            "headline": f"Each {'window' if self.job.window else 'row'} is private",
            "detail": detail,
        }
        return status

    def device_status(self, name: str) -> Facts:
        return dict(self._privacy.get("devices", {}).get(name, {}))

    def settings(self, result: Facts) -> str:
        if not self._privacy:
            return ""
        return f"{self._spending()} No error is measured, since none may leave."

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
