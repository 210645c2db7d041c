"""What the coordinator knows about one device, apart from its vectors."""

from dataclasses import dataclass

from fedmocha.core.messages import Scores, Summary


@dataclass(slots=True)
class Device:
    name: str
    number: int
    """Its place in every `RoundRecord.outcomes`. Numbers are never reused."""
    standing: str = "joining"
    """`joining` (no summary yet), `enrolled`, `held-back`, `forgotten` or `left-out`."""
    connected: bool = False
    data_version: int = 0
    summary: Summary | None = None
    """Kept only until the fleet's schema is fixed."""
    rows: int = 0
    empty_cells: int = 0
    ceiling: float = 0.0
    """Bounds its mean loss at w = 0, and thereby what an honest update can be."""
    last_heard: float = 0.0
    last_round: int | None = None
    """The last round in which a reply of its was counted."""
    missed_rounds: int = 0
    passes: float = 0.0
    """In its last reply."""
    total_passes: float = 0.0
    theta: float | None = None
    solved: bool = True
    work_seconds: float = 0.0
    round_trip: float | None = None
    punctual: bool = True
    """It met its previous deadline, so a round waits for it."""
    last_error: str | None = None
    train: Scores | None = None
    test: Scores | None = None
    """Both are of the last model that it acknowledged."""
