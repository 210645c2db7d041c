"""Did it help? The job's own models against each baseline, on the same held-out rows."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fedmocha.coordinator.member import Member
from fedmocha.core.arrays import Array
from fedmocha.core.figures import count, error_text
from fedmocha.core.job import REGRESSION_LOSSES, Job
from fedmocha.core.metrics import Scores

RIVALS = {
    "local": "training alone",
    "global": "one shared model",
    "intercepts": "one shared model with an intercept a device",
}
OWN = "multi-task"
_MEASURES = {
    "logistic": "log loss",
    "softmax": "log loss",
    "squared": "RMSE",
    "huber": "Huber loss",
}
_CONFIDENCE = 0.975  # Each side of a 95% interval.
_FEW_DEVICES = 5
# A difference below this share is within what the tolerances of training leave open.
_NEGLIGIBLE = 0.005


@dataclass(frozen=True)
class Match:
    """Against one baseline, in the comparison's measure."""

    baseline: str
    own: float
    theirs: float
    noise: float | None
    """Half the width of a 95% interval for the difference; None if the rows are too few for one."""
    outcome: str
    """`better`, `tie` or `worse`."""
    better: int
    equal: int
    worse: int
    """Devices."""


@dataclass(frozen=True)
class Comparison:
    measure: str
    devices: list[Member]
    """Those that scored every model."""
    own: list[Scores]
    """Theirs under the job's own model, on the same rows."""
    by_rows: bool
    """A device counts by its rows in each figure."""
    matches: list[Match]
    losers: dict[str, list[str]]
    """For each baseline, the devices on which it does better, the greatest difference first."""
    figures: dict[str, Array]
    """Of each of `devices` in the measure, under each baseline and under `OWN`."""

    @property
    def rows(self) -> int:
        return sum(each.rows for each in self.own)

    @property
    def is_old(self) -> bool:
        return any(each.scores.compared != each.scores.test for each in self.devices)

    @property
    def deciding(self) -> Match:
        """The baseline that the job's own models fare worst against."""
        order = ("worse", "tie", "better")
        return min(self.matches, key=lambda each: (order.index(each.outcome), each.theirs))

    @property
    def headline(self) -> str:
        match = self.deciding
        rival = RIVALS[match.baseline]
        if match.outcome == "better":
            return f"{1 - match.own / match.theirs:.0%} less {self.measure} than {rival}"
        return f"Worse than {rival}" if match.outcome == "worse" else f"A tie with {rival}"

    def detail(self, fleet: int, cut_short: Collection[str]) -> str:
        figures = [
            f"{error_text(each.theirs, self.measure)} for {RIVALS[each.baseline]}"
            for each in self.matches
        ]
        measure = f"{self.measure}, weighted by rows," if self.by_rows else self.measure
        text = (
            f"Test {measure} {error_text(self.matches[0].own, self.measure)}, against "
            f"{_in_words(figures)}, on {count(self.rows, 'row')} of {len(self.devices):,} of "
            f"{count(fleet, 'device')}."
        )
        if self.deciding.outcome == "tie":
            text += " The difference is within noise."
        if self.is_old:
            text += " Rows have come since, and these figures are from before them."
        return f"{text} {cut_short_text(cut_short)}".strip()


def cut_short_text(cut_short: Collection[str]) -> str:
    parts = [f"the {name} baseline" if name in RIVALS else name for name in cut_short]
    return f"Cut short, and perhaps not at its best: {_in_words(parts)}." if parts else ""


def _in_words(parts: Sequence[str]) -> str:
    return " and ".join([", ".join(parts[:-1]), parts[-1]] if len(parts) > 1 else parts)


def compare(job: Job, devices: Iterable[Member]) -> Comparison | None:
    tested = [device for device in devices if device.scores.compared and device.scores.baselines]
    names = [name for name in RIVALS if any(name in each.scores.baselines for each in tested)]
    common = [device for device in tested if len(device.scores.baselines) == len(names)]
    if not common:
        return None
    own = [device.scores.compared for device in common if device.scores.compared]
    rivals = {name: [device.scores.baselines[name] for device in common] for name in names}
    measure = _MEASURES.get(job.loss or "", "error")
    # Results of format 1 have the error alone.
    exact = all(each.loss is not None for scores in (own, *rivals.values()) for each in scores)
    if not exact:
        measure = "RMSE" if job.loss in REGRESSION_LOSSES else "error"
    elif job.class_weight == "balanced" and job.loss not in REGRESSION_LOSSES:
        measure = f"balanced {measure}"
    rows = np.array([each.rows for each in own], np.float64)
    shares = rows / rows.sum() if job.weighting == "row" else np.full(len(own), 1 / len(own))
    ours = _figures(own, exact, measure)
    matches, losers, figures = [], {}, {OWN: ours[0]}
    for name, scores in rivals.items():
        theirs = _figures(scores, exact, measure)
        figures[name] = theirs[0]
        matches.append(_match(name, ours, theirs, shares))
        worst = np.argsort(theirs[0] - ours[0], kind="stable")[: matches[-1].worse]
        losers[name] = [common[i].name for i in worst]
    return Comparison(measure, common, own, job.weighting == "row", matches, losers, figures)


def _figures(scores: Sequence[Scores], exact: bool, measure: str) -> tuple[Array, Array]:
    """Each device's figure, and its standard error."""
    if not exact:
        return np.array([each.error for each in scores]), np.full(len(scores), np.inf)
    values, spreads, rows = np.array([(s.loss, s.loss_spread or 0, s.rows) for s in scores]).T
    errors = np.where(rows > 1, spreads / np.sqrt(np.maximum(rows - 1, 1)), np.inf)
    if measure != "RMSE":
        return values, errors
    # The loss is in the scale that the device learns in, and its error in the user's units.
    rmse = np.array([each.error for each in scores])
    return rmse, errors / np.maximum(2 * values, 1e-300) * np.maximum(rmse, 1e-300)


def _match(
    name: str, ours: tuple[Array, Array], theirs: tuple[Array, Array], shares: Array
) -> Match:
    from scipy.special import stdtrit

    lead, devices = theirs[0] - ours[0], len(shares)
    mean, noise = float(shares @ lead), math.inf
    if devices > 1:
        variance = shares**2 @ (lead - mean) ** 2 * devices / (devices - 1)
        noise = float(stdtrit(devices - 1, _CONFIDENCE) * np.sqrt(variance))
    if devices < _FEW_DEVICES:
        # So few devices say little of the noise, but their rows bound it.
        noise = min(noise, 2 * float(np.linalg.norm(shares * np.hypot(ours[1], theirs[1]))))
    own, rival = float(shares @ ours[0]), float(shares @ theirs[0])
    clear = abs(mean) > max(noise, _NEGLIGIBLE * rival)
    return Match(
        baseline=name,
        own=own,
        theirs=rival,
        noise=noise if math.isfinite(noise) else None,
        outcome="tie" if not clear else "better" if mean > 0 else "worse",
        better=int((lead > 0).sum()),
        equal=int((lead == 0).sum()),
        worse=int((lead < 0).sum()),
    )
