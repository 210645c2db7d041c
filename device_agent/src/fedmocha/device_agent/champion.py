"""A device's model in use, and the one rule by which another may take its place.

A new model is taken unless it is clearly worse on the device's newest rows. But one that rests on
far fewer rows is *on trial*: the newest rows are withheld from it, and it must prove itself on
those. That covers a file that has shrunk, and rows that are set aside because the labels have
changed their meaning.
"""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.errors import InputError
from fedmocha.core.figures import count
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.data.table import Table
from fedmocha.device_agent import unseen
from fedmocha.device_agent.data_version import HashedRows, KnownRows
from fedmocha.device_agent.drift import DriftDetector
from fedmocha.models.model import Basis, Model
from fedmocha.preprocessing.cover import NO_COVER, Cover
from fedmocha.protocol.messages import Challenge, Drift, ErrorSums

_MOST_COMPARED, _FEWEST_COMPARED = 500, 20
_MOST_WITHHELD = 200
# Rows are far fewer once half have gone, if that adds this much to the weights a row. A file that
# is being written again passes through every size, so they stay so until nearly all are back.
_FAR_FEWER, _MORE_WEIGHTS_A_ROW, _NEARLY_ALL = 0.5, 0.05, 0.9
# A model on trial wins by so many standard errors, or by being no worse on so many rows.
_PROOF_ERRORS, _PROOF_ROWS = 3.0, 100
# Older rows are set aside once so many have come with twice the usual error, or RMSE.
_FEWEST_TO_RELEARN = 60
_MORE_DEVICES = 1.25
_BOOKMARK_ROWS = 16
_NO_ONES_TERMS = -1  # So that any model counts as one that was ordered.
_NO_ERRORS: Array = np.empty(0)
_log = logging.getLogger(__name__)


