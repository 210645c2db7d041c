"""When to pull new rows, and when to retrain. Nothing else writes `OnlineMetrics`."""

import logging
import math
from collections.abc import Iterator, Mapping, Set
from typing import Any

from fedmocha.coordinator.continual.review import changes
from fedmocha.coordinator.member import Member, MemberStatus
from fedmocha.coordinator.membership import Membership
from fedmocha.coordinator.online_metrics import LiveCurve, plain_points
from fedmocha.coordinator.scheduler import Sends
from fedmocha.coordinator.timing import Timing
from fedmocha.core.errors import InputError
from fedmocha.core.limits import MAX_TEXT_LENGTH
from fedmocha.core.words import listing
from fedmocha.protocol.messages import DataChanged, PullData

ASKED = "the operator asked"
_GROWTH = 2.0
_DRIFTED_SHARE, _RELEARNING_SHARE = 1 / 3, 0.01
# What has been tried is tried again once this share of the rows is new.
_FRESH_SHARE = 0.25
_REVIEW_SECONDS = 1e-3  # For each device, so that a large fleet is reviewed more rarely.
log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, members: Membership, timing: Timing, saved: Mapping[str, Any]) -> None:
        self._members, self._timing = members, timing
        self.curve = LiveCurve(saved.get("curve", ()))
        self.agreements: int = saved.get("agreements", 0)
        """How often the fleet has retrained."""
        self.outcome: str = saved.get("outcome", "")
        """How the last retraining went, in words."""
        self.obstacle = ""
        """Why the fleet could not agree on its rows as they are now."""
        self.revision = 0
        self._agreed_rows: int = saved.get("agreed_rows", 0)
        self._tried: list[str] = list(saved.get("tried", ()))
        self._arrived: int = saved.get("arrived", 0)
        self._replaced: set[int] = set(saved.get("replaced", ()))
        """The devices whose rows have been replaced since the fleet last retrained."""
        self._relearning: set[int] = set(saved.get("relearning", ()))
        """Those whose labels have changed their meaning since then."""
        self._ready: set[str] = set()
        self._pull_data_at = self._review_at = -math.inf
        self._postponed: list[str] = list(saved.get("postponed", ()))
        """Reasons to retrain that came while too few devices were present."""
        self._unreviewed, self._short_of_devices = False, bool(self._postponed)

    def to_json(self) -> dict[str, Any]:
        return {
            "curve": plain_points(self.curve.points),
            "agreements": self.agreements,
            "outcome": self.outcome,
            "agreed_rows": self._agreed_rows,
            "tried": list(self._tried),
            "arrived": self._arrived,
            "replaced": sorted(self._replaced),
            "relearning": sorted(self._relearning),
            "postponed": list(self._postponed),
        }

    def on_data_changed(
        self, device: Member, change: DataChanged, now: float, *, training: bool
    ) -> Sends:
        online = self._members.online(device)
        trouble = change.trouble[:MAX_TEXT_LENGTH]
        if trouble and trouble != online.trouble:
            log.warning("%s: %s", device.name, trouble)
        if trouble != online.trouble:
            self.revision += 1
        online.trouble, online.waiting = trouble, change.waiting
        if change.changed_meaning and not device.changed_meaning:
            self._members.record_changed_meaning(device)
            self._relearning.add(device.number)
        enrolled = device.status is MemberStatus.ENROLLED
        if enrolled and (change.drift is None or 0 <= change.drift.usual < math.inf):
            was_drifted, online.drift = online.drifted, change.drift
            self.revision += online.drifted != was_drifted
        if change.live and not change.live.sound:
            self._members.record_error(device, "its live score was not finite")
        elif change.live and enrolled:
            online.live.add(change.live)
            self.curve.add(now + self._timing.calendar, change.live)
            self._arrived += change.live.rows
        self._ready.discard(device.name)
        if change.ready and training and enrolled and not change.idle:
            self._ready.add(device.name)
        elif change.ready:
            return [(device.name, PullData())]
        return []

    def release(self, device: Member, *, greeted: bool = False) -> None:
        """Its stream has ended or, if `greeted`, starts afresh, so it will report again."""
        self._ready.discard(device.name)
        if greeted:
            self.recount()
        if greeted and device.online:
            device.online.trouble, device.online.waiting = "", 0

    def recount(self) -> None:
        """There may now be devices enough for a review that had too few."""
        self._unreviewed |= self._short_of_devices

    def surveyed(self, device: Member, *, replaced: bool = False) -> None:
        self._unreviewed = self._members.continual
        if replaced:
            self._replaced.add(device.number)

    def postpone(self, reasons: list[str] | None = None) -> None:
        """Retrain as soon as enough devices are present, for these reasons or for the last."""
        self._postponed, self._unreviewed = reasons or self._tried, True
        self.revision += 1

    @property
    def pull_data_at(self) -> float:
        return self._pull_data_at if self._ready else math.inf

    @property
    def review_at(self) -> float:
        return self._review_at if self._unreviewed else math.inf

    def pause_pulls(self, now: float) -> None:
        """The devices have just been sent their models, and are let alone for a while."""
        self._pull_data_at = now + self._timing.rest_after_pull

    def pull_data(self, only: Set[str] | None = None) -> Sends:
        names = sorted(self._ready if only is None else self._ready & only)
        self._ready.difference_update(names)
        return [(name, PullData(may_append=True)) for name in names]

    def review(self, now: float, *, tuned: bool, sets_apart: bool) -> list[str]:
        """The reasons to retrain, if there are any. Only a `tuned` job can be outgrown."""
        members, enrolled = self._members, self._members.enrolled()
        self._unreviewed, self._review_at = False, now + _REVIEW_SECONDS * len(enrolled)
        self._short_of_devices = bool(shortfall := members.shortfall())
        if shortfall or members.schema is None:
            self.obstacle = f"Retraining waits for {shortfall}." if self._postponed else ""
            return []
        try:
            fresh, summaries = members.propose()
        except InputError as error:
            self.obstacle = f"The fleet cannot agree on its newest rows: {error}."
            return []
        self.obstacle, rows = "", sum(each.rows for each in enrolled)
        if self._arrived >= _FRESH_SHARE * rows:
            self._tried = []
        reasons = list(changes(members.schema, fresh.schema, summaries.values()))
        if tuned:
            reasons += self._outgrown(enrolled, rows, sets_apart)
        if self._postponed:
            return list(dict.fromkeys([*self._postponed, *reasons]))
        return reasons if set(reasons) - set(self._tried) else []

    def _outgrown(self, enrolled: list[Member], rows: int, sets_apart: bool) -> Iterator[str]:
        before = self._agreed_rows
        drifted = [each for each in enrolled if each.online and each.online.drifted]
        changed = self._replaced | self._relearning
        relearning = [each.name for each in drifted if each.number in changed]
        declined = sum(each.scores.declined for each in enrolled)
        fresh = self._arrived >= _FRESH_SHARE * rows
        if len(relearning) >= _RELEARNING_SHARE * len(enrolled) and not sets_apart:
            yield f"the labels of {listing(relearning)} have changed their meaning"
        elif not before / _GROWTH < rows < before * _GROWTH:
            yield f"the rows have gone from {before:,} to {rows:,}"
        elif 2 * sum(each.rows for each in enrolled if each.number in self._replaced) > rows:
            yield "most of the rows have been replaced"
        elif len(drifted) >= _DRIFTED_SHARE * len(enrolled) and fresh:
            yield "many devices have drifted"
        elif declined >= _DRIFTED_SHARE * len(enrolled) and rows >= (1 + _FRESH_SHARE) * before:
            yield "many devices have declined their models"

    def agreed(self, rows: int, reasons: list[str] | None = None) -> None:
        """Note a new schema: the first, or one to retrain under for these `reasons`."""
        self._agreed_rows, self._arrived = rows, 0
        self._replaced, self._relearning = set(), set()
        self._unreviewed, self._ready, self.obstacle = False, set(), ""
        self._postponed, self._short_of_devices = [], False
        if reasons is not None:
            self.agreements, self._tried = self.agreements + 1, reasons
            self.report(f"The fleet is agreeing and tuning anew, since {' and '.join(reasons)}.")

    def report(self, outcome: str) -> None:
        self.outcome = outcome
        self.revision += 1
        log.info("%s", outcome)

    def accepted(self, verdict: str) -> None:
        self.report(f"The fleet last tuned anew since {' and '.join(self._tried)}. {verdict}")
        self._tried = []
