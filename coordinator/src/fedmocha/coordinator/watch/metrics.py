"""The run as Prometheus metrics, read at each scrape."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from fedmocha.coordinator.watch.survey import STATES
from fedmocha.coordinator.watch.views import Views
from fedmocha.protos.plain import plain

MOST_DEVICES = 200
"""Each device adds series to the operator's database, so a larger fleet exports only totals."""

# A metric's name, the field of the status that it shows, and its help.
_RUN = (
    ("converged", "converged", "1 once the gap has reached the tolerance"),
    ("duality_gap", "gap", "Proven relative distance to the optimum"),
    ("tolerance", "tolerance", "The gap at which training stops"),
    ("primal", "primal", "The objective at the best model so far"),
    ("dual", "dual", "A lower bound on the objective"),
    ("sigma_prime", "sigma_prime", "The coupling that the devices' subproblems assume"),
    ("deadline_seconds", "deadline", "How long a round stays open"),
    ("remaining_seconds", "seconds_left", "Estimated time to the tolerance"),
    ("test_error", "test_error", "Mean error of the devices on their held-out rows"),
    ("live_error", "live_error", "Mean error of the devices on new rows, before training on them"),
    ("drifted_devices", "drifted_devices", "Devices whose live error has risen"),
    ("agreements_total", "agreements", "Times that the fleet has retrained"),
    ("epsilon", "epsilon", "The most that a private job asks of a device"),
    ("epsilon_spent", "epsilon_spent", "The most that any device has spent"),
    ("expected_devices", "expected_devices", "Devices that training waits for"),
    ("connected_devices", "connected_devices", "Devices with an open stream"),
    ("rounds_total", "round", "Rounds closed"),
    ("training_seconds_total", "seconds", "Time spent training"),
    ("received_bytes_total", "bytes_up", "Size of the devices' messages"),
    ("sent_bytes_total", "bytes_down", "Size of the messages to the devices"),
)
_DEVICE = (
    ("device_connected", "connected", "1 while its stream is open"),
    ("device_last_round", "last_round", "The last round that counted a result of its"),
    ("device_theta", "theta", "Bound on the unsolved share of its last subproblem"),
    (
        "device_round_trip_seconds",
        "round_trip",
        "Time that a request and its result are in transit",
    ),
    ("device_test_error", "test_error", "Error on its held-out rows"),
    ("device_live_error", "live_error", "Error on its new rows, before training on them"),
    ("device_drifted", "drifted", "1 while its live error is clearly above what it was"),
    ("device_waiting_rows", "waiting_rows", "Rows that are not in training yet"),
    ("device_missed_rounds_total", "missed_rounds", "Rounds that closed without it"),
    ("device_passes_total", "total_passes", "Work done, in passes over its rows"),
)


def exposition(views: Views) -> bytes:
    registry = CollectorRegistry()
    registry.register(_RunCollector(views))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _RunCollector(Collector):
    def __init__(self, views: Views) -> None:
        self._views = views

    def collect(self) -> Iterator[Metric]:
        small = len(self._views.run().devices) <= MOST_DEVICES
        status = plain(self._views.status(limit=MOST_DEVICES if small else 0))
        for name, field, text in _RUN:
            yield _family(name, text, None, {"": status[field]})
        phases = {each: each == status["phase"] for each in ("waiting", "training", "finished")}
        yield _family("phase", "1 for the current phase", "phase", phases)
        states = {state: status["states"].get(state, 0) for state in STATES}
        yield _family("devices", "Devices in each state", "state", states)
        for name, field, text in _DEVICE:
            values = {device["name"]: device[field] for device in status["devices"]}
            yield _family(name, text, "device", values)


def _family(name: str, text: str, label: str | None, values: dict[str, float | None]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"fedmocha_{name}", text, labels=[label] if label else [])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key] if label else [], value)
    return family
