"""The kernels' own forms of `Loss` and of what `state.py` describes."""

import cython
from cython import bint, cast, cfunc, declare, double, longlong, p_double, pointer, struct

from fedmocha.kernels import state as _state
from fedmocha.kernels.source.arrays import (
    Index,
    doubles,
    int32s,
    int64s,
    singles,
    start_of,
    written_doubles,
)

SINGLES = declare(cython.int, _state.SINGLES)
SPARSE = declare(cython.int, _state.SPARSE)
GRAM = declare(cython.int, _state.GRAM)
VISIT_FLOPS = declare(double, _state.VISIT_FLOPS)
ENTROPY_FLOPS = declare(double, _state.ENTROPY_FLOPS)
SURVEY = declare(cython.int, _state.SURVEY)
SWEEP = declare(cython.int, _state.SWEEP)
FACTOR = declare(cython.int, _state.FACTOR)
SETTLE = declare(cython.int, _state.SETTLE)
PIVOT = declare(cython.int, _state.PIVOT)
DONE = declare(cython.int, _state.DONE)

Loss = struct(low=double, high=double, curvature=double, margin=bint, entropy=bint, joint=bint)

Rows = struct(
    kind=cython.int,
    count=Index,
    width=Index,  # Of a model, in the form that this kind holds it in.
    dot_flops=double,
    add_flops=double,
    norms=p_double,
    doubles=p_double,
    singles=cython.p_float,
    values=p_double,
    columns=cython.p_int,
    starts=cython.p_longlong,
    leans=p_double,
)

Problem = struct(
    classes=Index,
    targets=p_double,
    weights=p_double,
    alpha=p_double,
    scores=p_double,
    model=p_double,
)

Scratch = struct(
    working=cython.p_longlong,  # The rows being worked on.
    members=cython.p_longlong,  # The rows in the factor.
    room=Index,  # The side of the factor's square.
    factor=p_double,
    pull=p_double,
    step=p_double,
    applied=p_double,  # Each member's alpha, as far as the model knows of it.
    probe=p_double,
)

# One problem's running account. Each field has eight bytes, since Python sees it as a record.
State = struct(
    tau=double,
    theta=double,  # Wanted.
    gap_tolerance=double,
    gap=double,  # As of the last survey.
    least_gap=double,
    gain=double,
    surveyed_gain=double,
    work=double,  # This and the next two are in floating-point operations.
    turn_ends=double,
    stage_ends=double,
    random=cython.ulonglong,
    stalls=longlong,
    active=longlong,  # The length of the working list.
    cursor=longlong,
    free=longlong,  # Rows strictly between their bounds.
    factored=longlong,
    stage=longlong,
)


def state_fields() -> list:
    """A `State` as a NumPy type."""
    blank: dict = State(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
    return [(name, "f8" if isinstance(zero, float) else "i8") for name, zero in blank.items()]


@cfunc
def states_of(array: object) -> pointer[State]:
    return cast(pointer[State], start_of(array, cython.sizeof(State), b"", True))


@cfunc
def loss_of(loss: object) -> Loss:
    return Loss(loss.low, loss.high, loss.curvature, loss.margin, loss.entropy, loss.joint)


@cfunc
def rows_of(layout: object, norms: object, width: Index) -> Rows:
    rows = declare(Rows)
    rows.kind, rows.count, rows.width = layout.kind, len(norms), width
    rows.dot_flops, rows.add_flops, rows.norms = layout.dot_flops, layout.add_flops, doubles(norms)
    if rows.kind == SPARSE:
        rows.values, rows.columns = doubles(layout.values), int32s(layout.columns)
        rows.starts, rows.leans = int64s(layout.starts), doubles(layout.leans)
    elif rows.kind == SINGLES:
        rows.singles = singles(layout.singles)
    else:
        rows.doubles = doubles(layout.doubles)
    return rows


@cfunc
def scratch_of(given: object) -> Scratch:
    scratch = declare(Scratch)
    room: Index = len(given.factor) - 3
    scratch.room, scratch.probe = room, written_doubles(given.probe)
    scratch.working = int64s(given.rows)
    scratch.members = scratch.working + (len(given.rows) - room)
    scratch.factor = written_doubles(given.factor)
    scratch.applied = scratch.factor + room * room
    scratch.step, scratch.pull = scratch.applied + room, scratch.applied + 2 * room
    return scratch
