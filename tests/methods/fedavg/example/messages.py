from dataclasses import dataclass

from fedmocha.core.arrays import Singles
from fedmocha.protocol.messages import Payload


@dataclass
class FedAvgRequest(Payload):
    weights: Singles
    rate: float
    lam: float


@dataclass
class FedAvgResult(Payload):
    weights: Singles
