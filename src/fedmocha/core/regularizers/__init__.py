"""The regularizers R(W), which tie the tasks' models together. Rows of W are tasks."""

from collections.abc import Callable, Collection, Iterable, Sequence

from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.core.regularizers.base import Regularizer
from fedmocha.core.regularizers.clustered import Clustered
from fedmocha.core.regularizers.covariance import Covariance
from fedmocha.core.regularizers.graph import graph_regularizer
from fedmocha.core.regularizers.graphical import MAX_TASKS, Graphical
from fedmocha.core.regularizers.intercepts import Intercepts
from fedmocha.core.regularizers.local import Local
from fedmocha.core.regularizers.mean import Mean
from fedmocha.core.regularizers.metric import Metric
from fedmocha.core.words import listing

__all__ = ["Metric", "Regularizer", "check_names", "make_regularizer"]

_REGISTRY: dict[str, Callable[[Job, Sequence[str], int], Regularizer]] = {
    "clustered": Clustered,
    "covariance": Covariance,
    "graph": graph_regularizer,
    "graphical": Graphical,
    "intercepts": Intercepts,
    "local": Local,
    "mean": Mean,
}


def make_regularizer(job: Job, names: Sequence[str], weights: int) -> Regularizer:
    """The job's regularizer over the tasks `names`, each of which has `weights` weights."""
    return _REGISTRY[job.regularizer](job, names, weights)


def check_names(job: Job, names: Sequence[str]) -> None:
    """Refuse a graph, groups or tasks that do not fit the devices `names`."""
    shared = job.tasks or {}
    tasks = dict.fromkeys(shared.get(name, name) for name in names)
    if job.regularizer == "graphical" and len(tasks) > MAX_TASKS:
        raise InputError(
            f"the graphical regularizer takes at most {MAX_TASKS:,} tasks, not {len(tasks):,}: "
            "share tasks with --tasks, or use covariance"
        )
    noun = "tasks" if shared else "devices"
    _refuse("the list of tasks names unknown devices", shared, set(names))
    if job.groups is not None:
        _refuse(f"the list of groups names unknown {noun}", job.groups, tasks)
        _refuse(f"the list of groups leaves out some {noun}", tasks, job.groups)
    if job.graph is not None:
        _refuse(f"the graph names unknown {noun}", job.graph.names, tasks)
        if not job.graph.laplacian:
            _refuse(f"Ω leaves out some {noun}", tasks, set(job.graph.names))


def _refuse(fault: str, names: Iterable[str], known: Collection[str]) -> None:
    if strangers := [name for name in names if name not in known]:
        raise InputError(f"{fault}: {listing(strangers)}")
