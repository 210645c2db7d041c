"""statsforecast's MSTL and LightGBM, in an environment of their own. Reads a pickled job on its
standard input, and writes the answer and its CPU seconds in the same way."""

import pickle
import sys
import time
import warnings

import numpy as np
from lightgbm import LGBMRegressor
from statsforecast.models import MSTL


def mstl(histories, seasons, steps):
    """Fitted anew at each origin."""
    return [MSTL(list(seasons)).forecast(history, steps)["mean"] for history in histories]


def lightgbm(rows, targets, asked):
    """The last column is the device's number."""
    trees = LGBMRegressor(n_estimators=300, learning_rate=0.05, n_jobs=1, verbose=-1)
    return trees.fit(rows, targets, categorical_feature=[rows.shape[1] - 1]).predict(asked)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    mstl([np.sin(np.arange(50.0))], [4], 2)  # Loads what it needs.
    name, arguments = pickle.load(sys.stdin.buffer)
    began = time.process_time()
    answer = {"mstl": mstl, "lightgbm": lightgbm}[name](*arguments)
    pickle.dump((np.asarray(answer).tolist(), time.process_time() - began), sys.stdout.buffer)
