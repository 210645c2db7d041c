"""Where a raw stream breaks off, and how fast its rows come."""

from typing import NamedTuple

import numpy as np

from fedmocha.core.arrays import Array, Indices, Mask
from fedmocha.data.table import Table
from fedmocha.preprocessing.window_features import Window

_GAP = 5.0  # Usual steps.
_FEWEST_PAUSES = 8  # To show that a stream comes in packets.
_SAME_RATE = 1.2  # A factor. Phones' sensors stray by a few percent from the rate asked of them.


class Spacing(NamedTuple):
    """The mean seconds between a stream's rows. Both are 0 where it has no clock."""

    step: float = 0.0
    doubt: float = 0.0
    """How far that may be out, since a coarse clock mistimes the ends of each stretch."""

    def fits(self, steps: tuple[float, ...]) -> bool:
        """Whether it may lie between the least and the most of `steps`, or nearly."""
        least, most = min(steps) / _SAME_RATE, max(steps) * _SAME_RATE
        return least - self.doubt <= self.step <= most + self.doubt


class Stretches(NamedTuple):
    order: Indices
    """The table's rows, in order of time."""
    breaks: Mask
    """Whether a break follows each of those but the last."""
    spacing: Spacing


def find_stretches(
    table: Table, times: Array | None, window: Window, known_steps: tuple[float, ...] | None
) -> Stretches:
    """`known_steps` are those that a model was trained on, by which it tells packets from short
    stretches. With None, as in training, the stream itself must show that it comes in packets."""
    order: Indices = np.arange(len(table))
    breaks, spacing, shuffled = np.zeros(len(table) - 1, bool), Spacing(), False
    if times is not None:
        steps = np.diff(times)
        shuffled = int(np.sum(steps < 0)) > 0.2 * int(np.count_nonzero(steps))
        if shuffled:
            order = np.argsort(times, kind="stable")
            steps = np.diff(times[order])
        elif known_steps:
            steps = np.diff(_without_outliers(times, max(known_steps)))
        if (steps > 0).any():
            breaks = _gaps(steps, window, known_steps)
            spacing = _spacing(steps, breaks)
    if table.places is not None and not shuffled:
        breaks |= np.diff(table.places) != 1
    if table.groups is not None:
        breaks |= np.diff(table.groups[order]) != 0
    return Stretches(order, breaks, spacing)


def _without_outliers(times: Array, step: float) -> Array:
    """A time far from both of its neighbours, which are close to each other, is an empty cell."""
    into, out_of = times[1:-1] - times[:-2], times[2:] - times[1:-1]
    outliers = np.minimum(abs(into), abs(out_of)) > _GAP * np.maximum(abs(into + out_of), step)
    times = times.copy()
    times[1:-1][outliers] = np.nan
    return times


def _gaps(steps: Array, window: Window, known_steps: tuple[float, ...] | None) -> Mask:
    """A gap is several usual steps. But samples that are stamped as they arrive, a packet at a
    time, are close together and then pause, and there a gap is several usual pauses."""
    gaps: Mask = abs(steps) > _GAP * np.median(steps[steps > 0])
    pauses = steps[gaps & (steps > 0)]
    if not len(pauses):
        return gaps
    long_gaps: Mask = abs(steps) > _GAP * np.median(pauses)
    if known_steps is None:
        packets = _look_like_packets(steps, gaps, pauses, window)
    else:
        packets = (
            bool(known_steps)
            and not _spacing(steps, gaps).fits(known_steps)
            and _spacing(steps, long_gaps).fits(known_steps)
        )
    return long_gaps if packets else gaps


def _look_like_packets(steps: Array, gaps: Mask, pauses: Array, window: Window) -> bool:
    """Packets come at a steady beat, and most rows are in one that is shorter than a window."""
    pause = np.median(pauses)
    steady = np.mean((pauses > pause / 2) & (pauses < pause * 2)) > 0.5
    if len(pauses) < _FEWEST_PAUSES or not steady or 0 < window.seconds < pause:
        return False
    sizes = np.diff(np.flatnonzero(np.r_[True, gaps, True]))
    lengths = sizes if window.rows else sizes * _spacing(steps, gaps).step
    short = lengths < (window.rows or window.seconds)
    return bool(sizes[short].sum() > sizes.sum() / 2)


def _spacing(steps: Array, gaps: Mask) -> Spacing:
    within = steps[~gaps & ~np.isnan(steps)]
    stretches = np.count_nonzero(np.diff(~gaps, prepend=False) & ~gaps)
    return Spacing(float(within.mean()), float(within.max() * stretches / len(within)))
