"""A fleet's status, drawn for a terminal. What the coordinator sent is only ever `Text`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from io import TextIOWrapper
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from fedmocha.cli.text import for_terminal
from fedmocha.core.errors import FedmochaError
from fedmocha.core.figures import duration, error_text, scientific, size
from fedmocha.protos.v1.status_pb2 import DeviceStatus, FleetStatus

_LEVELS = {"good": "bold green", "warning": "bold yellow", "bad": "bold red", "neutral": "bold"}
_STATES = dict.fromkeys(("forgotten", "offline", "overdue", "missing"), "red")
_STATES |= {"late": "yellow", "ok": "green"}
_WIDTH_OF_A_PIPE = 160
_WIDTH_FOR_REASONS = 124
_MOST_NAMES = 30


def show(updates: Iterator[FleetStatus | FedmochaError], watch: bool) -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    console = Console(highlight=False, width=None if sys.stdout.isatty() else _WIDTH_OF_A_PIPE)
    frames = _frames(updates, console)
    if not (watch and console.is_terminal):
        for frame in frames:
            lines = console.render_lines(frame, pad=False)
            console.print(
                *(_trimmed(line) for line in lines), sep="\n", end="\n\n" if watch else "\n"
            )
        return
    from rich.live import Live

    with Live(next(frames), console=console, auto_refresh=False) as live:
        for frame in frames:
            live.update(frame, refresh=True)


def _trimmed(segments: list[Segment]) -> Text:
    line = Text.assemble(*((each.text, each.style or "") for each in segments))
    line.rstrip()
    return line


def _frames(
    updates: Iterator[FleetStatus | FedmochaError], console: Console
) -> Iterator[RenderableType]:
    last: RenderableType = ""
    for update in updates:
        if isinstance(update, FedmochaError):
            yield Group(_text(f"Trying again: {update}", "bold red"), "", last)
        else:
            last = render(update, console.width)
            yield last


def render(status: FleetStatus, width: int) -> RenderableType:
    summary = Table.grid(padding=(0, 2))
    summary.add_column(style="dim", no_wrap=True)
    summary.add_column(overflow="fold")
    findings = {"Model": status.quality} if status.HasField("quality") else {}
    findings |= {"Progress": status.progress, "Devices": status.health}
    if status.HasField("caution"):
        findings["Caution"] = status.caution
    if status.HasField("drift"):
        findings["New rows"] = status.drift
    if status.HasField("privacy"):
        findings["Privacy"] = status.privacy
    findings["Benefit"] = status.benefit
    for label, finding in findings.items():
        headline = _text(finding.headline + ".", _LEVELS.get(finding.level, ""))
        summary.add_row(label, Text.assemble(headline, " ", _text(finding.detail)))
    for baseline in status.baselines:
        if baseline.losers:
            names = _some(baseline.losers, baseline.worse)
            summary.add_row("", _text(f"Worse than {baseline.label} on {names}."))
    summary.add_row("Job", _text(status.job))
    if status.classes:
        summary.add_row("Classes", _text(_some(status.classes, len(status.classes))))
    for number, note in enumerate(status.notes):
        summary.add_row("" if number else "Notes", _text(note))
    summary.add_row("Now", _text(", ".join(_figures(status))))
    parts: list[RenderableType] = [summary]
    if status.devices:
        parts += ["", *_devices(status, width >= _WIDTH_FOR_REASONS)]
    if (unlisted := status.matching_devices - len(status.devices)) > 0 and status.devices:
        parts.append(
            Text(f"and {unlisted:,} more, none worse: see --limit, --match, --json", "dim")
        )
    if status.device_count and not status.matching_devices:
        parts += ["", "No device has such a name."]
    return Group(*parts)


def _some(names: Sequence[str], total: int) -> str:
    shown = names[:_MOST_NAMES]
    more = f" and {total - len(shown):,} more" if total > len(shown) else ""
    return ", ".join(shown) + more


def _figures(status: FleetStatus) -> Iterator[str]:
    yield status.phase
    if not status.round:
        return
    yield f"round {status.round:,} after {duration(status.seconds)}"
    if status.HasField("gap"):
        yield f"gap {scientific(status.gap)}"
    if status.HasField("test_error"):
        yield f"test error {error_text(status.test_error, status.error_measure)}"
    if status.test.HasField("auc"):
        yield f"balanced error {status.test.balanced_error:.2%}, AUC {status.test.auc:.4f}"
    if status.test.HasField("log_loss"):
        yield f"log loss {error_text(status.test.log_loss, 'log loss')}"
    if status.phase == "training" and status.HasField("deadline"):
        yield f"deadline {duration(status.deadline)}"
    yield f"{size(status.bytes_up)} up, {size(status.bytes_down)} down"


def _devices(status: FleetStatus, wide: bool) -> Iterator[RenderableType]:
    """A narrow terminal gets the reasons above the table, where they have room."""
    reasons = [_reason(device) for device in status.devices]
    beside = wide and any(reasons)
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("device", overflow="fold")
    table.add_column("state", no_wrap=True)
    cells = [_cells(status, device) for device in status.devices]
    for heading in cells[0]:
        table.add_column(heading, justify="right", no_wrap=True)
    if beside:
        table.add_column("why", overflow="fold")
    for device, own, reason in zip(status.devices, cells, reasons, strict=True):
        state = _text(device.state, _STATES.get(device.state, ""))
        table.add_row(_text(device.name), state, *own.values(), *([reason] if beside else []))
    if any(reasons) and not beside:
        for device, reason in zip(status.devices, reasons, strict=True):
            if reason:
                yield Text.assemble(_text(device.name, "bold"), ": ", reason)
        yield ""
    yield table


def _cells(status: FleetStatus, device: DeviceStatus) -> dict[str, str]:
    def shown(field: Any, text: Callable[[float], str]) -> str:
        return text(getattr(device, field)) if device.HasField(field) else "-"

    def error(value: float) -> str:
        return error_text(value, status.error_measure)

    missed = {"missed": f"{device.missed_rounds:,}"}
    if status.HasField("epsilon"):
        budget = {"ε": "epsilon", "δ": "delta", "ε spent": "epsilon_spent"}
        return {name: shown(field, "{:.3g}".format) for name, field in budget.items()} | missed
    rows = "test" if status.HasField("test") else "train"
    waiting = f" +{device.waiting_rows:,}" if device.waiting_rows else ""
    cells = {
        "rows": f"{device.rows:,}{waiting}",
        "passes": f"{device.passes:,.1f}" if device.HasField("last_round") else "-",
        "in all": f"{device.total_passes:,.0f}",
        "θ": shown("theta", scientific),
        "round trip": shown("round_trip", duration),
        **missed,
        f"{rows} error": shown(f"{rows}_error", error),
    }
    if status.panels and "theta" not in status.panels:
        del cells["θ"]
    if status.HasField("live_error"):
        cells["live error"] = shown("live_error", error)
    return cells


def _reason(device: DeviceStatus) -> Text:
    parts = (_text(device.reason), _text(device.last_error, "red"), *map(_text, device.notes))
    return Text("; ").join(part for part in parts if part)


def _text(text: str, style: str = "") -> Text:
    return Text(for_terminal(text), style)