def rows_to_withhold(unseen_rows: int) -> int:
    """From a new model, so that it can be compared with the old on rows that it has not seen."""
    spare = min(unseen_rows // 4, _MOST_WITHHELD)
    return spare if spare >= FEWEST_ROWS else 0


class Champion:
    """It is shown the device's rows whenever they change."""

    def __init__(self, model: Model | None, saved: dict[str, Any] | None = None) -> None:
        self.model, self._saved = model, saved
        self._rows: HashedRows | None = None
        self._learned: KnownRows | None = None
        """The rows as they were when the model was taken."""
        self._untrained = 0
        """The last so many of those were not in its training."""
        self._arrived = 0
        """Rows that have come since then, whether or not they are still there."""
        self._drift: DriftDetector | None = None
        self._aside: KnownRows | None = None
        """If the labels have changed their meaning, the rows from before that."""
        self._relearning = False
        """The model is still of the old meaning."""
        self._shrunk = False
        """There are far fewer rows than it was trained on."""
        self._declined: tuple[Model, Basis, int] | None = None
        """The newest model, if it was not taken, as `consider` had it."""

    # The rows

    def see(self, rows: HashedRows) -> tuple[Table | None, Array]:
        """Returns the rows that have just come and the model's errors on them, if it has one."""
        if self.model and self._rows and rows is not self._rows and self._drift is None:
            self._drift = self._first_detector()  # While the rows of its training are at hand.
        before, self._rows = self._rows, rows
        if self.model is None or before is rows:
            return None, _NO_ERRORS
        if before is None:
            self._score(self._resume(rows))
            return None, _NO_ERRORS
        # Rows that come back, as a file is written again, are nothing new.
        return self._score(min(rows.count_after(before), self.unseen))

    def _resume(self, rows: HashedRows) -> int:
        """After a restart. Returns how many rows have come in the meantime."""
        assert self.model is not None
        saved = self._saved or {}
        if self.model.basis is None:
            self.model = replace(self.model, basis=Basis(len(rows)))
        self._learned = _restored(saved.get("rows"), rows) or rows.known()
        self._untrained, self._aside = saved.get("unseen", 0), _restored(saved.get("aside"), rows)
        self._relearning, self._shrunk = saved.get("relearning", False), saved.get("shrunk", False)
        self._drift = DriftDetector.from_json(saved["drift"]) if saved.get("drift") else None
        return rows.count_after(self._learned)

    def _score(self, count: int) -> tuple[Table | None, Array]:
        assert self.model is not None and self._rows is not None
        if not count:
            return None, _NO_ERRORS
        self._arrived += count
        errors = unseen.errors(self.model, arrived := self._rows.last(count))
        if drift := self._drift or self._first_detector():
            self._drift = drift
            drift.add(errors)
            self._follow_drift(drift)
        return arrived, errors

    def _first_detector(self) -> DriftDetector | None:
        """Until rows have come, the usual error is that of training, with a margin."""
        assert self.model is not None and self._rows is not None
        start, learned = len(self._rows) - self._recent, len(self._rows) - self.unseen
        if learned - start < FEWEST_ROWS:
            return None
        rows = self._rows.sample(start, learned, _MOST_COMPARED)
        if len(errors := unseen.errors(self.model, rows)) < FEWEST_ROWS:
            return None
        error, naive = float(errors.mean()), unseen.naive_error(self.model, rows)
        mean = error + min(2 * unseen.optimism(self.model, error, naive), max(naive - error, 0) / 2)
        square = mean if self.model.schema.classes else max(3 * mean**2, float(np.mean(errors**2)))
        weight = min(len(errors), _PROOF_ROWS)
        return DriftDetector(ErrorSums(weight, weight * mean, weight * square))

    def _follow_drift(self, drift: DriftDetector) -> None:
        model, rows, since = self.model, self._rows, drift.since
        assert model is not None and rows is not None
        if since is None and self._relearning:
            _log.info("the model does well again, so it goes back to learning from all rows")
            self._aside, self._relearning = None, False
        start = len(rows) - self._recent
        if since is None or not _FEWEST_TO_RELEARN <= since.rows < len(rows) - start - FEWEST_ROWS:
            return
        if since.mean < drift.usual.mean * (2 if model.schema.classes else 4):
            return
        before = rows.sample(start, len(rows) - since.rows, _MOST_COMPARED)
        try:
            alike = unseen.are_alike(model, before, rows.last(min(since.rows, _MOST_COMPARED)))
        except InputError:
            return
        if alike:
            self._aside, self._relearning = rows.known(len(rows) - since.rows), True
            _log.warning(
                "the labels seem to have changed their meaning %s ago, so the older rows are set "
                "aside while a model is learned from the newer",
                count(since.rows, "row"),
            )

    @property
    def drift(self) -> Drift | None:
        return self._drift.verdict if self._drift else None

    @property
    def unseen(self) -> int:
        """How many of the newest rows the model was not trained on."""
        if self._rows is None or self._learned is None:
            return 0
        return min(self._rows.count_after(self._learned) + self._untrained, len(self._rows))

    @property
    def _recent(self) -> int:
        """How many of the newest rows have labels of the present meaning."""
        if self._rows is None:
            return 0
        return self._rows.count_after(self._aside) if self._aside else len(self._rows)

    def span(self, most: int | None = None) -> tuple[int, int]:
        """Where the rows start and end that the next model is to be trained on. There may be memory
        for so many at `most`."""
        rows = len(self._rows) if self._rows else 0
        usable = min(max(self._recent, 1), rows, most or rows)
        self._shrunk = self._has_shrunk(usable)
        withheld = rows_to_withhold(usable) if self._relearning or self._shrunk else 0
        return rows - usable, rows - withheld

    def forget(self) -> None:
        """Rows have been erased by order, so the next model need not have as many."""
        if self.model is not None:
            self.model = replace(self.model, basis=Basis(terms=_NO_ONES_TERMS))
        self._aside, self._relearning, self._drift = None, False, None
        if self._declined:
            self.consider(*self._declined)

    # The next model

    def _has_shrunk(self, rows: int) -> bool:
        """Whether so many rows are too few, beside those that the model in use was trained on."""
        before = self.model.basis.rows if self.model and self.model.basis else 0
        # Once as many have come again, it is the old model that is behind.
        if rows >= _NEARLY_ALL * before or self._arrived >= before:
            return False
        return self._shrunk or self._are_far_fewer(rows, before)

    def _are_far_fewer(self, rows: int, before: int) -> bool:
        if self.model is None or rows >= _FAR_FEWER * before:
            return False
        return self.model.weights.size * (1 / max(rows, 1) - 1 / before) > _MORE_WEIGHTS_A_ROW

    def challenge(
        self, model: Model, basis: Basis, untrained: int, cover: Cover = NO_COVER
    ) -> Challenge | None:
        """Compare the model in use with one that was not trained on the last `untrained` rows. The
        fairest rows are those that neither has seen."""
        if self.model is None or not self._rows:
            return None
        if (neither := min(self.unseen, untrained)) >= FEWEST_ROWS:
            return unseen.challenge(self.model, model, self._rows.last(neither), cover)
        return self._compare(model, basis, cover)

    def _compare(self, model: Model, basis: Basis, cover: Cover = NO_COVER) -> Challenge | None:
        """On rows that only the new model has seen or, with too few of those, on the newest."""
        old, fresh = self.model, self.unseen
        assert old is not None and self._rows is not None
        wanted = fresh if fresh >= _FEWEST_COMPARED else max(self._recent, 1)
        rows = self._rows.last(min(wanted, _MOST_COMPARED))
        if (found := unseen.challenge(old, model, rows, cover)) is None:
            return None
        flattery = 0.0
        # A larger fleet can share more, which fits the device's own rows less closely.
        if basis.fleet_devices > _MORE_DEVICES * (old.basis.fleet_devices if old.basis else 0):
            error, naive = found.before / found.excess.rows, unseen.naive_error(old, rows)
            flattery = max(len(rows) - fresh, 0) * unseen.optimism(old, error, naive)
        return replace(found, seen=True, optimism=float(f"{flattery:.2g}"))

    def consider(self, model: Model, basis: Basis, untrained: int) -> bool:
        """Take the model, unless that would be a step back. It was not trained on the last
        `untrained` rows."""
        refusal = self._refusal_of(model, basis, untrained)
        if refusal and not self._declined:
            _log.warning("keeping the model that it has, since the newest %s", refusal)
        elif self._declined and not refusal:
            _log.info("the newest model is taken again")
        self._declined = (model, basis, untrained) if refusal else None
        if not refusal:
            if (before := self.model and self.model.basis) and before.terms == basis.terms:
                basis = basis._replace(settled=basis.settled or before.settled)
            self.model = replace(model, basis=basis)
            self._learned = self._rows.known() if self._rows is not None else None
            self._untrained, self._arrived = untrained, 0
            self._relearning = self._shrunk = False
        return not refusal

    def _refusal_of(self, model: Model, basis: Basis, untrained: int) -> str:
        old = self.model
        if old is None or _task(old) != _task(model):
            return ""
        if not self._rows:
            return "has no rows to be checked on" if old.basis is None or old.basis.rows else ""
        before = old.basis or Basis()
        if not len(unseen.errors(old, self._rows.last(min(len(self._rows), FEWEST_ROWS)))):
            return ""  # The columns have changed, and the old one is of no more use.
        if self._aside and self._recent < FEWEST_ROWS:
            return "has no rows whose labels are of the present meaning"
        ordered = basis.settled and before.terms not in (0, basis.terms)
        deserted = self._are_far_fewer(basis.fleet_rows, before.fleet_rows)
        deserted &= not ordered and self._arrived < before.rows
        if self._relearning or self._has_shrunk(basis.rows) or deserted:
            if self._wins_trial(model, untrained):
                return ""
            return (
                "rests on far fewer rows, and has not done better on those withheld from it; if "
                "rows were deleted on purpose, say so with `fedmocha forget`"
            )
        if ordered or not before.settled or not self._is_worse(model, basis, untrained):
            return ""
        return "does worse on the device's newest rows"

    def _is_worse(self, model: Model, basis: Basis, untrained: int) -> bool:
        findings = [self._compare(model, basis)]
        if min(self.unseen, untrained) >= _FEWEST_COMPARED:
            findings.append(self.challenge(model, basis, untrained))
        for found in filter(None, findings):
            # One that training has not finished with can wait, if it is any worse at all.
            if not basis.settled and found.excess.total > 0:
                return True
            enough = found.excess.rows >= _FEWEST_COMPARED
            if enough and found.is_clearly_worse(classes=bool(model.schema.classes)):
                return True
        return False

    def _wins_trial(self, model: Model, untrained: int) -> bool:
        assert self.model is not None and self._rows is not None
        if not untrained:
            return False
        rows = self._rows.last(min(untrained, len(self._rows), _MOST_COMPARED))
        if (found := unseen.challenge(self.model, model, rows)) is None:
            return False
        excess = found.excess
        # Of few rows, all may happen to have one outcome, and so no spread.
        noise = max(excess.variance, (excess.mean / excess.rows) ** 2) ** 0.5
        if excess.mean < -_PROOF_ERRORS * noise:
            return True
        return not self._relearning and excess.rows >= _PROOF_ROWS and excess.total <= 0

    def to_json(self) -> dict[str, Any] | None:
        if self.model is None or self._rows is None:
            return self._saved
        return {
            "rows": _bookmark(self._rows.known()),
            "unseen": self.unseen,
            "aside": _bookmark(self._aside),
            "relearning": self._relearning,
            "shrunk": self._shrunk,
            "drift": self._drift and self._drift.to_json(),
        }


def _task(model: Model) -> tuple[object, ...]:
    """Models can be compared only if they have the same."""
    return model.target_kind, model.schema.window, model.schema.positive


def _bookmark(rows: KnownRows | None) -> dict[str, Any] | None:
    """Enough to find where these rows end."""
    return rows and {"count": len(rows.hashes), "last": rows.hashes[-_BOOKMARK_ROWS:].tolist()}


def _restored(bookmark: dict[str, Any] | None, rows: HashedRows) -> KnownRows | None:
    """If its last rows have changed or gone, as many of the first rows as there were."""
    if not bookmark:
        return None
    hashes, last = rows.hashes, np.array(bookmark["last"], np.uint64)
    for end in np.flatnonzero(hashes == last[-1:])[::-1].tolist() if len(last) else ():
        if np.array_equal(hashes[max(end + 1 - len(last), 0) : end + 1], last):
            return rows.known(end + 1)
    return rows.known(bookmark["count"])
