"""The manual's code, as a reader would run it."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    names = {}
    text = (DOCS / page).read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names
