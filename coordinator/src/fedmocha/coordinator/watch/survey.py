"""One pass over the fleet: each device's state and the reason for it, worst first."""

import math
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedmocha.coordinator.history import Outcome, RoundRecord
from fedmocha.coordinator.member import Member, MemberStatus, OnlineMetrics
from fedmocha.coordinator.online_metrics import error_of
from fedmocha.coordinator.plan.stopping import LAPS_TO_SETTLE
from fedmocha.coordinator.results.comparison import RIVALS, Comparison, compare
from fedmocha.coordinator.results.run import Run
from fedmocha.core.figures import count, duration, error_text
from fedmocha.core.metrics import Scores
from fedmocha.core.words import natural
from fedmocha.protocol.messages import ErrorSums
from fedmocha.protos.v1.status_pb2 import Baseline, DeviceScores, DeviceStatus

TROUBLED = ("forgotten", "offline", "overdue", "missing", "late")
STATES = (*TROUBLED, "partial", "joining", "held-back", "left-out", "ready", "asleep", "ok")

ORDERS = {
    **{name: name for name in ("name", "rows")},
    **{
        n: f"timing.{n}" for n in ("passes", "total_passes", "theta", "round_trip", "missed_rounds")
    },
    **{f"test_{n}": f"scores.test.{n}" for n in ("error", "balanced_error", "auc", "log_loss")},
    "train_error": "scores.train.error",
    "live_error": "online.live.recent.mean",
}
"""The fields of `DeviceStatus` to sort by, and where a `Member` has them."""

_SEVERITY = {state: place for place, state in enumerate(STATES)}
_ROUNDS_JUDGED = 10
_LOSS_TOLERATED = 0.25
_ROUNDS_TO_RECOVER = 5
_DEADLINES_OF_SILENCE = 3
# An error stands out this many interquartile ranges above the upper quartile, of so many devices.
_FAR_OUT, _FEWEST_TO_JUDGE = 2.0, 8
_LOSERS_NAMED = 12
_DECLINED = "keeps an earlier model, since the newest would be a step back; its log says why"
_FIXED_REASONS = {
    "forgotten": "silent for so long that training went on without it",
    "joining": "has not described its rows yet",
    "held-back": "has too few rows, or of too few classes; it still gets a model",
    "left-out": "left out by the operator",
}


def outcome_matrix(records: Sequence[RoundRecord], devices: int) -> NDArray[np.uint8]:
    """Rounds × device numbers. A round knows nothing of the devices that joined after it."""
    joined = b"".join(each.outcomes[:devices].ljust(devices, b"\0") for each in records)
    return np.frombuffer(joined, np.uint8).reshape(len(records), devices)


