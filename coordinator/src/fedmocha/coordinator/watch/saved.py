"""A run, read back from the files that it left in its folder."""

import json
import zlib
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from fedmocha.coordinator.history import History
from fedmocha.coordinator.member import Member, Timings
from fedmocha.coordinator.method import Methods, check_job, method_of
from fedmocha.coordinator.online_metrics import LiveCurve
from fedmocha.coordinator.plan.validation import Validated
from fedmocha.coordinator.results.reasons import tuning_measure
from fedmocha.coordinator.results.result import FORMAT_VERSION
from fedmocha.coordinator.results.run import Run
from fedmocha.core.errors import InputError
from fedmocha.core.job import Job
from fedmocha.core.words import quote
from fedmocha.models.model import Model
from fedmocha.storage.model_file import read_model


def read_run(methods: Methods, folder: Path) -> Run:
    result, history = _read(folder / "result.json"), _read(folder / "history.json")
    model = read_model(path) if (path := folder / "model.npz").exists() else None
    try:
        run = _run(methods, result, History.from_json(history), model)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
        raise InputError(f"result.json or history.json in {folder} is damaged") from error
    written = datetime.fromtimestamp((folder / "result.json").stat().st_mtime).astimezone()
    place = quote(folder.resolve().name)
    return replace(run, origin=f"The results in {place} date from {written:%Y-%m-%d %H:%M %Z}.")


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}; give the --out of `run` or `simulate`, or a "
            "coordinator's --state"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: it is not JSON") from error


def _run(methods: Methods, result: dict[str, Any], history: History, model: Model | None) -> Run:
    if result["version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"result.json has format version {result['version']}, and this fedmocha reads up to "
            f"version {FORMAT_VERSION}: upgrade fedmocha"
        )
    if result["phase"] == "waiting":
        raise InputError("there is nothing to report: training has not started")
    job = Job.from_json(result["job"])
    check_job(job, methods)
    timings = Timings()
    devices = {each["name"]: Member.from_json(each, timings) for each in result["devices"]}
    same = ("phase", "activity", "converged", "gap", "primal", "dual", "sigma_prime", "deadline")
    return Run(
        **{name: result[name] for name in (*same, "bytes_up", "bytes_down")},
        job=job,
        report=method_of(job, methods).report_type()(job, lambda: result),
        round=result["rounds"],
        expected=len(devices),
        devices=devices,
        history=history,
        trials=result["tuning"]["trials"],
        model=lambda: model,
        tuning_measure=tuning_measure(job, model.schema if model else None),
        live=False,
        classes=result["classes"],
        rare_class=result.get("rare_class", ""),
        validated=Validated.from_json(result.get("validation")),
        steps_ahead=result.get("forecast", {}).get("steps", 0),
        fleet_notes=result.get("notes", ()),
        cut_short=result.get("cut_short", ()),
        refitted=result.get("refitted", False),
        live_curve=LiveCurve(result.get("live", ())).points,
        agreements=result.get("agreements", 0),
        words=result.get("words", {}),
        simulated=result.get("simulated", False),
    )
