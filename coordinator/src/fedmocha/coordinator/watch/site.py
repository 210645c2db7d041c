"""What the live page and the report share: their files, their policy and their charts' data."""

import base64
import hashlib
import json
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from fedmocha.coordinator.watch.relations import relationship_map
from fedmocha.coordinator.watch.views import Views
from fedmocha.protos.plain import plain

ASSETS = Path(__file__).parent / "assets"
CHART_LIBRARY = Path(str(files("plotly") / "package_data" / "plotly.min.js"))
SHARED_SCRIPTS = ("format.js", "charts.js", "panels.js", "insights.js", "devices.js", "saved.js")

PARTS: dict[str, Callable[[Views], Any]] = {
    "history": lambda views: plain(views.history()),
    "errors": lambda views: [plain(each) for each in views.errors()],
    "relationships": lambda views: plain(relationship_map(views.relationships())),
    "insights": lambda views: plain(views.insights()),
}


def to_json(value: object) -> str:
    """JSON that is also safe inside a script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def document(head: str, scripts: str) -> str:
    template = Template((ASSETS / "page.html").read_text(encoding="utf-8"))
    return template.substitute(head=head, scripts=scripts)


def policy(scripts: str) -> str:
    """A content security policy that allows these scripts, and no request to another place."""
    # Plotly writes style elements and attributes, and paints heat maps as data images.
    return (
        f"default-src 'none'; script-src {scripts}; style-src 'self' 'unsafe-inline'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )


def digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
