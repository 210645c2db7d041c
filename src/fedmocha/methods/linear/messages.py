"""A linear model on the wire."""

from dataclasses import dataclass, field

from fedmocha.core.arrays import Packed, Singles, no_singles
from fedmocha.protocol.messages import Payload


@dataclass(slots=True)
class LinearWeights(Payload):
    weights: Packed
    """Outputs × weights."""
    unrefitted: Packed = field(default_factory=no_singles)
    """Where `weights` were fitted on the test rows too: the model to score on those."""
    adaptation: Singles = field(default_factory=no_singles)
    """Where the model is the fleet's and not the device's own: the τ to refine each output with."""
