import numpy as np
import pytest

from fedmocha.preprocessing.quantiles import group_sizes, quantiles, sketch, thresholds


def test_every_row_is_in_one_group_of_five_or_more():
    for rows in [*range(5, 200), 10**6]:
        assert group_sizes(rows).sum() == rows and group_sizes(rows).min() >= 5
    assert sketch(np.ones((3, 4))).shape == (3, 0)


@pytest.mark.parametrize("rows", [5, 11, 40, 1000])
def test_neither_a_sketch_nor_a_threshold_is_a_cell(rows):
    cells = np.random.default_rng(0).normal(size=(20, rows)).astype(np.float32)
    points = sketch(cells)
    assert not np.isin(points, cells).any()
    assert not np.isin(thresholds([points], [rows], 63), cells).any()


def test_a_lone_cell_among_zeros_leaves_no_trace():
    assert not sketch(np.array([[0.0] * 49 + [7.0]])).any()


def test_a_rare_value_gets_a_threshold_and_a_constant_none():
    cells = np.array([[0.0] * 990 + [1.0] * 10, [3.0] * 1000])
    rare, constant = thresholds([sketch(cells)], [1000], 4)
    assert 0 < rare[0] < 1 and np.isinf([*rare[1:], *constant]).all()


def test_the_quantiles_are_the_fleets_and_pass_over_columns_not_sketched():
    random = np.random.default_rng(0)
    cells = [random.normal(t / 4, 1, (2, 500)) for t in range(12)]
    sketches = list(map(sketch, cells))
    for each in sketches[1:]:
        each[1] = np.nan
    found, levels = quantiles(sketches, [500] * 12, 9)[:, 1:-1], np.arange(1, 8) / 8
    assert found[0] == pytest.approx(np.quantile(np.hstack(cells)[0], levels), abs=0.05)
    assert found[1] == pytest.approx(np.quantile(cells[0][1], levels), abs=0.05)


def test_a_table_without_numbers_has_an_empty_sketch():
    assert sketch(np.empty((0, 40))).size == 0
