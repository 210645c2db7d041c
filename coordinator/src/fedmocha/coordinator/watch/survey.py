"""One pass over the fleet: each device's state and the reason for it, worst first."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from fedmocha.coordinator.history import Outcome, RoundRecord
from fedmocha.coordinator.membership import Device, Standing
from fedmocha.coordinator.results.comparison import Comparison, compare
from fedmocha.coordinator.results.run import Run
from fedmocha.core.figures import count, duration
from fedmocha.protos.v1.status_pb2 import Baseline, DeviceStatus

TROUBLED = ("forgotten", "offline", "missing", "late")
STATES = (*TROUBLED, "partial", "joining", "held-back", "left-out", "ready", "ok")

_SEVERITY = {state: place for place, state in enumerate(STATES)}
_ROUNDS_JUDGED = 10
_LOSS_TOLERATED = 0.25
_FIXED_REASONS = {
    "forgotten": "silent for so long that training went on without it",
    "joining": "has not described its rows yet",
    "held-back": "has too few rows to send anything; it still gets a model",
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
        self._tally(devices)
        states = [self._state(device) for device in devices]
        keys = [self._rank(device, state) for device, state in zip(devices, states, strict=True)]
        self.ranked = [devices[i] for i in sorted(range(len(devices)), key=keys.__getitem__)]
        self.states = Counter(states)
        self.connected = sum(device.connected for device in devices)
        self.faults = sum(device.last_error is not None for device in devices)
        members = [device for device in devices if device.standing is Standing.ENROLLED]
        errors = [device.scores.test.error for device in members if device.scores.test]
        self.test_error = fmean(errors) if errors else None
        self.comparison = compare(run.job, members)
        self.baselines = _baselines(self.comparison) if self.comparison else []
        self.notes = run.notes()

    def describe(self, device: Device) -> DeviceStatus:
        state = self._state(device)
        return DeviceStatus(
            name=device.name,
            state=state,
            reason=self._reason(device, state),
            connected=device.connected,
            rows=device.rows,
            empty_cells=device.empty_cells,
            last_round=device.pace.last_round,
            missed_rounds=device.pace.missed_rounds,
            passes=device.pace.passes,
            total_passes=device.pace.total_passes,
            theta=device.pace.theta,
            work_seconds=device.pace.work_seconds,
            round_trip=device.pace.round_trip,
            last_error=device.last_error,
            notes=device.notes,
            train_error=device.scores.train.error if device.scores.train else None,
            test_error=device.scores.test.error if device.scores.test else None,
            baseline_errors={
                name: scores.error for name, scores in device.scores.baselines.items()
            },
        )

    def _tally(self, devices: list[Device]) -> None:
        latest = list(self._run.history.recent)[-_ROUNDS_JUDGED:]
        matrix = outcome_matrix(latest, max((each.number for each in devices), default=-1) + 1)
        present = (matrix != Outcome.ABSENT).sum(axis=0)
        partial, late, missing = (
            (matrix == outcome).sum(axis=0)
            for outcome in (Outcome.PARTIAL, Outcome.LATE, Outcome.MISSING)
        )
        absent_now = (matrix[-1:] == Outcome.MISSING).any(axis=0)
        losing = absent_now | (late + missing > _LOSS_TOLERATED * present)
        columns = (present, partial, late, missing, absent_now, losing)
        # Plain lists: they are read one device at a time.
        self._present, self._partial, self._late, self._missing, self._absent_now, self._losing = (
            column.tolist() for column in columns
        )
        self.lost_share = float((late + missing).sum() / max(present.sum(), 1))

    def _state(self, device: Device) -> str:
        if device.standing is not Standing.ENROLLED:
            return device.standing.value
        if self._run.live and not device.connected:
            return "offline"
        number = device.number
        if number >= len(self._present) or not self._present[number]:
            return "ready"
        if self._losing[number]:
            return "late" if self._is_slow(device) else "missing"
        return "partial" if 2 * self._partial[number] > self._present[number] else "ok"

    def _is_slow(self, device: Device) -> bool:
        """Its replies take longer than a round, but the next one is not overdue."""
        if self._late[device.number] < 2 and not self._overran(device):
            return False
        return (
            not self._absent_now[device.number] or device.pace.silence <= 2 * device.pace.turnaround
        )

    def _overran(self, device: Device) -> bool:
        return device.pace.turnaround > (self._run.deadline or math.inf)

    def _rank(self, device: Device, state: str) -> tuple[float, ...]:
        severity = _SEVERITY[state]
        if device.last_error is not None:
            severity = min(severity, len(TROUBLED) - 1)
        return severity, -device.pace.missed_rounds, device.pace.passes if state == "partial" else 0

    def _reason(self, device: Device, state: str) -> str:
        if state in _FIXED_REASONS:
            return _FIXED_REASONS[state]
        if state in ("ready", "ok"):
            return ""
        last = f"last replied in round {device.pace.last_round:,}" if device.pace.last_round else ""
        if state == "offline":
            return f"disconnected; {last}" if last else "disconnected before its first reply"
        if state == "partial":
            return f"runs out of time after {device.pace.passes:.2g} passes over its rows"
        if state == "late" and self._overran(device):
            transit, work = device.pace.round_trip or 0.0, device.pace.work_seconds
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


def _baselines(comparison: Comparison) -> list[Baseline]:
    devices = comparison.devices
    return [
        Baseline(
            name=match.baseline,
            test_error=fmean(each.scores.baselines[match.baseline].error for each in devices),
            own_error=fmean(each.scores.test.error for each in devices if each.scores.test),
            better=match.better,
            equal=match.equal,
            worse=match.worse,
        )
        for match in comparison.matches
    ]
