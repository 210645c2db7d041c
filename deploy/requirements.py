"""Print what the image needs from pyproject.toml, one requirement a line.

Usage: python deploy/requirements.py [run] [build]
"""

import sys
import tomllib
from pathlib import Path

settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
project = settings["project"]
hook = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]["custom"]
groups = {
    "run": project["dependencies"] + project["optional-dependencies"]["dashboard"],
    "build": settings["build-system"]["requires"] + hook["compiler"],
}
for name in sys.argv[1:] or groups:
    print(*groups[name], sep="\n")
