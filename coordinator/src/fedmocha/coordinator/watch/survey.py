"""One pass over the fleet: each device's state and the reason for it, worst first."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from fedmocha.coordinator.comparison import Comparison, compare
from fedmocha.coordinator.device import Device
from fedmocha.coordinator.record import Outcome, RoundRecord
from fedmocha.coordinator.watch.run import Run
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
        members = [device for device in devices if device.standing == "enrolled"]
        errors = [device.test.error for device in members if device.test]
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
            last_round=device.last_round,
            missed_rounds=device.missed_rounds,
            passes=device.passes,
            total_passes=device.total_passes,
            theta=device.theta,
            work_seconds=device.work_seconds,
            round_trip=device.round_trip,
            last_error=device.last_error,
            notes=device.notes,
            train_error=device.train.error if device.train else None,
            test_error=device.test.error if device.test else None,
            baseline_errors={name: scores.error for name, scores in device.baselines.items()},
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
        if device.standing != "enrolled":
            return device.standing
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
        return not self._absent_now[device.number] or device.silence <= 2 * _turnaround(device)

    def _overran(self, device: Device) -> bool:
        return _turnaround(device) > (self._run.deadline or math.inf)

    def _rank(self, device: Device, state: str) -> tuple[float, ...]:
        severity = _SEVERITY[state]
        if device.last_error is not None:
            severity = min(severity, len(TROUBLED) - 1)
        return severity, -device.missed_rounds, device.passes if state == "partial" else 0

    def _reason(self, device: Device, state: str) -> str:
        if state in _FIXED_REASONS:
            return _FIXED_REASONS[state]
        if state in ("ready", "ok"):
            return ""
        last = f"last replied in round {device.last_round:,}" if device.last_round else ""
        if state == "offline":
            return f"disconnected; {last}" if last else "disconnected before its first reply"
        if state == "partial":
            return f"runs out of time after {device.passes:.2g} passes over its rows"
        if state == "late" and self._overran(device):
            transit, work = device.round_trip or 0.0, device.work_seconds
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


def _turnaround(device: Device) -> float:
    return device.work_seconds + (device.round_trip or 0.0)


def _baselines(comparison: Comparison) -> list[Baseline]:
    devices = comparison.devices
    return [
        Baseline(
            name=match.baseline,
            test_error=fmean(each.baselines[match.baseline].error for each in devices),
            own_error=fmean(each.test.error for each in devices if each.test),
            better=match.better,
            equal=match.equal,
            worse=match.worse,
        )
        for match in comparison.matches
    ]
