"""What is shown of boosted trees: how many there are, and how far their values are shared."""

from collections.abc import Sequence

from fedmocha.coordinator.report import Facts, Report
from fedmocha.core.figures import count
from fedmocha.core.words import listing


class TreesReport(Report):
    panels = ("errors", "columns", "classes")
    how_missed = "would do better alone"
    while_training = "Trees are added for as long as they help."

    def job_text(self) -> str:
        return self._after_loss("boosted trees")

    def what_is_learned(self) -> str:
        if not self.facts.get("trees", {}).get("count"):
            return ""
        trees = count(self.facts["trees"]["count"], "tree")
        return f"The forest has {trees}. {self.settings(self.facts)}"

    def validation_curve(self) -> Sequence[tuple[int, float]]:
        return [
            (trees, error) for trees, error in self.facts.get("trees", {}).get("validation", ())
        ]

    def missed(self) -> Sequence[str]:
        return tuple(self.facts.get("trees", {}).get("underserved", ()))

    def missed_advice(self, names: str) -> str:
        return f"The forest was grown without {names}, which would do clearly better alone."

    def outcome(self, result: Facts, cost: str) -> str:
        text = super().outcome(result, cost)
        return f"{text}: {count(result['trees']['count'], 'tree')}" if "trees" in result else text

    def settings(self, result: Facts) -> str:
        if "trees" not in result:
            return ""
        trees = result["trees"]
        if (shrinkage := trees["pull"]) is None:
            text = "Every device has the fleet's values in them"
        else:
            text = f"Each device has its own values in them, with a shrinkage of {shrinkage:g}"
        if apart := trees.get("apart"):
            text += f", except for {listing(apart)}, for which the forest was grown again"
        if underserved := trees.get("underserved"):
            return f"{text}. {self.missed_advice(listing(underserved))}"
        return f"{text}."
