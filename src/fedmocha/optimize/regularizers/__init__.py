"""The regularizers R(W), which tie the tasks' models together. Rows of W are tasks."""

from collections.abc import Callable, Collection, Iterable, Sequence

from fedmocha.core.errors import InputError
from fedmocha.core.job import Penalty
from fedmocha.core.words import listing
from fedmocha.optimize.regularizers.base import Regularizer
from fedmocha.optimize.regularizers.clustered import Clustered
from fedmocha.optimize.regularizers.covariance import Covariance
from fedmocha.optimize.regularizers.graph import graph_regularizer
from fedmocha.optimize.regularizers.graphical import MAX_TASKS, Graphical
from fedmocha.optimize.regularizers.intercepts import Intercepts
from fedmocha.optimize.regularizers.local import Local
from fedmocha.optimize.regularizers.mean import Mean
from fedmocha.optimize.regularizers.metric import Metric
from fedmocha.optimize.regularizers.mixed import Mixed

__all__ = ["Metric", "Regularizer", "check_names", "make_regularizer"]

_REGISTRY: dict[str, Callable[[Penalty, Sequence[str], int], Regularizer]] = {
    "clustered": Clustered,
    "covariance": Covariance,
    "graph": graph_regularizer,
    "graphical": Graphical,
    "intercepts": Intercepts,
    "local": Local,
    "mean": Mean,
    "mixed": Mixed,
}


def make_regularizer(
    penalty: Penalty, names: Sequence[str], weights: int, classes: int = 1
) -> Regularizer:
    """Over the tasks `names`, each of which has `weights` weights, for so many `classes` in all."""
    regularizer, each = _REGISTRY[penalty.regularizer](penalty, names, weights), weights // classes
    regularizer.intercepts = slice(each - 1, None, each or 1)
    return regularizer


def check_names(penalty: Penalty, names: Sequence[str]) -> None:
    """Refuse a graph, groups or tasks that do not fit the devices `names`."""
    shared = penalty.tasks or {}
    tasks = dict.fromkeys(shared.get(name, name) for name in names)
    if penalty.regularizer == "graphical" and len(tasks) > MAX_TASKS:
        raise InputError(
            f"the graphical regularizer takes at most {MAX_TASKS:,} tasks, not {len(tasks):,}: "
            "share tasks with `tasks=`, or use covariance"
        )
    noun = "tasks" if shared else "devices"
    _refuse("the list of tasks names unknown devices", shared, set(names))
    if penalty.groups is not None:
        _refuse(f"the list of groups names unknown {noun}", penalty.groups, tasks)
        _refuse(f"the list of groups leaves out some {noun}", tasks, penalty.groups)
    if penalty.graph is not None:
        _refuse(f"the graph names unknown {noun}", penalty.graph.names, tasks)
        if not penalty.graph.laplacian:
            _refuse(f"Ω leaves out some {noun}", tasks, set(penalty.graph.names))


def _refuse(fault: str, names: Iterable[str], known: Collection[str]) -> None:
    if strangers := [name for name in names if name not in known]:
        raise InputError(f"{fault}: {listing(strangers)}")
