import numpy as np
import pytest

from fedmocha.methods.private.noise import Noise


@pytest.fixture
def no_noise(monkeypatch):
    """Returns the deviations that would have been drawn, one a number."""
    sigmas = []
    monkeypatch.setattr(
        Noise, "gaussian", lambda _, s, n: sigmas.extend([s] * n) or np.zeros(n, int)
    )
    return sigmas
