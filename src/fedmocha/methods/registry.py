"""Every method, by name. Importing this loads neither half of any."""

from collections.abc import Iterable

from fedmocha.coordinator.method import check_job, method_of
from fedmocha.core.job import Job
from fedmocha.methods.base import Method
from fedmocha.methods.dual.method import Dual
from fedmocha.methods.minibatch.method import Minibatch
from fedmocha.methods.private.method import Private
from fedmocha.methods.trees.method import Trees, TreesAlone

# Where a job implies two methods, the earlier one is asked, and refuses the other.
_REGISTERED = (
    Dual(),
    Minibatch(),
    Private(),
    Trees(),
    TreesAlone(),
)
METHODS: dict[str, Method] = {name: method for method in _REGISTERED for name in method.names}


def checked(job: Job) -> Job:
    """The job, once its method has accepted its options."""
    check_job(job, METHODS)
    return job


def unread_options(job: Job, given: Iterable[str]) -> list[str]:
    """A warning for each of these options that the job has no use for."""
    readers: dict[str, list[str]] = {}
    for method in _REGISTERED:
        for option, names in method.own_options.items():
            readers.setdefault(option, []).extend(names)
    reasons = job.unread()
    for option, variants in readers.items():
        if job.method not in variants:
            reasons[option] = f"`method=` is not {' or '.join(variants)}"
    reasons |= METHODS[job.method].unread(job) | method_of(job, METHODS).unread(job)
    return [f"`{name}=` has no effect: {reasons[name]}" for name in given if name in reasons]
