from dataclasses import replace
from typing import ClassVar

from fedmocha.core.errors import InputError
from fedmocha.methods.base import Method


class FedAvg(Method):
    names = ("fedavg",)
    own_options: ClassVar = {"step_size": names}

    def check(self, job):
        if job.loss not in (None, "logistic", "squared"):
            raise InputError("fedavg takes the logistic or the squared loss")

    def unread(self, job):
        ignored = ("regularizer", "ridge", "class_weight", "weighting")
        return dict.fromkeys(ignored, "fedavg fits one model, and weighs every device alike")

    def resolve(self, job, schema):
        loss = job.loss or ("logistic" if schema.classes else "squared")
        return super().resolve(replace(job, loss=loss, lam=job.lam or 0.01), schema)

    def strategy_type(self):
        from fedmocha.methods.fedavg.strategy import FedAvgStrategy

        return FedAvgStrategy

    def payload_types(self):
        from fedmocha.methods.fedavg.messages import FedAvgRequest

        return (FedAvgRequest,)

    def client_type(self):
        from fedmocha.methods.fedavg.client import FedAvgClient

        return FedAvgClient
