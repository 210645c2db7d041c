"""A finished run in a few lines on standard output."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedmocha.cli.text import for_terminal
from fedmocha.coordinator.results.comparison import cut_short_text
from fedmocha.coordinator.results.result import privacy_text
from fedmocha.core.figures import count, duration, error_text, size
from fedmocha.core.words import natural

_MOST_DEVICES_LISTED = 40
_MOST_NAMES = 10


def print_result(result: Mapping[str, Any]) -> None:
    lines = [_outcome(result), result["loss_reason"], *_kind(result), _settings(result)]
    lines += _notes(result)
    verdict, tested = result["verdict"], result["test_error"] is not None
    if verdict:
        lines += ["", *_comparison(result), "", f"{verdict['headline']}. {verdict['detail']}"]
    elif tested:
        lines.append(f"Test {_measures(result, 'test')}.")
    elif result["train_error"] is not None:
        lines.append(
            f"On its own training rows, which flatter it: {_measures(result, 'train')}. "
            "--test-fraction holds rows out for a true figure."
        )
    if result["cut_short"] and not verdict:
        lines.append(cut_short_text(result["cut_short"]))
    if tested:
        lines.append(_coverage(result))
    print("\n".join(map(for_terminal, lines)))


def _coverage(result: Mapping[str, Any]) -> str:
    tests = [device["test"]["rows"] for device in result["devices"] if device["test"]]
    which = "the last of each class" if result["classes"] else "the last of each device"
    which = "drawn at random" if result["job"]["split"] == "random" else which
    text = f"The test rows are {sum(tests):,} on {count(len(tests), 'device')}, {which}."
    if result["refitted"]:
        text += " They score a model that never saw them; the delivered one is fitted on all rows."
    return text


def _outcome(result: Mapping[str, Any]) -> str:
    gap, rounds = result["gap"], result["rounds"]
    proof = "no proven gap" if gap is None else f"a proven gap of {gap:.1e}"
    if result["primal"] is not None:
        proof = f"objective {result['primal']:.7g} with {proof}"
    traffic = size(result["bytes_up"] + result["bytes_down"])
    verdict = "Converged" if result["converged"] else "Stopped short of the tolerance"
    cost = f"{count(rounds, 'round')} ({duration(result['seconds'])}, {traffic})"
    if "privacy" in result:
        return f"{'Finished' if result['converged'] else 'Stopped short'} after {cost}."
    if "trees" in result:
        verdict = "Finished" if result["converged"] else "Stopped short"
        return f"{verdict} after {cost}: {count(result['trees']['count'], 'tree')}."
    return f"{verdict} after {cost}: {proof}."


def _kind(result: Mapping[str, Any]) -> list[str]:
    """Where validation chose among kinds of model, why."""
    best: dict[str, float] = {}
    chosen = "linear"
    for trial in result["tuning"]["trials"]:
        kind = "rank-scaled" if trial["scale"] == "rank" else trial.get("model", "linear")
        best[kind] = min(best.get(kind, trial["error"]), trial["error"])
        chosen = kind if trial["chosen"] else chosen
    if len(best) < 2:
        return []
    scores = ", ".join(
        f"{kind} {score:,.0f}" if score >= 1e4 else f"{kind} {score:.4g}"
        for kind, score in best.items()
    )
    why = (
        "" if best[chosen] == min(best.values()) else " The others gain too little to be worth it."
    )
    return [f"Model: {chosen}, by the score on held-out rows, where less is better: {scores}.{why}"]


def _settings(result: Mapping[str, Any]) -> str:
    job, trials = result["job"], result["tuning"]["trials"]
    if "privacy" in result:
        return f"{privacy_text(result['privacy'])} No error is measured, since none may leave."
    if "trees" in result:
        if (pull := result["trees"]["pull"]) is None:
            return "Every device has the fleet's values in them."
        return f"Each device has its own values in them, with a pull of {pull:g} to the fleet's."
    names = ["lam", "shared", "scale", "width"]
    if job["regularizer"] not in ("local", "global", "clustered"):
        names.insert(1, "ridge")
    values = {name: job[name] for name in names if job[name] is not None}
    chosen = "".join(f", {k} {v if isinstance(v, str) else f'{v:.3g}'}" for k, v in values.items())
    chosen += ", with a trend" * bool(job["trend"])
    how = f", the best of {len(trials)} by cross-validation" if trials else ""
    return f"Regularizer {job['regularizer']}{chosen}{how}."


def _notes(result: Mapping[str, Any]) -> list[str]:
    notes = list(result["notes"])
    if cells := result["empty_cells"]:
        notes.append(f"Empty cells filled with the fleet's mean: {cells:,}.")
    if missing := result["missing"]:
        more = f" and {len(missing) - _MOST_NAMES:,} more" * (len(missing) > _MOST_NAMES)
        notes.append(f"Missing devices: {', '.join(missing[:_MOST_NAMES])}{more}.")
    if not result["converged"] and result["job"]["scale"] in ("none", "center"):
        notes.append("If the columns differ widely in size, --scale standard converges sooner.")
    return notes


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
        scores = device["baselines"] | {"multi-task": device["test"]}
        errors = (scores[name]["error"] if name in scores else None for name in models)
        rows.append([device["name"], *(_error(result, error) for error in errors)])
    if len(devices) > _MOST_DEVICES_LISTED:
        del rows[1:]
    rows.append(["Mean", *(_error(result, each["test_error"]) for each in models.values())])
    if all(each["test_auc"] is not None for each in models.values()):
        rows.append(["Balanced", *(f"{m['test_balanced_error']:.2%}" for m in models.values())])
        rows.append(["AUC", *(f"{m['test_auc']:.4f}" for m in models.values())])
    if all(each["test_log_loss"] is not None for each in models.values()):
        rows.append(["Log loss", *(f"{m['test_log_loss']:.4f}" for m in models.values())])
    return _aligned(rows)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    width = max(len(row[0]) for row in rows)
    return [row[0].ljust(width) + "".join(cell.rjust(12) for cell in row[1:]) for row in rows]
