"""What to train and how. One list of options serves flags, config files and Python keywords.

The command line imports this module to print its help, so it imports nothing heavy.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Self

from fedmocha.core.errors import InputError
from fedmocha.core.horizons import parse_horizon
from fedmocha.core.limits import LEAST_EPSILON, MAX_COMPONENTS, MAX_FOLDS, MOST_EPSILON

CLASSIFICATION_LOSSES = ("hinge", "smooth-hinge", "logistic", "softmax")
REGRESSION_LOSSES = ("squared", "huber")
REGULARIZERS = (
    "mixed",
    "covariance",
    "mean",
    "clustered",
    "graphical",
    "graph",
    "local",
    "global",
    "intercepts",
)
WITH_RIDGE = ("auto", "mixed", "covariance", "mean", "graph", "graphical", "intercepts")
SPLITS = ("ordered", "random")
SCALES = ("none", "center", "standard", "rank")
DEFAULT_WIDTH = 0.5
_FORECASTS_TESTED = 0.2


@dataclass(frozen=True)
class Graph:
    """Relationships that the user gives: Ω's entries, or the edges whose Laplacian is Ω."""

    names: tuple[str, ...]
    entries: tuple[tuple[int, int, float], ...]
    """Two positions in `names` and a weight: each edge once, or every non-zero entry of Ω."""
    laplacian: bool

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        try:
            entries = tuple((int(a), int(b), float(weight)) for a, b, weight in values["entries"])
            return cls(tuple(values["names"]), entries, bool(values["laplacian"]))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError("graph must be the path of a table") from error


@dataclass(frozen=True)
class Option:
    """How one field of `Job` is described and checked."""

    kind: type
    help: str
    choices: tuple[str, ...] = ()
    above: float = -math.inf
    least: float = -math.inf
    below: float = math.inf
    most: float = math.inf

    def check(self, name: str, value: object) -> None:
        if self.choices and value not in self.choices:
            raise InputError(f"{name} must be one of {', '.join(self.choices)}, not {value!r}")
        if self.kind is bool and not isinstance(value, bool):
            raise InputError(f"{name} must be true or false, not {value!r}")
        if self.kind in (Graph, Mapping) and not isinstance(value, self.kind):
            raise InputError(f"{name} must be the path of a table, not {value!r}")
        if self.kind not in (int, float):
            return
        wanted, noun = (Integral, "a whole number") if self.kind is int else (Real, "a number")
        if isinstance(value, bool) or not isinstance(value, wanted):
            raise InputError(f"{name} must be {noun}, not {value!r}")
        number = float(value)
        for holds, rule in (
            (math.isfinite(number), "finite"),
            (number > self.above, f"above {self.above:g}"),
            (number >= self.least, f"at least {self.least:g}"),
            (number < self.below, f"below {self.below:g}"),
            (number <= self.most, f"at most {self.most:g}"),
        ):
            if not holds:
                raise InputError(f"{name} must be {rule}, not {value}")


def _option(default: object, kind: type, help: str, **rules: Any) -> Any:
    return field(default=default, metadata={"option": Option(kind, help, **rules)})


@dataclass(frozen=True, kw_only=True)
class Objective:
    """What kind of model is fitted, and under which loss."""

    model: str = _option(
        "linear",
        str,
        "trees are personal boosted trees; auto picks among linear, rank-scaled and trees",
        choices=("linear", "trees", "auto"),
    )
    loss: str | None = _option(
        None,
        str,
        "the loss (default: logistic for two classes, softmax for more, squared for numbers)",
        choices=CLASSIFICATION_LOSSES + REGRESSION_LOSSES,
    )
    positive: str | None = _option(None, str, "learn this label against all the others")
    class_weight: str = _option(
        "none", str, "balanced makes every class count equally", choices=("none", "balanced")
    )
    smoothing: float = _option(0.5, float, "width of the smooth hinge's corner", above=0)
    huber_delta: float | None = _option(
        None, float, "where Huber turns linear (default: the target's standard deviation)", above=0
    )
    weighting: str = _option(
        "device", str, "count each device equally, or each row", choices=("device", "row")
    )


