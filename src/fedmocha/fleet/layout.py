"""Where things are inside the containers. `deploy/Dockerfile` makes the user and the folders."""

from pathlib import PurePosixPath

USER = 7447
"""Both the user's number and its group's."""

STATE = PurePosixPath("/state")
"""The coordinator's volume."""
JOB = STATE / "job.json"
RESULT = STATE / "result.json"

DEVICE = PurePosixPath("/device")
"""An agent's volume."""
ROWS = "rows.npz"
INVITE = "invite"
AGENT_STATE = "state"

DEVICES = PurePosixPath("/devices")
"""Holds every agent's volume, for the set-up container alone."""

SHAPING = PurePosixPath("/run/shaping")
"""Names the way in which an agent's link is shaped."""