class Survey:
    def __init__(self, run: Run) -> None:
        self._run = run
        devices = list(run.devices.values())
        members = [device for device in devices if device.status is MemberStatus.ENROLLED]
        self.tests = [device.scores.test for device in members if device.scores.test]
        self.test = _mean(self.tests)
        # Results of format 1 have their test rows only in the scores.
        held_out = sum(each.test_rows for each in members) or sum(s.rows for s in self.tests)
        self.members, self.rows = len(members), held_out + sum(each.rows for each in members)
        self.train = _mean([device.scores.train for device in members if device.scores.train])
        self._tally(devices)
        self._score_live(members)
        self.method_status = run.report.fleet_status(idle=run.live and run.phase == "finished")
        self._find_outliers(members)
        states = [self._state(device) for device in devices]
        keys = [self._rank(device, state) for device, state in zip(devices, states, strict=True)]
        order = sorted(range(len(devices)), key=keys.__getitem__)
        self.ranked = [devices[i] for i in order]
        self.states = Counter(states)
        self.absent = [devices[i].name for i in order if self._is_absent(devices[i], states[i])]
        self.connected = sum(device.connected for device in devices)
        self.faults = sum(_fault(device) is not None for device in devices)
        is_early = (laps := run.laps()) is not None and laps.finished < LAPS_TO_SETTLE
        found = self.comparison = None if is_early else compare(run.job, members)
        self.baselines = _baselines(found) if found else []
        compared = found.devices if found else []
        self.compared = _mean(found.own if found else [])
        self._losers = {name: set(each) for name, each in found.losers.items()} if found else {}
        self._compared_at = {each.name: place for place, each in enumerate(compared)}
        self.ended_without_model = run.is_over and not run.converged and run.model() is None
        self.notes = run.notes()
        self._orders = {"": self.ranked}

    def error(self, device: Member) -> float | None:
        """On its test rows or, in a fleet without any, on its training rows."""
        scores = device.scores.test if self.test else device.scores.train
        return scores.error if scores else None

    def figures_of(self, device: Member) -> dict[str, float]:
        """In the comparison's measure, by model."""
        if self.comparison is None or (place := self._compared_at.get(device.name)) is None:
            return {}
        return {name: float(each[place]) for name, each in self.comparison.figures.items()}

    def listed(self, match: str, order: str, lost_to: str) -> list[Member]:
        """As `GetStatusRequest` describes it."""
        if order not in self._orders:
            self._orders[order] = _sorted(self.ranked, order)
        devices, wanted = self._orders[order], match.strip().casefold()
        if lost_to:
            devices = [each for each in devices if each.name in self._losers.get(lost_to, ())]
        if wanted:
            devices = [each for each in devices if wanted in each.name.casefold()]
            devices.sort(key=lambda each: _distance(each.name.casefold(), wanted))
        return devices

    def describe(self, device: Member) -> DeviceStatus:
        state, test = self._state(device), device.scores.test
        reasons = (
            self._reason(device, state),
            self.outliers.get(device.name),
            self.drifted.get(device.name),
            _DECLINED if device.scores.declined else None,
        )
        online, report = device.online or OnlineMetrics(), self._run.report
        return DeviceStatus(
            name=device.name,
            state=state,
            reason="; ".join(filter(None, reasons)),
            connected=device.connected,
            rows=device.rows,
            empty_cells=device.empty_cells,
            last_round=device.timing.last_round,
            missed_rounds=device.timing.missed_rounds,
            passes=device.timing.passes,
            total_passes=device.timing.total_passes,
            theta=device.timing.theta,
            work_seconds=device.timing.work_seconds,
            round_trip=None if "round_trip" in report.withheld else device.timing.round_trip,
            **report.device_status(device.name),
            last_error=_fault(device),
            live_error=self.live.get(device.name),
            live_rows=online.live.recent.rows,
            drifted=device.name in self.drifted,
            declined=device.scores.declined,
            waiting_rows=online.waiting,
            notes=device.notes,
            train_error=device.scores.train.error if device.scores.train else None,
            test_error=test.error if test else None,
            test_balanced_error=test.balanced_error if test else None,
            test_auc=test.auc if test else None,
            test_log_loss=test.log_loss if test else None,
            lost_to=[name for name, losers in self._losers.items() if device.name in losers],
            # They are shown beside its test error, and so must be of the same rows.
            baseline_errors={
                name: scores.error
                for name, scores in device.scores.baselines.items()
                if device.scores.compared == test
            },
        )

    def _score_live(self, members: list[Member]) -> None:
        self.live: dict[str, float] = {}
        self.drifted: dict[str, str] = {}
        """For each device that has, that in words."""
        self.undecided = 0
        """Devices that have scored rows, and cannot tell yet."""
        classes, measure = bool(self._run.classes), self._run.error_measure
        for device in members:
            if (online := device.online) is None:
                continue
            if online.live.blocks:
                self.live[device.name] = error_of(online.live.recent, classes=classes)
                self.undecided += online.drift is None
            if online.drift and online.drift.drifted:
                usual = error_of(ErrorSums(1, online.drift.usual), classes=classes)
                self.drifted[device.name] = (
                    f"has drifted: its live error has risen from {error_text(usual, measure)}, "
                    "and no new rows have shown it to be well yet"
                )
        self.live_error = fmean(self.live.values()) if self.live else None

    def _tally(self, devices: list[Member]) -> None:
        latest = list(self._run.history.recent)[-_ROUNDS_JUDGED:]
        matrix = outcome_matrix(latest, max((each.number for each in devices), default=-1) + 1)
        present = (matrix != Outcome.ABSENT).sum(axis=0)
        partial, late, missing = (
            (matrix == outcome).sum(axis=0)
            for outcome in (Outcome.PARTIAL, Outcome.LATE, Outcome.MISSING)
        )
        absent_now = (matrix[-1:] == Outcome.MISSING).any(axis=0)
        recovered = (matrix[-_ROUNDS_TO_RECOVER:] < Outcome.LATE).all(axis=0)
        losing = absent_now | (late + missing > _LOSS_TOLERATED * present) & ~recovered
        columns = (present, partial, late, missing, absent_now, losing)
        # Plain lists: they are read one device at a time.
        self._present, self._partial, self._late, self._missing, self._absent_now, self._losing = (
            column.tolist() for column in columns
        )
        self.lost_share = float((late + missing).sum() / max(present.sum(), 1))

    def _find_outliers(self, members: list[Member]) -> None:
        errors = {each.name: error for each in members if (error := self.error(each)) is not None}
        self.outliers: dict[str, str] = {}
        """For each device whose error is far above the others', that in words."""
        if len(errors) < _FEWEST_TO_JUDGE:
            return
        low, median, high = np.quantile(list(errors.values()), [0.25, 0.5, 0.75]).tolist()
        measure = self._run.error_measure
        usual = error_text(median, measure)
        for device in members:
            error, scores = errors.get(device.name, 0.0), device.scores.test or device.scores.train
            # Where most devices make no mistakes, two on one of them are still no sign.
            slack = median / 2 if measure == "RMSE" else 3 / scores.rows if scores else 0
            if error > high + max(_FAR_OUT * (high - low), slack):
                self.outliers[device.name] = f"its error is far above the median of {usual}"

    def _state(self, device: Member) -> str:
        if device.status is not MemberStatus.ENROLLED:
            return device.status.value
        if not device.connected and device.timing.asleep:
            return "asleep"
        if self._run.live and not device.connected:
            return "overdue" if device.timing.sleeps else "offline"
        number = device.number
        if number >= len(self._present) or not self._present[number]:
            return "ok" if device.timing.last_round else "ready"  # It may be resting.
        if self._run.converged:
            # The proof covers every device, so the rounds that one missed no longer matter.
            if self._unconfirmed(device):
                return "missing"
            return "late" if self._losing[number] and self._overran(device) else "ok"
        if self._losing[number]:
            return "late" if self._is_slow(device) else "missing"
        return "partial" if 2 * self._partial[number] > self._present[number] else "ok"

    def _unconfirmed(self, device: Member) -> bool:
        return self._run.phase == "finished" and not self._run.has_model(device)

    def _is_absent(self, device: Member, state: str) -> bool:
        """Gone, or silent for longer than a lost reply or two would explain."""
        if state != "missing":
            return state in ("offline", "overdue")
        return device.timing.silence > _DEADLINES_OF_SILENCE * (self._run.deadline or 0)

    def _is_slow(self, device: Member) -> bool:
        """Its replies take longer than a round, but the next one is not overdue."""
        if self._late[device.number] < 2 and not self._overran(device):
            return False
        return (
            not self._absent_now[device.number]
            or device.timing.silence <= 2 * device.timing.turnaround
        )

    def _overran(self, device: Member) -> bool:
        return device.timing.turnaround > (self._run.deadline or math.inf)

    def _rank(self, device: Member, state: str) -> tuple[float, ...]:
        severity: float = _SEVERITY[state]
        if _fault(device) is not None:
            severity = min(severity, len(TROUBLED) - 1)
        if device.name in self.outliers or device.name in self.drifted or device.scores.declined:
            severity = min(severity, len(TROUBLED) - 0.5)
        missed, error = device.timing.missed_rounds, self.error(device) or 0
        return (severity, -missed, -error) if state in TROUBLED else (severity, -error, -missed)

    def _reason(self, device: Member, state: str) -> str:
        if state in _FIXED_REASONS:
            return _FIXED_REASONS[state]
        if state in ("ready", "ok"):
            return ""
        last = (
            f"last replied in round {device.timing.last_round:,}"
            if device.timing.last_round
            else ""
        )
        if state in ("asleep", "overdue"):
            usual = device.timing.longest_absence
            rhythm = f"usually back within {duration(usual)}" if usual else ""
            late = "away for much longer than usual" if state == "overdue" else ""
            return "; ".join(filter(None, (late, rhythm, last)))
        if state == "offline":
            return f"disconnected; {last}" if last else "disconnected before its first reply"
        if state == "missing" and self._run.converged:
            return "has not confirmed the final model"
        if state == "partial":
            return f"runs out of time after {device.timing.passes:.2g} passes over its rows"
        if state == "late" and self._overran(device):
            transit, work = device.timing.round_trip or 0.0, device.timing.work_seconds
            if transit > work:
                return f"slow link, with {duration(transit)} in transit"
            return f"slow to compute, at {duration(work)} a reply"
        if not last:
            return "has never replied"
        rounds = count(self._present[device.number], "round")
        if self._missing[device.number] == self._present[device.number]:
            return f"silent; {last}"
        lost = self._missing[device.number] + self._late[device.number]
        return f"{'missed' if state == 'missing' else 'too late for'} {lost} of the last {rounds}"


