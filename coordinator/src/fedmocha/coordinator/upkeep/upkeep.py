"""When new rows are taken in, and when the fleet is to agree anew. Nothing else writes `Lately`."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from fedmocha.coordinator.live import LiveCurve, plain_points
from fedmocha.coordinator.membership import Member, Membership, Standing
from fedmocha.coordinator.scheduler import Sends
from fedmocha.coordinator.timing import Timing
from fedmocha.coordinator.upkeep.review import changes
from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.core.limits import MAX_TEXT_LENGTH
from fedmocha.protocol.messages import Intake, News

_GROWTH = 2.0
_QUORUM = 2 / 3
_DRIFTED_SHARE = 1 / 3
# What has been tried is tried again once this share of the rows is new.
_FRESH_SHARE = 0.25
_REVIEW_SECONDS = 1e-3  # A device: a large fleet is reviewed more rarely.
log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, members: Membership, timing: Timing, saved: Mapping[str, Any]) -> None:
        self._members, self._timing = members, timing
        self.curve = LiveCurve(saved.get("curve", ()))
        self.agreements: int = saved.get("agreements", 0)
        """Since the first."""
        self.outcome: str = saved.get("outcome", "")
        """Of the last, for people."""
        self.obstacle = ""
        """Why the fleet could not agree on its rows as they are now."""
        self.revision = 0
        self._agreed_rows: int = saved.get("agreed_rows", 0)
        self._tried: list[str] = list(saved.get("tried", ()))
        self._arrived: int = saved.get("arrived", 0)
        self._replaced: set[int] = set(saved.get("replaced", ()))
        """The devices whose rows are not those of the last agreement, or more of the same."""
        self._ready: set[str] = set()
        self._intake_at = self._review_at = -math.inf
        self._unreviewed = False

    def to_json(self) -> dict[str, Any]:
        return {
            "curve": plain_points(self.curve.points),
            "agreements": self.agreements,
            "outcome": self.outcome,
            "agreed_rows": self._agreed_rows,
            "tried": list(self._tried),
            "arrived": self._arrived,
            "replaced": sorted(self._replaced),
        }

    def hear(self, device: Member, news: News, now: float, *, training: bool) -> Sends:
        lately = self._members.lately(device)
        trouble = news.trouble[:MAX_TEXT_LENGTH]
        if trouble and trouble != lately.trouble:
            log.warning("%s: %s", device.name, trouble)
        self.revision += trouble != lately.trouble
        lately.trouble, lately.waiting = trouble, news.waiting
        enrolled = device.standing is Standing.ENROLLED
        if news.live and not news.live.sound:
            self._members.blame(device, "its live score was not finite")
        elif news.live and enrolled:
            lately.live.add(news.live)
            self.curve.add(now + self._timing.calendar, news.live)
            self._arrived += news.live.rows
        self._ready.discard(device.name)
        if news.ready and training and enrolled and not news.idle:
            self._ready.add(device.name)
        elif news.ready:
            return [(device.name, Intake())]
        return []

    def release(self, device: Member, *, greeted: bool = False) -> None:
        """Its stream has ended or, if `greeted`, starts afresh, and it will say all anew."""
        self._ready.discard(device.name)
        if greeted and device.lately:
            device.lately.trouble, device.lately.waiting = "", 0

    def surveyed(self, device: Member, *, replaced: bool = False) -> None:
        self._unreviewed = self._members.lasting
        if replaced:
            self._replaced.add(device.number)

    @property
    def intake_at(self) -> float:
        return self._intake_at if self._ready else math.inf

    @property
    def review_at(self) -> float:
        return self._review_at if self._unreviewed else math.inf

    def rest(self, now: float) -> None:
        """The devices have just been sent their models, and are let alone for a while."""
        self._intake_at = now + self._timing.rest_after_intake

    def take_in(self) -> Sends:
        names, self._ready = sorted(self._ready), set()
        return [(name, Intake()) for name in names]

    def review(self, job: Job, now: float) -> list[str]:
        """The reasons for a new agreement, if there are any."""
        members, enrolled = self._members, self._members.enrolled()
        self._unreviewed, self._review_at = False, now + _REVIEW_SECONDS * len(enrolled)
        present = sum(each.connected and each.name in members.summaries for each in enrolled)
        if members.schema is None or not enrolled or present < _QUORUM * len(enrolled):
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
        if job.lam is None or job.model != "linear":
            reasons += self._outgrown(enrolled, rows)
        return reasons if set(reasons) - set(self._tried) else []

    def _outgrown(self, enrolled: list[Member], rows: int) -> Iterator[str]:
        before = self._agreed_rows
        drifted = sum(bool(each.lately and each.lately.live.drifted) for each in enrolled)
        if not before / _GROWTH < rows < before * _GROWTH:
            yield f"the rows have gone from {before:,} to {rows:,}"
        elif 2 * sum(each.rows for each in enrolled if each.number in self._replaced) > rows:
            yield "most of the rows have been replaced"
        elif drifted >= _DRIFTED_SHARE * len(enrolled) and self._arrived >= _FRESH_SHARE * rows:
            yield "many devices have drifted"

    def agreed(self, rows: int, reasons: list[str] | None = None) -> None:
        """Without `reasons`, for the first time."""
        self._agreed_rows, self._arrived, self._replaced = rows, 0, set()
        self._unreviewed, self._ready, self.obstacle = False, set(), ""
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
