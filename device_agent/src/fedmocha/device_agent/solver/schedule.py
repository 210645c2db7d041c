"""Shares a meter's time between problems, and between the methods that can solve them.

Problems take turns, in laps that grow. Coordinate steps cost nothing to start, so they go first;
a dearer method, or a cache, is taken up once a comparable sum has been spent without it.
"""

import math
from collections.abc import Sequence

from fedmocha.core.arrays import Array
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.solver.attempt import Attempt
from fedmocha.device_agent.solver.design import MATRIX_SPEEDUP, Design, Task
from fedmocha.device_agent.solver.newton import expected_flops, newton_steps
from fedmocha.device_agent.solver.spectral import Spectrum

_FIRST_PASSES, FIRST_FLOPS = 4, 1e6
_GROWTH = 3
_PIVOT_PATIENCE = 8
_NEWTON_OVERRUN = 8
_STIFF = 10
_FAIRLY_TALL = 5
_FORESIGHT = 6  # A cache serves the rounds to come as well as this one.
_LEAST_PASSES = 1 / 16  # Made even when there is no time at all.
_SPECTRAL_PASSES = 2
# Past this many passes, a lap that closes next to none of the gap is the last.
_HOPELESS_PASSES = 1e4


class Experience:
    """What earlier calls have taught about a device's problems."""

    __slots__ = ("calls", "gram", "guesses", "needs_newton", "work")

    def __init__(self) -> None:
        self.calls = 0
        self.work = 0.0
        self.needs_newton = False
        self.gram: Task[None] | None = None
        self.guesses: dict[int, Array] = {}


