"""A device's model in use, and the one rule by which another may take its place.

A new model is taken unless it is clearly worse on the device's newest rows. But one that rests on
far fewer rows is *on trial*: the newest rows are withheld from it, and it must prove itself on
those. That covers a file that has shrunk, and rows that are set aside because the labels have
changed their meaning.
"""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedmocha.core.arrays import Array
from fedmocha.core.columns import without
from fedmocha.core.figures import count
from fedmocha.core.limits import FEWEST_ROWS
from fedmocha.data.table import Table
from fedmocha.device_agent import unseen
from fedmocha.device_agent.data_version import HashedRows
from fedmocha.device_agent.drift import DriftDetector, agrees_with, has_changed_meaning
from fedmocha.device_agent.timeline import Timeline
from fedmocha.models.model import Basis, Model
from fedmocha.preprocessing.cover import NO_COVER, Cover
from fedmocha.preprocessing.schema import numeric_sources, other_names
from fedmocha.protocol.messages import Challenge, Drift

_MOST_COMPARED, _FEWEST_COMPARED = 500, 20
_MOST_WITHHELD = 200
# Rows are far fewer once half have gone, if that adds this much to the weights a row. A file that
# is being written again passes through every size, so they stay so until nearly all are back.
_FAR_FEWER, _MORE_WEIGHTS_A_ROW, _NEARLY_ALL = 0.5, 0.05, 0.9
# Likewise for the fleet's rows. Where a model has weights enough for that to matter, the cost shows
# only on rows that it has not seen.
_FEWER_IN_FLEET, _MORE_WEIGHTS_IN_FLEET = 0.8, 0.25
# A model on trial wins by so many standard errors. On so many rows, one fewer will do if it halves
# the error, and it may be enough to be no worse.
_PROOF_ERRORS, _PROOF_ROWS = 3.0, 100
_FEWEST_TO_RELEARN = 60
_MORE_DEVICES = 1.25
_ERASED = Basis(terms=-1)  # It has no rows to lose, and any model counts as one that was ordered.
_NO_ERRORS: Array = np.empty(0)
_log = logging.getLogger(__name__)


