"""The coordinator as a `Snapshot`, and back.

Orders in flight are not kept. Devices that have moved on since resynchronise, which makes any
earlier checkpoint a correct place to resume from.
"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from fedmocha.coordinator.changes import same_problem
from fedmocha.coordinator.course import Course
from fedmocha.coordinator.device import Device
from fedmocha.coordinator.history import History
from fedmocha.core.snapshot import Snapshot, nest, unnest
from fedmocha.storage.schema_file import pack_schema, unpack_schema

if TYPE_CHECKING:
    from fedmocha.coordinator.machine import Coordinator


def capture(coordinator: "Coordinator") -> Snapshot:
    values: dict[str, Any] = {
        "job": coordinator.given.to_json(),
        "devices": [device.to_json() for device in coordinator.devices.values()],
    }
    training, schema = coordinator.training, coordinator.schema
    if training is None or schema is None:
        return Snapshot(values, {})
    values["training"], arrays = training.state()
    packed, course = pack_schema(schema), training.course.snapshot()
    values |= {
        "schema": packed.values,
        "notes": list(coordinator.roster.notes),
        "course": course.values,
        "run": training.run,
        "round": coordinator.round,
        "traffic": asdict(coordinator.traffic),
        "history": coordinator.history.to_json(),
    }
    return Snapshot(values, arrays | nest("schema", packed.arrays) | nest("course", course.arrays))


def _migrated(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had other defaults and no refit, and its search cannot be replayed."""
    if "course" not in values or "defaults" in values["course"]:
        return values
    loss = values["job"]["loss"] or ("hinge" if values["schema"]["classes"] else "squared")
    course = values["course"] | {"defaults": {"loss": loss, "split": "random"}}
    values = values | {"notes": [], "course": course | {"refit": False, "cut_short": []}}
    if "chosen" in course:
        return values
    anew = {"course": course | {"place": 0}, "training": {"seconds": values["training"]["seconds"]}}
    devices = [each | {"baselines": {}} for each in values["devices"]]
    return values | anew | {"run": values["run"] + 1, "devices": devices}


def restore(coordinator: "Coordinator", saved: Snapshot) -> None:
    values, roster = _migrated(saved.values), coordinator.roster
    resumes = "training" in values and same_problem(saved, coordinator.given)
    for stored in values["devices"]:
        device = Device.from_json(stored)
        if not resumes:
            standing = "left-out" if device.standing == "left-out" else "joining"
            device = Device(device.name, device.number, standing)
        roster.devices[device.name] = device
    if not resumes:
        return
    schema = unpack_schema(Snapshot(values["schema"], unnest("schema", saved.arrays)))
    roster.schema, roster.notes = schema, values["notes"]
    roster.split = values["course"]["defaults"]["split"]
    coordinator.rounds.number = values["round"]
    coordinator.traffic.up, coordinator.traffic.down = (
        values["traffic"][k] for k in ("up", "down")
    )
    coordinator.history = History.from_json(values["history"])
    progress = Snapshot(values["course"], unnest("course", saved.arrays))
    course = Course.resume(coordinator.given, schema, progress)
    coordinator.start(course, values["run"]).restore(values["training"], saved.arrays)
