"""Is the model any good? Its error on held-out rows, beside that of doing nothing."""

from collections.abc import Sequence

import numpy as np

from fedmocha.coordinator.plan.validation import Validated
from fedmocha.coordinator.report import Verdict
from fedmocha.coordinator.results.horizons import share_held
from fedmocha.coordinator.results.run import Run
from fedmocha.core.figures import against_naive, beside_naive, count, error_text, found_text
from fedmocha.core.metrics import Scores
from fedmocha.core.words import quote

_LEVELS = {"better": "good", "tie": "warning", "worse": "bad"}
_FEW_FOUND = 0.2  # Of the rarer class's rows.


def held_out(run: Run, tests: Sequence[Scores]) -> Validated | None:
    """The figures of the test rows if there are any, or else of tuning's."""
    if not tests:
        return run.validated
    if any(each.naive_error is None for each in tests):  # Earlier releases did not measure it.
        return None
    figures = np.array(
        [(s.error, s.naive_error, s.rows, s.rare_rows, s.rare_found) for s in tests]
    ).T
    return Validated.of_devices(figures[0], figures[1], figures[2:], bool(run.classes))


def quality(run: Run, tests: Sequence[Scores]) -> Verdict | None:
    if (found := held_out(run, tests)) is None:
        return run.report.quality(run.classes)
    measure = "error" if run.classes else "RMSE"
    figures = beside_naive(
        found.error, found.naive_error, measure, found.noise, forecasts=bool(run.job.forecast)
    )
    level, details = _LEVELS[against_naive(found.error, found.naive_error, found.noise)[0]], []
    if found.rare_rows:
        details.append(found_text(found.rare_found, found.rare_rows, quote(run.rare_class)))
    if level == "good" and found.rare_found < _FEW_FOUND * found.rare_rows:
        level = "warning"
    elif level != "good" and run.classes and run.job.class_weight == "balanced":
        level = "neutral"
        details.append("Balanced classes trade more mistakes for finding the rare ones.")
    rows = (
        count(found.rows, "test row")
        if tests
        else f"{count(found.rows, 'row')} that tuning held out"
    )
    over = f", as a mean over {found.devices:,} devices" if found.devices > 1 else ""
    details.append(f"That is on {rows}{over}.")
    if run.validated and len(blocks := run.validated.blocks) > 1:
        low, high = (error_text(end(blocks), measure) for end in (min, max))
        cut = ", cut class by class" if run.classes else ""
        details.append(
            f"Over tuning's {len(blocks)} blocks of time{cut}, it ran from {low} to {high}."
        )
    if (held := share_held(tests)) is not None:
        details.append(f"Intervals of 90% held {held:.0%} of the values.")
    return Verdict(level, f"{'Test' if tests else 'Held-out'} {figures}", " ".join(details))