def _fault(device: Member) -> str | None:
    return (device.online and device.online.trouble) or device.last_error


def _distance(name: str, wanted: str) -> int:
    return 0 if name == wanted else 1 if name.endswith(wanted) else 2


def _sorted(devices: list[Member], order: str) -> list[Member]:
    """Those without the value come last either way."""
    field = order.removeprefix("-")
    read = attrgetter(ORDERS[field])

    def value(device: Member) -> Any:
        try:
            return natural(device.name) if field == "name" else read(device)
        except (AttributeError, ZeroDivisionError):  # It has no scores.
            return None

    known = sorted((d for d in devices if value(d) is not None), key=value, reverse=order != field)
    return known + [device for device in devices if value(device) is None]


def _mean(scores: Sequence[Scores]) -> DeviceScores | None:
    """Each measure's mean over the devices that it applies to."""
    means: dict[str, Any] = {"rows": sum(each.rows for each in scores)}
    for measure in ("error", "balanced_error", "auc", "log_loss"):
        known = [value for each in scores if (value := getattr(each, measure)) is not None]
        means[measure] = fmean(known) if known else None
    return DeviceScores(**means) if scores else None


def _baselines(comparison: Comparison) -> list[Baseline]:
    devices = comparison.devices
    return [
        Baseline(
            name=match.baseline,
            label=RIVALS[match.baseline],
            test=_mean([each.scores.baselines[match.baseline] for each in devices]),
            test_error=fmean(each.scores.baselines[match.baseline].error for each in devices),
            own_error=fmean(each.error for each in comparison.own),
            figure=match.theirs,
            own_figure=match.own,
            outcome=match.outcome,
            better=match.better,
            equal=match.equal,
            worse=match.worse,
            losers=comparison.losers[match.baseline][:_LOSERS_NAMED],
        )
        for match in comparison.matches
    ]
