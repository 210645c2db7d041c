"""Is the model any good? Its error on held-out rows, beside that of doing nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from fedmocha.coordinator.plan.validation import Validated
from fedmocha.coordinator.report import Verdict
from fedmocha.core.figures import against_naive, beside_naive, count, error_text, found_text
from fedmocha.core.metrics import Scores
from fedmocha.core.words import quote

_FEW_FOUND = 0.2  # Of the rarer class's rows.


@dataclass(frozen=True)
class Quality:
    held_out: Validated
    """The test rows if there are any, or else those of tuning."""
    tested: bool
    blocks: Sequence[float]
    classes: Sequence[str]

    @classmethod
    def of(
        cls, tests: Sequence[Scores], validated: Validated | None, classes: Sequence[str]
    ) -> "Quality | None":
        blocks = validated.blocks if validated else ()
        naive = [each.naive_error for each in tests if each.naive_error is not None]
        if not tests:
            return cls(validated, False, blocks, classes) if validated else None
        if len(naive) < len(tests):  # Earlier releases did not measure it.
            return None
        totals = Validated(
            error=fmean(each.error for each in tests),
            naive_error=fmean(naive),
            rows=sum(each.rows for each in tests),
            devices=len(tests),
            rare_rows=sum(each.rare_rows for each in tests),
            rare_found=sum(each.rare_found for each in tests),
        )
        return cls(totals, True, blocks, classes)

    def verdict(self, rare_class: str) -> Verdict:
        held_out, measure = self.held_out, "error" if self.classes else "RMSE"
        outcome, _ = against_naive(held_out.error, held_out.naive_error)
        figures = beside_naive(held_out.error, held_out.naive_error, measure)
        headline = f"{'Test' if self.tested else 'Held-out'} {figures}"
        level, details = {"better": "good", "tie": "warning", "worse": "bad"}[outcome], []
        if held_out.rare_rows:
            details.append(found_text(held_out.rare_found, held_out.rare_rows, quote(rare_class)))
            if level == "good" and held_out.rare_found < _FEW_FOUND * held_out.rare_rows:
                level = "warning"
        rows = count(held_out.rows, "test row" if self.tested else "row")
        how = "" if self.tested else " that tuning held out"
        details.append(
            f"That is on {rows}{how}, as a mean over {count(held_out.devices, 'device')}."
        )
        if len(self.blocks) > 1:
            low, high = (error_text(end(self.blocks), measure) for end in (min, max))
            details.append(
                f"Over tuning's {len(self.blocks)} blocks of time, it ran from {low} to {high}."
            )
        return Verdict(level, headline, " ".join(details))
