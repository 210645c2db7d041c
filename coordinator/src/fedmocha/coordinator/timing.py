"""What a driver knows about its links, and the rounds need to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """Times are in seconds. The defaults suit gRPC streams over real networks."""

    first_deadline: float = 5.0
    """Used until some device has replied."""
    shortest_deadline: float = 0.25
    """Below this, schedulers and radios decide who is late."""
    resend_after: float = 30.0
    """An unanswered request is replaced no sooner. A stream loses nothing while it stays up, and
    replacements would only pile up on a slow link; where messages do get lost, this is 0."""
    forget_after: float | None = None
    """How long a silent device may keep the others from their certificate. By default, that follows
    from its own rhythm."""
    offer_every: float = 30.0
    """Between models sent to the devices while training goes on."""
    rest_after_pull: float = 2.0
    """Between sending out models and taking in the next new rows, which spares batteries."""
    bytes_cost: bool = True
    """False where there is no link, and so rounding vectors would save nothing."""
    calendar: float = 0.0
    """What is added to the driver's time to make it seconds since 1970."""
