"""What is shown of boosted trees: how many there are, and how far their values are shared."""

from fedmocha.coordinator.report import Facts, Report
from fedmocha.core.figures import count


class TreesReport(Report):
    while_training = "Trees are added for as long as they help."

    def job_text(self) -> str:
        return self._after_loss("boosted trees")

    def outcome(self, result: Facts, cost: str) -> str:
        text = super().outcome(result, cost)
        return f"{text}: {count(result['trees']['count'], 'tree')}" if "trees" in result else text

    def settings(self, result: Facts) -> str:
        if "trees" not in result:
            return ""
        if (pull := result["trees"]["pull"]) is None:
            return "Every device has the fleet's values in them."
        return f"Each device has its own values in them, with a pull of {pull:g} to the fleet's."
