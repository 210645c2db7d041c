"""A run as one HTML file that needs nothing else, drawn by the live page's own scripts."""

from fedmocha.coordinator.results.run import Run
from fedmocha.coordinator.watch import site
from fedmocha.coordinator.watch.views import LARGEST_PAGE, Views
from fedmocha.protos.plain import plain


def report(run: Run) -> str:
    """Of a large fleet, only the worst devices and those in the charts are listed."""
    views = Views(lambda: run)
    data = {name: part(views) for name, part in site.PARTS.items()}
    charted = [each["name"] for each in data["errors"] + data["relationships"]["rows"]]
    listed = {device.name: device for device in views.survey().ranked[:LARGEST_PAGE]}
    listed |= {name: run.devices[name] for name in charted if name in run.devices}
    data["status"] = plain(views.status())
    data["details"] = [plain(each) for each in views.details(list(listed.values()))]

    paths = [site.ASSETS / name for name in (*site.SHARED_SCRIPTS, "report.js")]
    scripts = [path.read_text(encoding="utf-8") for path in (*paths, site.CHART_LIBRARY)]
    style = (site.ASSETS / "page.css").read_text(encoding="utf-8")
    policy = site.policy(" ".join(map(site.digest, scripts)), site.digest(style))
    return site.document(
        f'<meta http-equiv="Content-Security-Policy" content="{policy}"><style>{style}</style>',
        f'<script type="application/json" id="data">{site.to_json(data)}</script>'
        + "".join(f"<script>{script}</script>" for script in scripts),
    )
