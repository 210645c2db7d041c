"""Vectors in fewer bytes."""

import numpy as np
import pytest

from fedmocha.methods.dual.compression import UNQUANTISED, quantised
from fedmocha.protos.packing import pack, unpack


@pytest.mark.parametrize("bits", [0, 3, 5, 9, 11, UNQUANTISED])
@pytest.mark.parametrize("rows", [1, 7])
def test_rounded_vectors_come_back_exactly_in_about_the_bits_promised(rows, bits):
    random = np.random.default_rng(bits)
    vectors = random.normal(size=(rows, 600)) * 10.0 ** random.integers(-20, 20, (rows, 1))
    vectors[1:2] = 0
    sent = quantised(vectors, bits)
    assert (abs(sent - vectors) <= vectors.std(axis=1)[:, None] * 2.0**-bits).all()
    assert np.array_equal(unpack(pack(sent)), sent.ravel())
    assert 8 * len(pack(sent)) / sent.size <= (32 if bits == UNQUANTISED else bits + 4)


@pytest.mark.parametrize("odd", [np.nan, np.inf, 3e38, 1e-45, 2.0**99, -(2.0**15), 32767])
@pytest.mark.parametrize("rest", [0, 1])
def test_nothing_is_lost_of_any_value(odd, rest):
    values = np.float32([odd, *[rest] * 99])
    assert np.array_equal(unpack(pack(values)), values, equal_nan=True)


def test_floats_of_few_digits_and_any_size_come_back_exactly_in_half_the_bytes():
    random = np.random.default_rng(0)
    values = np.float32(random.integers(-200, 200, 600) * 2.0 ** random.integers(-9, 9, 600))
    values[0] = -0.0
    assert unpack(pack(values)).tobytes() == values.tobytes()
    assert len(pack(values)) < values.nbytes / 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sizes", [1, 2.0 ** np.arange(40)], ids=["multiples", "floats"])
def test_damaged_bytes_give_finite_values_or_an_error(sizes):
    random, refused = np.random.default_rng(0), 0
    data = pack(quantised(random.normal(size=(3, 40)), 9) * sizes)
    for _ in range(3000):
        damaged = bytearray(data[: random.choice([len(data), random.integers(1, len(data))])])
        damaged[random.integers(min(len(damaged), 12))] = random.integers(256)
        try:
            values = unpack(bytes(damaged))
        except ValueError:
            refused += 1
        else:
            assert len(damaged) % 4 == 0 or damaged[0] == 0 or np.isfinite(values).all()
    assert refused > 1000