@dataclass(frozen=True, kw_only=True)
class Penalty:
    """How the devices' models are tied together."""

    regularizer: str = _option(
        "auto",
        str,
        "how the devices' models relate; auto is mixed, or covariance if lam or the ridge is given",
        choices=("auto", *REGULARIZERS),
    )
    lam: float | None = _option(
        None, float, "the regularizer's strength (default: cross-validated)", least=1e-30, most=1e30
    )
    ridge: float | None = _option(
        None, float, "weight of ‖W‖² (default: lam/100, or cross-validated with lam)", least=0
    )
    shared: float | None = _option(
        None,
        float,
        "mixed: the shared model's ridge (default: lam, or cross-validated with it)",
        above=0,
    )
    intercept_ridge: float | None = _option(
        None,
        float,
        "mixed: the shrinkage of each intercept (default: lam, or cross-validated with it)",
        above=0,
    )
    eta: float = _option(0.01, float, "clustered: how far a device may leave its cluster", above=0)
    clusters: int = _option(3, int, "clustered: the number of clusters", least=1)
    l1: float = _option(0.0, float, "graphical: weight of ‖W‖₁", least=0)
    omega_l1: float | None = _option(
        None, float, "graphical: weight of ‖Ω‖₁ (default: from the size of the weights)", above=0
    )
    graph: Graph | None = _option(None, Graph, "graph: a table of edges, or Ω itself")
    groups: Mapping[str, str] | None = _option(None, Mapping, "mean: a table of device and group")
    tasks: Mapping[str, str] | None = _option(
        None, Mapping, "a table of device and task; the devices of a task train one model"
    )


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """How columns become features."""

    window: str | None = _option(
        None, str, "cut a raw stream into windows of so many rows (128) or so long (2.5s)"
    )
    forecast: str | None = _option(
        None, str, "learn the target's next so many steps (24), or its next so long (24h)"
    )
    fixed_columns: bool = _option(
        False, bool, "never change the classes, columns and categories that were first agreed"
    )
    trend: bool | None = _option(
        None, bool, "let a time column give a linear trend (default: cross-validated)"
    )
    scale: str | None = _option(
        None,
        str,
        "one transform for the fleet (default: cross-validated; standard if lam is given)",
        choices=SCALES,
    )
    kernel: str = _option("linear", str, "rbf gives nonlinear models", choices=("linear", "rbf"))
    components: int = _option(
        4096, int, "rbf: the number of random features", least=2, most=MAX_COMPONENTS
    )
    width: float | None = _option(
        None,
        float,
        "rbf: the kernel's width, in typical distances between rows "
        "(default: cross-validated; 0.5 if lam is given)",
        above=0,
    )


@dataclass(frozen=True, kw_only=True)
class Validation:
    """Which rows are held out, and what is scored on them."""

    split: str | None = _option(
        None,
        str,
        "how test rows and folds are cut: as blocks in order, within each class, or at random "
        "(default: ordered)",
        choices=SPLITS,
    )
    folds: int = _option(5, int, "folds of the cross-validation", least=2, most=MAX_FOLDS)
    test_fraction: float = _option(
        0.0, float, "share of each device's rows held out for the test error", least=0, below=1
    )
    compare: bool = _option(
        False,
        bool,
        "also score the baselines, on `test_fraction=` or a quarter of the rows",
    )
    seed: int = _option(0, int, "seed of every random choice", least=0, below=2**32)


@dataclass(frozen=True, kw_only=True)
class Stepping:
    """How the optimiser and the devices step, and when they stop."""

    method: str = _option("splitting", str, "the coordinator's step")
    """Its choices are the registry's."""
    gamma: float = _option(
        1.0, float, "mocha: the share of an update that is kept", above=0, most=1
    )
    sigma_prime: str | float = _option(
        "per-task", object, "mocha: the safe σ′ 'per-task', the safe σ′ 'shared', or a number"
    )
    omega_every: int = _option(10, int, "mocha, graphical: rounds between updates of Ω", least=1)
    theta: float | None = _option(
        None,
        float,
        "local accuracy θ at which a device stops (default: by method)",
        above=0,
        below=1,
    )
    batch: int = _option(100, int, "mini-batch methods: rows a device and round", least=1)
    step_size: float = _option(
        1.0, float, "mini-batch methods: SDCA's β, SGD's first step", above=0
    )
    tol: float = _option(1e-3, float, "relative duality gap to stop at", above=0, below=1)
    max_passes: float | None = _option(
        None, float, "cap on a device's work a round, in passes over its rows", above=0
    )


@dataclass(frozen=True, kw_only=True)
class Scheduling:
    """How long rounds last, and how many there are."""

    deadline: float | None = _option(
        None, float, "seconds a round (default: adapts to the fleet)", above=0
    )
    max_rounds: int | None = _option(
        None, int, "stop after this many rounds, each time that training starts", least=1
    )


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """Differential privacy for each row, which every device enforces for itself."""

    epsilon: float | None = _option(
        None,
        float,
        "the privacy budget; a coordinator asks no device for more (default: no privacy)",
        least=LEAST_EPSILON,
        most=MOST_EPSILON,
    )
    delta: float = _option(1e-7, float, "the budget's δ", least=1e-30, most=0.1)


