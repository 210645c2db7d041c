"""The device's half of a method whose models are linear, but for its `fit`."""

from collections.abc import Sequence

import numpy as np

from fedmocha.core.arrays import Array, Indices, joined, rows_of, starts_of
from fedmocha.core.losses import make_loss
from fedmocha.core.metrics import Scores, evaluate_each
from fedmocha.device_agent.client import Client, Evaluation
from fedmocha.device_agent.examples import Selected
from fedmocha.device_agent.meter import Meter
from fedmocha.device_agent.refine import refine
from fedmocha.device_agent.validation import beside_naive, in_users_units
from fedmocha.device_agent.weighting import class_weights
from fedmocha.methods.linear.messages import LinearWeights
from fedmocha.methods.linear.weights import checked_weights, linear_model
from fedmocha.models.model import Model
from fedmocha.preprocessing.transform import Transform
from fedmocha.protocol.messages import Setup


def _row_scores(selected: Selected, weights: Array) -> Array:
    """Outputs × rows, from a model for each device."""
    if len(weights) == 1:
        return selected.design().scores(weights[0])
    return np.asarray(np.einsum("nd,nkd->kn", selected.design().matrix, weights[selected.owners()]))


class LinearClient(Client):
    model_types: tuple[type, ...] = (LinearWeights,)

    @classmethod
    def fleet_model(
        cls, setup: Setup, transform: Transform, payload: LinearWeights, name: str
    ) -> Model:
        return linear_model(setup, transform, payload, name)

    def model(self, member: int, payload: LinearWeights, name: str, meter: Meter) -> Model:
        model = linear_model(self.setup, self.examples.transforms[member], payload, name)
        if not payload.adaptation.size:
            return model
        return refine(model, self.examples.datasets[member].table, name, meter)

    def evaluate(
        self, members: Sequence[int], payloads: Sequence[LinearWeights], *, breakdown: bool
    ) -> list[Evaluation]:
        """The fleet's model is not scored, since the device will refine it."""
        examples, evaluations = self.examples, [Evaluation()] * len(members)
        own = [i for i, each in enumerate(payloads) if not each.adaptation.size]
        if not own:
            return evaluations
        devices, transform = np.array([members[i] for i in own]), examples.transforms[0]
        weights = checked_weights(joined([payloads[i].weights for i in own]), transform, len(own))
        rows, origins = rows_of(examples.starts, devices), examples.fitted.origins
        targets, origins = examples.targets[:, rows], None if origins is None else origins[rows]
        scores, starts = (
            self.fitted_scores(devices, weights),
            starts_of(examples.fitted.sizes[devices]),
        )
        train = self._measure(devices, scores, targets, starts)
        train, test = in_users_units(train, scores, origins), {}
        tested, selected = examples.tested(devices.tolist())
        if tested:
            weights = weights[tested]
            if self.setup.refit:
                sent = joined([payloads[own[i]].unrefitted for i in tested])
                weights = checked_weights(sent, transform, len(tested))
            scores, targets = _row_scores(selected, weights), selected.targets()
            found = self._measure(devices[tested], scores, targets, selected.starts, breakdown)
            found, refit = (
                in_users_units(found, scores, selected.origins),
                self.setup.refit,
            )
            found = beside_naive(found, examples, devices[tested], scores, selected, refit=refit)
            test = dict(zip(tested, found, strict=True))
        for i, position in enumerate(own):
            evaluations[position] = Evaluation(train[i], test.get(i))
        return evaluations

    def fitted_scores(self, members: Indices, weights: Array) -> Array:
        """Outputs × the members' fitted rows, from members × outputs × weights."""
        every = np.zeros((len(self.examples.datasets), *weights.shape[1:]))
        every[members] = weights
        return _row_scores(self.examples.fitted, every)[:, rows_of(self.examples.starts, members)]

    def _measure(
        self,
        members: Indices,
        scores: Array,
        targets: Array,
        starts: Indices,
        breakdown: bool = False,
    ) -> list[Scores]:
        schema = self.examples.schema
        transforms = [self.examples.transforms[member] for member in members.tolist()]
        return evaluate_each(
            make_loss(self.setup.loss, self.setup.loss_width),
            scores,
            targets,
            class_weights(targets, schema, self.setup.balanced),
            starts,
            classes=bool(schema.classes),
            target_gain=np.array([each.target_gain for each in transforms]),
            floor=np.array([each.floor for each in transforms]),
            breakdown=breakdown,
            fewest_rows=self.examples.cover.fewest_rows,
        )
