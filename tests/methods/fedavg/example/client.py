import numpy as np
from scipy.special import expit

from fedmocha.methods.fedavg.messages import FedAvgRequest, FedAvgResult
from fedmocha.methods.linear.client import LinearClient
from fedmocha.methods.linear.weights import checked_weights
from fedmocha.protocol.messages import FitResult

LOCAL_STEPS = 5


class FedAvgClient(LinearClient):
    request_type = FedAvgRequest

    def fit(self, members, requests, meters, serial):
        [request], examples, trials = requests, self.examples, self.setup.held_out
        asked, design, y = request.payload, examples.fitted.design(), examples.targets
        weights = checked_weights(asked.weights, examples.transforms[0], len(trials))
        for w, held_out in zip(weights, trials, strict=True):
            used = examples.trained_on(held_out)
            for _ in range(LOCAL_STEPS):
                scores = design.scores(w)
                slopes = scores - y if self.setup.loss == "squared" else -y * expit(-y * scores)
                w -= asked.rate * (design.combine(slopes * used / used.sum()) + 2 * asked.lam * w)
        return [FitResult(request.id, FedAvgResult(weights.astype(np.float32).ravel()))]
