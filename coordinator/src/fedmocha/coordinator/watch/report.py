"""A run as one HTML file that needs nothing else, drawn by the live page's own scripts."""

from typing import Any

from fedmocha.coordinator.results.run import Run
from fedmocha.coordinator.watch import site
from fedmocha.coordinator.watch.views import Views
from fedmocha.protos.plain import plain

MOST_IN_FULL = 5_000
"""Finding neighbours takes time in proportion to this, times the fleet."""
_DIGITS = 7


def report(run: Run) -> str:
    paths = [site.ASSETS / name for name in (*site.SHARED_SCRIPTS, "report.js")]
    scripts = [path.read_text(encoding="utf-8") for path in (*paths, site.CHART_LIBRARY)]
    style = (site.ASSETS / "page.css").read_text(encoding="utf-8")
    policy = site.policy(" ".join(map(site.digest, scripts)))
    return site.document(
        f'<meta http-equiv="Content-Security-Policy" content="{policy}"><style>{style}</style>',
        f'<script type="application/json" id="data">{content(run)}</script>'
        + "".join(f"<script>{script}</script>" for script in scripts),
    )


def content(run: Run) -> str:
    """All that the page shows, as JSON: every device's status, and the worst ones in full."""
    views = Views(lambda: run)
    survey = views.survey()
    details = [plain(each) for each in views.details(survey.ranked[:MOST_IN_FULL])]
    details += [{"status": plain(survey.describe(each))} for each in survey.ranked[MOST_IN_FULL:]]
    data = {name: part(views) for name, part in site.PARTS.items()}
    return site.to_json(data | {"status": plain(views.status()), "details": _shorter(details)})


def _shorter(value: Any) -> Any:
    """Without what is unknown, and without digits that are never shown."""
    if isinstance(value, dict):
        return {key: _shorter(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return list(map(_shorter, value))
    return float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value
