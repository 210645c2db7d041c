"""Private training: its options and the devices that it admits."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from fedmocha.core.errors import InputError, PeerError
from fedmocha.core.job import REGRESSION_LOSSES, Job
from fedmocha.methods.base import Method

if TYPE_CHECKING:
    from fedmocha.coordinator.report import Report
    from fedmocha.coordinator.strategy import Strategy
    from fedmocha.device_agent.client import Client
    from fedmocha.protocol.messages import Hello, Payload
    from fedmocha.protocol.outline import Schema, Welcome

_TESTED = "exact scores on held-out rows may not leave a device"
_UNTUNED = "private training has no penalty, and takes its steps from the noise"
# What private training cannot be combined with: the values that it does take, and why no other.
_NOT_PRIVATE: dict[str, tuple[tuple[object, ...], str]] = {
    "model": (("linear",), "trees and ranks are cut where the rows lie"),
    "kernel": (("linear",), "the noise in so many features would drown them"),
    "loss": (
        (None, "hinge", "smooth-hinge", "softmax", *REGRESSION_LOSSES),
        "two classes are learned with the smooth hinge, and only a finished model is logistic",
    ),
    "class_weight": (("none",), "the classes' counts may not leave a device"),
    "scale": ((None, "standard"), "it finds the columns' scales by itself"),
    "trend": ((None, False), "the span of a device's times may not leave it"),
    "compare": ((False,), _TESTED),
    "test_fraction": ((0,), _TESTED),
    "split": ((None, "random"), "nothing may depend on a row's neighbours"),
    "method": (("splitting",), "dual updates are not private"),
    **dict.fromkeys(("lam", "ridge", "graph", "groups", "tasks"), ((None,), _UNTUNED)),
    "regularizer": (("auto",), _UNTUNED),
}


class Private(Method):
    names = ("private",)
    selectable = False
    exact_summaries = False

    def implied_by(self, job: Job) -> bool:
        return bool(job.epsilon)

    def check(self, job: Job) -> None:
        for option, (allowed, why) in _NOT_PRIVATE.items():
            if getattr(job, option) not in allowed:
                raise InputError(f"`epsilon=` cannot be combined with that `{option}=`: {why}")
        if job.window and job.window.strip().isdigit():
            raise InputError(
                "with `epsilon=`, `window=` must be a time such as 2.5s: one more row would shift "
                "every later window that is counted in rows"
            )

    def unread(self, job: Job) -> dict[str, str]:
        unused = ("shared", "intercept_ridge", "weighting", "folds", "tol", "theta", "seed")
        return dict.fromkeys(
            (*unused, "max_passes", "smoothing", "huber_delta"), "`epsilon=` settles every step"
        )

    def welcome(self, job: Job, usual: Welcome) -> Welcome:
        return replace(usual, epsilon=job.epsilon or 0.0, delta=job.delta, digits=0)

    def admit(self, job: Job, hello: Hello) -> None:
        if not hello.private:
            raise InputError(
                f"the fleet's job is private, and asks for up to epsilon {job.epsilon:g}: "
                "give this device its own budget with `epsilon=`"
            )

    def resolve(self, job: Job, schema: Schema) -> Job:
        """Huber's delta is half of the target's spread, which only the noisy sums will tell."""
        loss = "softmax" if len(schema.classes) > 2 else "smooth-hinge"
        job = replace(job, split="random", scale="standard", smoothing=Job.smoothing)
        return replace(job, loss=loss if schema.classes else "huber", huber_delta=None)

    def report_type(self) -> type[Report]:
        from fedmocha.methods.private.report import PrivateReport

        return PrivateReport

    def strategy_type(self) -> type[Strategy]:
        from fedmocha.methods.private.strategy import PrivateStrategy

        return PrivateStrategy

    def payload_types(self) -> tuple[type[Payload], ...]:
        from fedmocha.methods.linear.messages import LinearWeights
        from fedmocha.methods.private.messages import Query

        return Query, LinearWeights

    def client_type(self) -> type[Client]:
        """Only a `PrivateHolder` makes its client, so the device's own budget decides."""
        raise PeerError("the fleet's job is private, and this device has no budget")