class Schedule:
    """One call's laps."""

    __slots__ = ("_allowance", "_counts_down", "_design", "_experience", "_meter", "_pass")

    def __init__(
        self,
        design: Design,
        experience: Experience,
        meter: Meter,
        pass_flops: float,
        max_passes: float,
    ) -> None:
        self._design, self._experience, self._meter = design, experience, meter
        self._pass, self._allowance = pass_flops, max_passes * pass_flops
        self._counts_down = False

    def charge(self, flops: float) -> None:
        """Pay for fixed work. A grant that this shrinks is all the time left, not a slice of it."""
        before = self._meter.grant()
        self._meter.spend(flops)
        self._counts_down = self._meter.grant() < before

    def run(self, attempts: Sequence[Attempt], spectra: Sequence[Spectrum | None]) -> bool:
        """Work until nothing is left to do (True), or no time is left to do it in (False)."""
        quantum = max(_FIRST_PASSES * self._pass, FIRST_FLOPS)
        # Whoever goes last may be cut short, so the order changes from call to call.
        first = self._experience.calls % len(attempts)
        pending = [*attempts[first:], *attempts[:first]]
        unsolved = dict(zip(attempts, spectra, strict=True)) if spectra else {}
        while pending:
            if unsolved:
                self._solve_directly(unsolved, quantum)
                pending = [attempt for attempt in pending if not attempt.done]
            self._consider_gram(pending, quantum)
            short, later = False, []
            for place, attempt in enumerate(pending):
                turn = min(quantum, self._allowance - attempt.work)
                share = self._share(len(pending) - place)
                hopeful = self._take_turn(attempt, min(turn, share), share)
                if not attempt.done and attempt.work < self._allowance and hopeful:
                    later.append(attempt)
                    short |= share < min(turn, self._pass)
            if short:
                return False
            pending = later
            quantum *= _GROWTH
        return True

    def _share(self, sharers: int) -> float:
        """The flops that each of so many may have, after the survey that ends a turn."""
        grant = self._meter.grant()
        if self._counts_down:
            return max(grant / sharers - self._design.flops, 0.0)
        return math.inf if grant > 0 else 0.0

    def _take_turn(self, attempt: Attempt, turn: float, share: float) -> bool:
        """Returns whether another turn could still be of use."""
        experience, began = self._experience, attempt.work
        least = min(_LEAST_PASSES * self._pass, self._allowance)
        long = began > _HOPELESS_PASSES * self._pass and turn > began / 2
        gain = attempt.state["gain"] if long else 0.0
        if began == 0 and turn <= least:
            attempt.descend(least, self._meter, regardless=True)
        elif turn > 0:
            if not attempt.loss.joint:  # The softmax has a Newton's method of its own.
                self._try_newton(attempt, turn, share)
            if not attempt.done and attempt.work - began < turn:
                attempt.descend(turn - (attempt.work - began), self._meter)
            if not attempt.done and attempt.state["gain"] == 0:
                attempt.descend(least, self._meter, regardless=True)
        experience.work += attempt.work - began
        return not long or attempt.state["gain"] - gain > 1e-3 * attempt.state["gap"]

    def _try_newton(self, attempt: Attempt, turn: float, share: float) -> None:
        """Run Newton's method, if it is due and the time allowed looks enough."""
        eager = self._experience.needs_newton or self._would_sweep_long(attempt)
        if not (eager or attempt.work > 0):
            return
        allowed = min(self._allowance - attempt.work, share)
        if attempt.newton is None:
            free = attempt.state["free"] if attempt.work > 0 else self._design.count
            cost = expected_flops(self._design, attempt.loss, int(free))
            # Where the free rows fit in the kernels' factor, pivoting is usually quicker.
            few = free < attempt.scratch.factor.shape[1] and not self._design.tall
            patience = _PIVOT_PATIENCE if few else 1
            due = eager or patience * cost <= attempt.work + turn
            if not due or cost > allowed:
                return
            attempt.newton = newton_steps(attempt, self._experience.guesses)
            attempt.descend(0.0, self._meter)
            # One that ends in its first turn frees its memory, and gives the next a good start.
            turn = max(turn, min(_NEWTON_OVERRUN * cost, allowed))
        if not attempt.done:
            attempt.work += (spent := self._drive(attempt.newton, turn))
            if spent >= allowed and not attempt.done:
                attempt.newton = None  # Frees its arrays. Its model is kept among the guesses.

    def _would_sweep_long(self, attempt: Attempt) -> bool:
        """Under the logistic loss no row comes to rest, so there Newton's method pays sooner."""
        design = self._design
        is_fairly_tall = attempt.loss.entropy and design.count > _FAIRLY_TALL * design.size
        if not (design.tall or is_fairly_tall) or (passes := attempt.stiffness) <= _STIFF:
            return False
        if design.tall:
            return True
        return expected_flops(design, attempt.loss, design.count) < passes * self._pass / 3

    def _drive(self, task: Task[None], flops: float) -> float:
        """Carry on with a task for about so many flops, and return those spent."""
        spent = 0.0
        while spent < flops and self._meter.grant() > 0:
            piece = next(task, None)
            if piece is None:
                break
            self._meter.spend(piece)
            spent += piece
        return spent

    def _build(self, task: Task[None], cost: float, sharers: int, quantum: float) -> None:
        """Work on a cache, if the work done without it and now in hand would have paid for it."""
        at_hand = sharers * min(quantum, self._allowance, self._share(sharers) / 2)
        worth = MATRIX_SPEEDUP * _FORESIGHT
        if cost <= worth * (self._experience.work + at_hand):
            self._drive(task, min(worth * at_hand, self._share(1) / 2))

    def _consider_gram(self, pending: Sequence[Attempt], quantum: float) -> None:
        design, experience = self._design, self._experience
        cost = design.switch_flops
        if cost == math.inf or not pending:
            return
        experience.gram = experience.gram or design.switch_to_gram()
        self._build(experience.gram, cost, len(pending), quantum)
        if design.switch_flops == math.inf:
            for attempt in pending:
                attempt.problem = attempt.problem._replace(model=attempt.problem.scores)

    def _solve_directly(self, unsolved: dict[Attempt, Spectrum | None], quantum: float) -> None:
        """Solve the problems whose spectrum is ready, and strike them from `unsolved`."""
        groups: dict[Spectrum, list[Attempt]] = {}
        cost = _SPECTRAL_PASSES * self._pass
        for attempt, spectrum in unsolved.items():
            if spectrum and not attempt.done and attempt.work + cost <= self._allowance:
                groups.setdefault(spectrum, []).append(attempt)
        for spectrum, group in groups.items():
            if not spectrum.ready:
                self._build(spectrum.building, spectrum.flops, len(group), quantum)
            if spectrum.ready and self._share(len(unsolved)) >= cost:
                flops = spectrum.solve(group)
                self._meter.spend(flops * len(group))
                for attempt in group:
                    attempt.work += flops
                    del unsolved[attempt]
