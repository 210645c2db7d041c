"""A finished run in a few lines on standard output."""

from collections.abc import Mapping
from typing import Any

from fedmocha.cli.text import MOST_DEVICES_LISTED, aligned, for_terminal
from fedmocha.coordinator.method import method_of
from fedmocha.coordinator.results.comparison import OWN, cut_short_text
from fedmocha.coordinator.results.reasons import why_short, why_this_kind
from fedmocha.core.figures import count, duration, error_text, size
from fedmocha.core.job import Job
from fedmocha.core.words import natural
from fedmocha.methods.registry import METHODS

_MOST_NAMES = 10


def print_result(result: Mapping[str, Any]) -> None:
    job = Job.from_json(result["job"])
    report = method_of(job, METHODS).report_type()(job, lambda: result)
    quality = result.get("quality")
    lines = [f"{quality['headline']}. {quality['detail']}"] if quality else []
    lines.append(f"{report.outcome(result, _cost(result))}.")
    if not result["converged"]:
        has_model = result.get("has_model", True)  # A container may run an earlier release.
        rounds, missing = result["rounds"], result["missing"]
        lines.append(why_short(job, rounds, missing, has_model=has_model, asleep=_sleeps(result)))
    kind = why_this_kind(result["tuning"]["trials"], result.get("tuning_measure", "score"))
    chosen = [kind, report.settings(result)]
    if result["activity"] != "training" and _sleeps(result):
        chosen = ["Tuning has not ended. Devices have the best candidate so far, if any."]
    lines += filter(None, (result["loss_reason"], *chosen, *_notes(result)))
    if job.compare and _sleeps(result) and not result["verdict"]:
        lines.append("The comparison has not been made yet.")
    verdict, tested = result["verdict"], result["test_error"] is not None
    if verdict:
        lines += ["", *_comparison(result), "", f"{verdict['headline']}. {verdict['detail']}"]
    elif tested:
        lines.append(f"Test {_measures(result, 'test')}.")
    elif result["train_error"] is not None and not quality:
        lines.append(
            f"On its own training rows, which flatter it: {_measures(result, 'train')}. "
            "--test-fraction holds rows out for a true figure."
        )
    if bands := result.get("forecast", {}).get("horizons"):
        lines += ["", *_horizons(result, bands), ""]
    if result["cut_short"] and not verdict:
        lines.append(cut_short_text(result["cut_short"]))
    if tested:
        lines.append(_coverage(result))
    print("\n".join(map(for_terminal, lines)))


def _horizons(result: Mapping[str, Any], bands: list[dict[str, Any]]) -> list[str]:
    rows = [["Steps ahead", "RMSE", "Last value", "Last season", "Held"]]
    for band in bands:
        steps = " to ".join(dict.fromkeys(f"{band[end]:,}" for end in ("first", "last")))
        errors = (band[name] for name in ("error", "last_value_error", "last_season_error"))
        held = "-" if band["held"] is None else f"{band['held']:.0%}"
        rows.append([steps, *(_error(result, each) for each in errors), held])
    return aligned(rows)


def _sleeps(result: Mapping[str, Any]) -> bool:
    return any(device.get("asleep") for device in result["devices"])


def _coverage(result: Mapping[str, Any]) -> str:
    tests = [device["test"]["rows"] for device in result["devices"] if device["test"]]
    which = "the last of each class" if result["classes"] else "the last of each device"
    which = "drawn at random" if result["job"]["split"] == "random" else which
    text = f"The test rows are {sum(tests):,} on {count(len(tests), 'device')}, {which}."
    if result["refitted"]:
        text += " They score a model that never saw them; the delivered one is fitted on all rows."
    return text


def _cost(result: Mapping[str, Any]) -> str:
    traffic = size(result["bytes_up"] + result["bytes_down"])
    return f"{count(result['rounds'], 'round')} ({duration(result['seconds'])}, {traffic})"


def _notes(result: Mapping[str, Any]) -> list[str]:
    notes = list(result["notes"])
    if cells := result["empty_cells"]:
        notes.append(f"Empty cells filled with the fleet's mean: {cells:,}.")
    if missing := result["missing"]:
        notes.append(f"Missing devices: {_some_of(missing)}.")
    if held := [each["name"] for each in result["devices"] if each["standing"] == "held-back"]:
        notes.append(
            f"Held back, with too little to learn from: {_some_of(held)}. Leave --device out to "
            "give those the fleet's mean model."
        )
    is_slow = not (result["converged"] or _sleeps(result))
    if is_slow and result["job"]["scale"] in ("none", "center"):
        notes.append("If the columns differ widely in size, --scale standard converges sooner.")
    return notes


def _some_of(names: list[str]) -> str:
    unnamed = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {unnamed:,} more" if unnamed > 0 else "")


def _error(result: Mapping[str, Any], value: float | None) -> str:
    if value is None:
        return "-"
    return error_text(value, "error" if result["classes"] else "RMSE")


def _measures(result: Mapping[str, Any], prefix: str) -> str:
    text = f"{'error' if result['classes'] else 'RMSE'} {_error(result, result[f'{prefix}_error'])}"
    if (auc := result[f"{prefix}_auc"]) is not None:
        text += f", balanced error {result[f'{prefix}_balanced_error']:.2%}, AUC {auc:.4f}"
    if (log_loss := result[f"{prefix}_log_loss"]) is not None:
        text += f", log loss {log_loss:.4g}"
    return text


def _comparison(result: Mapping[str, Any]) -> list[str]:
    models = result["comparison"]
    rows = [["Test error" if result["classes"] else "Test RMSE", *models]]
    devices = [device for device in result["devices"] if device["test"]]
    for device in sorted(devices, key=lambda device: natural(device["name"])):
        scores = device["baselines"] | {OWN: device.get("compared", device["test"])}
        errors = (scores[name]["error"] if scores.get(name) else None for name in models)
        rows.append([device["name"], *(_error(result, error) for error in errors)])
    if len(devices) > MOST_DEVICES_LISTED:
        del rows[1:]
    rows.append(["Mean", *(_error(result, each["test_error"]) for each in models.values())])
    if all(each["test_auc"] is not None for each in models.values()):
        rows.append(["Balanced", *(f"{m['test_balanced_error']:.2%}" for m in models.values())])
        rows.append(["AUC", *(f"{m['test_auc']:.4f}" for m in models.values())])
    if all(each["test_log_loss"] is not None for each in models.values()):
        rows.append(["Log loss", *(f"{m['test_log_loss']:.4f}" for m in models.values())])
    return aligned(rows)