GROUPS = (Objective, Penalty, Preparation, Validation, Stepping, Scheduling, Privacy)
# An option that only some jobs read: the option that decides, and the values with which it is read.
_READ_WITH: dict[str, tuple[str, tuple[str | None, ...]]] = {
    "smoothing": ("loss", ("smooth-hinge",)),
    "huber_delta": ("loss", ("huber",)),
    "class_weight": ("loss", (None, *CLASSIFICATION_LOSSES)),
    "ridge": ("regularizer", WITH_RIDGE),
    **dict.fromkeys(("shared", "intercept_ridge"), ("regularizer", ("auto", "mixed"))),
    **dict.fromkeys(("eta", "clusters"), ("regularizer", ("clustered",))),
    **dict.fromkeys(("l1", "omega_l1"), ("regularizer", ("graphical",))),
    **dict.fromkeys(("components", "width"), ("kernel", ("rbf",))),
}


@dataclass(frozen=True, kw_only=True)
class Job(Privacy, Scheduling, Stepping, Validation, Preparation, Penalty, Objective):
    """The options of one training job. `None` leaves the choice to the fleet.

    Each is checked here, and whether they go together by `methods.registry.checked`.
    """

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if value is not None or each.default is not None:
                OPTIONS[each.name].check(each.name.replace("_", "-"), value)
        if self.sigma_prime not in ("per-task", "shared"):
            Option(float, "", above=0).check("sigma-prime", self.sigma_prime)
        if self.regularizer == "auto" and (self.lam, self.ridge) != (None, None):
            object.__setattr__(self, "regularizer", "covariance")
        if self.window is not None and not isinstance(self.window, str):
            object.__setattr__(self, "window", str(self.window))
        if self.compare and self.test_fraction == 0:
            object.__setattr__(self, "test_fraction", 0.25)
        if self.forecast is not None:
            self._prepare_forecast()

    def _prepare_forecast(self) -> None:
        """Its features are scaled by each series' past, and it is always tested on the latest."""
        object.__setattr__(self, "forecast", str(self.forecast))
        object.__setattr__(self, "scale", self.scale or "none")
        object.__setattr__(self, "test_fraction", self.test_fraction or _FORECASTS_TESTED)
        parse_horizon(str(self.forecast))
        for is_given, option, reason in (
            (self.epsilon, "epsilon=", "each reading is in hundreds of a forecast's rows"),
            (self.window, "window=", "a forecast makes its own features of the past"),
            (self.positive, "positive=", "it is for a quantity"),
            (self.loss in CLASSIFICATION_LOSSES, f"loss={self.loss}", "it is for a quantity"),
            (self.split == "random", "split=random", "it would be trained on its own future"),
            (self.scale != "none", "scale=", "each series is scaled by its own past"),
        ):
            if is_given:
                raise InputError(f"`forecast=` cannot be combined with `{option}`: {reason}")

    def check_penalty(self) -> None:
        name = self.regularizer
        if name == "graph" and self.graph is None:
            raise InputError("the graph regularizer needs a graph: give `graph=FILE`")
        if self.graph is not None and name != "graph":
            raise InputError("a graph needs `regularizer=graph`")
        if self.groups is not None and name != "mean":
            raise InputError("groups need `regularizer=mean`")
        if self.ridge == 0 and name in ("mean", "graph", "intercepts"):
            raise InputError(f"ridge must be positive for the {name} regularizer")

    def with_penalty_defaults(self) -> Self:
        """Fill in the strengths that follow from a given `lam`."""
        if self.lam is None:
            return self
        if_mixed = self.lam if self.regularizer == "mixed" else None
        return replace(
            self,
            ridge=self.lam / 100 if self.ridge is None else self.ridge,
            shared=self.shared or if_mixed,
            intercept_ridge=self.intercept_ridge or if_mixed,
        )

    def unread(self) -> dict[str, str]:
        """The options that no method reads, given the others, each with the reason."""
        reasons = {
            name: f"`{decider}=` is not {' or '.join(filter(None, values))}"
            for name, (decider, values) in _READ_WITH.items()
            if getattr(self, decider) not in values
        }
        if self.lam is not None and not self.compare:
            reasons["folds"] = "nothing is tuned once `lam=` is given"
            if not self.test_fraction:
                reasons["split"] = "no rows are held out, and nothing is tuned once `lam=` is given"
        if not self.epsilon:
            reasons["delta"] = "`epsilon=` is not given"
        return reasons

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        graph = values.get("graph")
        return cls(**{**values, "graph": graph and Graph.from_json(graph)})


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Job)}
