"""From the weights that a device is sent to its model. It needs no solver."""

import math

import numpy as np

from fedmocha.core.arrays import Array, Singles
from fedmocha.core.errors import PeerError
from fedmocha.device_agent.client import MODEL_MISMATCH
from fedmocha.methods.linear.messages import LinearWeights
from fedmocha.models.model import Model, model_terms
from fedmocha.preprocessing.schema import outputs
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import Setup


def checked_weights(sent: Singles, transform: Transform, devices: int = 1) -> Array:
    """Devices × outputs × weights."""
    if sent.size != devices * outputs(transform.schema) * transform.size:
        raise PeerError(MODEL_MISMATCH)
    weights = sent.astype(np.float64).reshape(devices, -1, transform.size)
    if not math.isfinite(weights.sum()):
        raise PeerError("a model holds NaN or infinity")
    return weights


def linear_model(setup: Setup, transform: Transform, payload: LinearWeights, name: str) -> Model:
    weights = checked_weights(payload.weights, transform)
    adaptation = np.zeros(weights.shape[1])
    if payload.adaptation.size:
        if payload.adaptation.size != len(adaptation) or not np.isfinite(payload.adaptation).all():
            raise PeerError(MODEL_MISMATCH)
        adaptation[:] = payload.adaptation
    return Model((name,), weights, adaptation=adaptation, **model_terms(transform.schema, setup))