def rows_to_withhold(unseen_rows: int) -> int:
    """From a new model, so that it can be compared with the old on rows that it has not seen."""
    spare = min(unseen_rows // 4, _MOST_WITHHELD)
    return spare if spare >= FEWEST_ROWS else 0


class Challenger(NamedTuple):
    model: Model
    basis: Basis
    untrained: int
    """So many of the newest rows were not in its training."""
    divided: bool = False
    """Its fleet does not agree on what the labels mean."""


class Champion:
    """It is shown the device's rows whenever they change."""

    def __init__(self, model: Model | None, saved: dict[str, Any] | None = None) -> None:
        self.model, self._saved = model, saved
        saved = saved if model and saved else {}
        self._rows: HashedRows | None = None
        self._timeline: Timeline | None = None
        """Once there are both rows and a model."""
        self._drift = DriftDetector.from_json(saved["drift"]) if saved.get("drift") else None
        self._relearning: bool = saved.get("relearning", False)
        """Rows have been set aside, and the model is still of their meaning."""
        self._shrunk: bool = saved.get("shrunk", False)
        """There are far fewer rows than it was trained on."""
        self._outlived: bool = saved.get("outlived", False)
        """The meaning has changed, and no older row was left to be set aside."""
        self._declined: Challenger | None = None
        """The newest, if it was not taken."""

    @property
    def _basis(self) -> Basis:
        return (self.model and self.model.basis) or Basis()

    @property
    def drift(self) -> Drift | None:
        return self._drift.verdict if self._drift else None

    @property
    def has_new_meaning(self) -> bool:
        """Whether its labels have another meaning than they once had."""
        if self._timeline is None:
            return self._outlived or bool(self._saved and self._saved.get("aside"))
        return self._outlived or self._timeline.has_set_aside

    @property
    def unseen(self) -> int:
        """How many of the newest rows the model was not trained on."""
        return self._timeline.unseen if self._timeline else 0

    # The rows

    def see(self, rows: HashedRows) -> tuple[Table | None, Array]:
        """Returns the rows that have just come and the model's errors on them, if it has one."""
        before, self._rows = self._rows, rows
        if self.model is None or before is rows:
            return None, _NO_ERRORS
        if self._timeline is None:
            if self.model.basis is None:  # It was stored by an earlier release.
                self.model = replace(self.model, basis=Basis(len(rows)))
            self._timeline = Timeline(rows, self._saved)
            self._expect_errors(self.model, self._timeline)
            self._score(self.model, self._timeline, self._timeline.arrived)
            return None, _NO_ERRORS  # They may have been told of before the restart.
        self._expect_errors(self.model, self._timeline)
        return self._score(self.model, self._timeline, self._timeline.advance(rows))

    def _expect_errors(self, model: Model, timeline: Timeline) -> None:
        """While the rows of its training are at hand."""
        if not self._drift and (trained := timeline.sample_before(timeline.unseen, _MOST_COMPARED)):
            self._drift = DriftDetector.expecting(model, trained)

    def _score(self, model: Model, timeline: Timeline, count: int) -> tuple[Table | None, Array]:
        if not count:
            return None, _NO_ERRORS
        errors = unseen.errors(model, arrived := timeline.newest(count))
        if self._drift:
            self._drift.add(errors)
        if self._relearning and not (self._drift and self._drift.since):
            _log.info("the model does well again, so it goes back to learning from all rows")
            self._relearning = False
            timeline.take_all_back()
        return arrived, errors

    def span(self, most: int | None = None) -> tuple[int, int]:
        """Where the rows start and end that the next model is to be trained on. There may be memory
        for so many at `most`."""
        rows = len(self._rows) if self._rows else 0
        usable = min(max(self._timeline.current, 1) if self._timeline else rows, most or rows, rows)
        self._shrunk = self._has_shrunk(usable)
        withheld = rows_to_withhold(usable) if self._relearning or self._shrunk else 0
        return rows - usable, rows - withheld

    def _has_shrunk(self, rows: int) -> bool:
        """Whether so many rows are too few, beside those that the model in use was trained on."""
        if rows >= _NEARLY_ALL * self._basis.rows or self._is_outdated:
            return False
        added = self._weights_added(rows, self._basis.rows)
        far_fewer = rows < _FAR_FEWER * self._basis.rows and added > _MORE_WEIGHTS_A_ROW
        return self._shrunk or far_fewer

    @property
    def _is_outdated(self) -> bool:
        """As many rows have come as the model was trained on."""
        return self._timeline is not None and self._timeline.arrived >= self._basis.rows

    def _weights_added(self, rows: int, before: int) -> float:
        """How many more weights a row the model has on these rows than on those before."""
        weights = self.model.weights.size if self.model else 0
        return weights * (1 / max(rows, 1) - 1 / max(before, 1))

    def _relearn_if_need_be(self, newest: Challenger) -> None:
        """Rows are set aside only once training on the old and the new together has failed."""
        drift, timeline = self._drift, self._timeline
        if not (drift and drift.since and timeline and self.model) or self._relearning:
            return
        since = drift.since.rows
        if since - newest.untrained < _FEWEST_TO_RELEARN:
            return
        if since + FEWEST_ROWS >= timeline.current:
            self._outlived |= not timeline.has_set_aside and drift.has_doubled(self.model)
            return
        before = timeline.sample_before(since, _MOST_COMPARED)
        after = timeline.newest(min(since, _MOST_COMPARED))
        if before and has_changed_meaning(drift, newest.model, before, after):
            timeline.set_aside_all_but(since)
            self._relearning = True
            _log.warning(
                "the labels seem to have changed their meaning %s ago, so the older rows are set "
                "aside while a model is learned from the newer",
                count(since, "row"),
            )

    def _take_back_if_need_be(self, newest: Challenger) -> None:
        """As when the labels have been corrected, or have their old meaning again."""
        drift, timeline = self._drift, self._timeline
        aside = timeline and timeline.sample_aside(_MOST_COMPARED)
        if not (drift and timeline and aside and 0 < newest.basis.rows <= timeline.current):
            return
        current = timeline.newest(min(timeline.current, _MOST_COMPARED))
        if all(agrees_with(drift, newest.model, rows) for rows in (aside, current)):
            _log.info("the rows that were set aside agree with the newer, and are used again")
            timeline.take_all_back()
            drift.start_again()
            self._relearning = False

    def forget(self) -> None:
        """Rows have been erased by order, so the next model need not have as many."""
        if self.model is not None:
            self.model = replace(self.model, basis=_ERASED)
        self._relearning, self._drift, self._saved = False, None, None
        if self._timeline:
            self._timeline.take_all_back()
        if self._declined:
            self.consider(self._declined)

    # The next model

    def consider(self, new: Challenger) -> bool:
        """Take the model, unless that would be a step back."""
        refusal = self._refusal_of(new)
        if refusal and not self._declined:
            # On the way to the first settled model, a step back is nothing to remark on.
            level = logging.WARNING if self._basis.settled or new.basis.settled else logging.INFO
            _log.log(level, "keeping the model that it has, since the newest %s", refusal)
        elif self._declined and not refusal:
            _log.info("the newest model is taken again")
        self._declined = new if refusal else None
        if not refusal:
            self._take(new)
        self._relearn_if_need_be(new)
        self._take_back_if_need_be(new)
        return not refusal

    def _take(self, new: Challenger) -> None:
        basis, before = new.basis, self._basis
        if before == _ERASED and self._rows is not None and basis.rows > len(self._rows):
            basis = _ERASED  # This one was trained before the order.
        elif before.terms == basis.terms and self.model is not None:
            basis = basis._replace(settled=basis.settled or before.settled)
        if self.model is not None and _task(self.model) != _task(new.model):
            self._drift = self._timeline = None
        self.model = replace(new.model, basis=basis)
        self._relearning = self._shrunk = False
        if self._rows is not None:
            self._timeline = self._timeline or Timeline(self._rows)
            self._timeline.note_model(new.untrained)

    def _refusal_of(self, new: Challenger) -> str:
        old, timeline, before = self.model, self._timeline, self._basis
        if old is None or _task(old) != _task(new.model):
            return ""
        if not timeline or timeline.current < min(FEWEST_ROWS, before.rows):
            # With next to no rows, there is nothing to judge by.
            return "has too few rows to be checked on" if old.basis is None or before.rows else ""
        if not len(unseen.errors(old, timeline.newest(FEWEST_ROWS))):
            return ""  # The columns have changed, and the old one is of no more use.
        ordered = new.basis.settled and before.terms not in (0, new.basis.terms)
        if trial := self._reason_for_trial(new.basis, ordered=ordered):
            return "" if self._wins_trial(old, new, timeline) else trial
        # The first training's last model always follows those on the way to it.
        completes = new.basis.settled and not before.settled and new.basis.rows == before.rows
        if ordered or (completes and not new.divided) or not self._is_worse(new):
            return ""
        return "does worse on the device's newest rows"

    def _reason_for_trial(self, basis: Basis, *, ordered: bool) -> str:
        if self._relearning:
            return "has not done better on the rows that were withheld from it"
        if self._has_shrunk(basis.rows):
            return (
                "rests on far fewer rows, and has not done better on those withheld from it; if "
                "rows were deleted on purpose, say so with `fedmocha forget`"
            )
        rows, before = basis.fleet_rows, self._basis.fleet_rows
        deserted = rows < _FEWER_IN_FLEET * before
        deserted &= self._weights_added(rows, before) > _MORE_WEIGHTS_IN_FLEET
        has_drifted = self._drift is not None and self._drift.since is not None
        if deserted and not (ordered or has_drifted or self._is_outdated):
            return "was trained without many of the fleet's rows"
        return ""

    def _wins_trial(self, old: Model, new: Challenger, timeline: Timeline) -> bool:
        rows = timeline.newest(min(new.untrained, _MOST_COMPARED)) if new.untrained else None
        if not (found := rows and unseen.challenge(old, new.model, rows)):
            return False
        # Where the labels have become senseless, every model is as good as another.
        may_tie = not self._relearning or self._is_outdated
        ties = found.excess.rows >= _PROOF_ROWS and found.excess.total <= 0
        return _is_clearly_better(found) or (may_tie and ties)

    def _is_worse(self, new: Challenger) -> bool:
        """On the rows that neither has seen, on those that the old one has not, or on all."""
        assert self._timeline is not None
        classes, fresh, found = bool(new.model.schema.classes), self.unseen, None
        counts = [each for each in (min(fresh, new.untrained), fresh) if each >= _FEWEST_COMPARED]
        for rows in sorted(
            {min(each, _MOST_COMPARED) for each in (*counts, self._timeline.current)}
        ):
            if (found := self._on_newest(rows, new)) is None:
                continue
            # One that training has not finished with can wait, if it is any worse at all.
            if self._basis.settled and not new.basis.settled and found.excess.total > 0:
                return True
            if rows >= _FEWEST_COMPARED and found.is_clearly_worse(classes=classes):
                return True
            if rows >= _PROOF_ROWS and _is_clearly_better(found):
                return False  # The older rows have no more to say.
        # Where there is cause to expect harm, it is not put down to chance.
        if new.divided and found:
            return found.is_clearly_worse(classes=classes, standard_errors=0)
        return False

    def challenge(self, new: Challenger, cover: Cover = NO_COVER) -> Challenge | None:
        """Compare the two, on rows that neither has seen if there are any."""
        if not (self.model and self._timeline):
            return None
        if (neither := min(self.unseen, new.untrained)) >= FEWEST_ROWS:
            return unseen.challenge(self.model, new.model, self._timeline.newest(neither), cover)
        return self._on_newest(min(self._timeline.current, _MOST_COMPARED), new, cover)

    def _on_newest(self, count: int, new: Challenger, cover: Cover = NO_COVER) -> Challenge | None:
        old, timeline = self.model, self._timeline
        assert old is not None and timeline is not None
        if count < FEWEST_ROWS:
            return None
        if (
            found := unseen.challenge(old, new.model, rows := timeline.newest(count), cover)
        ) is None:
            return None
        flattery = 0.0
        # With more devices or columns to learn from, a better model may fit these less closely.
        more_devices = new.basis.fleet_devices > _MORE_DEVICES * self._basis.fleet_devices
        if more_devices or without(_columns(new.model), _columns(old)):
            error, naive = found.before / found.excess.rows, unseen.naive_error(old, rows)
            flattery = max(len(rows) - self.unseen, 0) * unseen.optimism(old, error, naive)
        # Roughly, since it may be sent.
        return replace(found, seen=True, optimism=float(f"{flattery:.2g}"))

    def to_json(self) -> dict[str, Any] | None:
        if self._timeline is None:
            return self._saved
        own = {"relearning": self._relearning, "shrunk": self._shrunk, "outlived": self._outlived}
        return own | self._timeline.to_json() | {"drift": self._drift and self._drift.to_json()}


def _is_clearly_better(found: Challenge) -> bool:
    halves = found.excess.rows >= _PROOF_ROWS and found.excess.total <= -found.before / 2
    standard_errors = _PROOF_ERRORS - halves
    return bool(found.excess.mean < -standard_errors * found.excess.variance**0.5)


def _columns(model: Model) -> list[str]:
    return [*numeric_sources(model.schema), *other_names(model.schema)]


def _task(model: Model) -> tuple[object, ...]:
    """Models can be compared only if they have the same."""
    schema, outlook = model.schema, model.schema.outlook
    return (
        model.target_kind,
        schema.window,
        schema.positive,
        outlook and (outlook.steps, outlook.step),
    )
