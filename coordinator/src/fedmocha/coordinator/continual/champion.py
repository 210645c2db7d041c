"""The models in use: for each device, the last that it has taken. Nothing else keeps any.

Training comes and goes beneath them. A device that is away, has too few rows or declines a newer
model keeps its place here, and only `erase` takes that from it.
"""

from collections.abc import Set
from dataclasses import replace
from typing import Any

import numpy as np

from fedmocha.core.snapshot import Snapshot, nest, unnest
from fedmocha.models.model import Model
from fedmocha.storage.model_file import pack_model, unpack_model


class Champion:
    def __init__(self, saved: Snapshot | None = None) -> None:
        self.settled = False
        """Training has come to rest once. Until then, any model is better than the one before."""
        self.facts: dict[str, Any] = {}
        """What the result says of the last models that were offered."""
        self._model: Model | None = None
        self._offered: Model | None = None
        self._request = 0
        self._withdrawn: set[str] = set()
        """From that offer. What they answer now is of the fleet's model, and not of their own."""
        self._takers: set[str] = set()
        """Of that offer, and not yet in `_model`."""
        self._passed: set[int] = set()
        self._late_takers: set[str] = set()
        if saved:
            packed = Snapshot(saved.values["model"], unnest("model", saved.arrays))
            self._model, self.facts = unpack_model(packed), saved.values.get("facts") or {}
            self.settled = saved.values.get("settled", True)
        self._before, self._taken = self._model, set[str]()
        """The models in use when the offer was made, and all who have taken it."""

    @property
    def model(self) -> Model | None:
        if self._takers and self._offered:
            self._taken |= self._takers
            self._model, self._takers = _updated(self._before, self._offered, self._taken), set()
        return self._model

    def with_progress(self, model: Model) -> Model:
        """What there is so far, while the first training goes on."""
        return _updated(self.model, model, set(model.devices))

    def offer(self, model: Model, facts: dict[str, Any], *, settled: bool, id: int = 0) -> None:
        """`id` is the request's. A device that has nothing to lose by it need not answer."""
        before = self._before = self.model
        self._offered, self.facts, self._taken = model, facts, set()
        self._request, self._withdrawn = id, set()
        late, self._passed, self._late_takers = self._late_takers, set(), set()
        self._takers = set(model.devices) - set(before.devices if before and self.settled else ())
        self._takers |= late & model.positions.keys()
        self.settled |= settled

    def pass_over(self, id: int) -> None:
        """An offer that is not worth a copy of a large fleet's models. Those who take it count as
        takers of the next, in which their own have hardly changed."""
        self._passed.add(id)

    def take(self, name: str, request: int) -> None:
        if request in self._passed and name not in self._withdrawn:
            self._late_takers.add(name)
        is_open = request == self._request and name not in self._withdrawn
        if is_open and self._offered and name in self._offered.positions:
            self._takers |= {name} - self._taken

    def withdraw(self, name: str) -> None:
        """The device is no longer offered a model of its own, and keeps the last that it took."""
        self._withdrawn.add(name)
        self._late_takers.discard(name)

    def erase(self, name: str) -> None:
        self._model, self._before, self._offered = (
            each and each.without({name}) for each in (self.model, self._before, self._offered)
        )
        self._taken.discard(name)

    def snapshot(self) -> Snapshot | None:
        if (model := self.model) is None:
            return None
        packed = pack_model(model)
        values = {"model": packed.values, "facts": self.facts, "settled": self.settled}
        return Snapshot(values, nest("model", packed.arrays))


def _updated(before: Model | None, offered: Model, takers: Set[str]) -> Model:
    """The offered model, with their former ones for the devices that have not taken it."""
    rest = before and before.without(takers)
    model, earlier = offered, []
    for each in rest.generations() if rest else ():
        if offered.is_like(each):
            model = _with_devices_of(model, each)
        elif each.target_kind == offered.target_kind:
            earlier.append(each)
    return model.beside(earlier)


def _with_devices_of(model: Model, other: Model) -> Model:
    """Those that it lacks come last, so that the others keep their places in Ω."""
    own = dict(zip(model.devices, model.weights, strict=True))
    own |= zip(other.devices, other.weights, strict=True)
    scaling = {name: each for name, each in model.scaling.items() if name not in other.positions}
    scaling |= {name: each for name, each in other.scaling.items() if name in other.positions}
    weights, spreads = np.array(list(own.values())), {**other.spreads, **model.spreads}
    return replace(model, devices=tuple(own), weights=weights, scaling=scaling, spreads=spreads)
