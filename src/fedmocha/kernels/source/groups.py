"""What the solver of a group calls. Device d has the rows from `starts[d]` to the next start.

Arrays are problems × rows, or problems × devices (× weights). Each call does the devices from
`first` and before `end`.
"""

from cython import address, bint, declare, nogil
from cython.cimports.libc.math import INFINITY

from fedmocha.kernels.source.access import combine_four, score_four
from fedmocha.kernels.source.arrays import Index, doubles, int64s, written_doubles
from fedmocha.kernels.source.solver import proven_theta, sum_terms, take_turn
from fedmocha.kernels.source.structs import Problem, loss_of, rows_of, scratch_of, states_of


def score_group(
    first: Index, end: Index, starts: object, matrix: object, models: object, scores: object
) -> None:
    many, devices, count = len(models), len(starts) - 1, len(matrix)
    width: Index = matrix.shape[1]
    edges, x, weights = int64s(starts), doubles(matrix), doubles(models)
    found = written_doubles(scores)
    with nogil:
        for d in range(first, end):
            for j in range(many):
                model = weights + (j * devices + d) * width
                for i in range(edges[d], edges[d + 1], 4):
                    score_four(x, width, i, edges[d + 1], model, found + j * count)


def combine_group(
    first: Index, end: Index, starts: object, matrix: object, alpha: object, sums: object
) -> None:
    many, devices, count = len(alpha), len(starts) - 1, len(matrix)
    width: Index = matrix.shape[1]
    edges, x, shares = int64s(starts), doubles(matrix), doubles(alpha)
    totals = written_doubles(sums)
    with nogil:
        for d in range(first, end):
            for j in range(many):
                own = totals + (j * devices + d) * width
                for i in range(edges[d], edges[d + 1], 4):
                    combine_four(x, width, i, edges[d + 1], shares + j * count, own)


def total_group(
    first: Index,
    end: Index,
    starts: object,
    loss: object,
    problems: object,
    targets: object,
    weights: object,
    points: object,
    dual: bint,
    sums: object,
) -> None:
    many, devices, shape = len(problems), len(starts) - 1, loss_of(loss)
    edges, chosen, totals = int64s(starts), int64s(problems), written_doubles(sums)
    y, c, at, count = doubles(targets), doubles(weights), doubles(points), edges[devices]
    with nogil:
        for d in range(first, end):
            for j in range(many):
                posed, given = chosen[j] * count + edges[d], j * count + edges[d]
                totals[j * devices + d] = sum_terms(
                    shape, y + posed, c + posed, at + given, edges[d + 1] - edges[d], dual
                )


def advance_group(
    first: Index,
    end: Index,
    starts: object,
    layout: object,
    norms: object,
    loss: object,
    problems: object,
    posed: object,
    states: object,
    room: object,
    turns: object,
    thetas: object,
) -> None:
    """One turn for each problem of each device. The targets, weights and alpha that are `posed`
    have a row for every problem, and the scores and models for those of `problems`."""
    many, devices, shape = len(problems), len(starts) - 1, loss_of(loss)
    edges, chosen, accounts = int64s(starts), int64s(problems), states_of(states)
    y, c, alpha = doubles(posed.targets), doubles(posed.weights), written_doubles(posed.alpha)
    scores, models = written_doubles(posed.scores), written_doubles(posed.model)
    flops, proven, scratch = doubles(turns), written_doubles(thetas), scratch_of(room)
    whole = rows = rows_of(layout, norms, layout.doubles.shape[1])
    problem = declare(Problem)
    problem.classes = 1
    with nogil:
        for d in range(first, end):
            rows.count, rows.norms = edges[d + 1] - edges[d], whole.norms + edges[d]
            rows.doubles = whole.doubles + edges[d] * whole.width
            for j in range(many):
                row, cell = chosen[j] * whole.count + edges[d], j * devices + d
                problem.targets, problem.weights, problem.alpha = y + row, c + row, alpha + row
                problem.scores = scores + j * whole.count + edges[d]
                problem.model, state = models + cell * whole.width, accounts + cell
                take_turn(
                    address(rows),
                    shape,
                    address(problem),
                    state,
                    address(scratch),
                    flops[d],
                    INFINITY,
                )
                proven[cell] = proven_theta(state)
