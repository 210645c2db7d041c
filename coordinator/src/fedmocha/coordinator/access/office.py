"""Inviting and revoking through a coordinator's state folder, whether or not it is running."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fedmocha.coordinator.access.audit import audit
from fedmocha.coordinator.access.registry import REGISTRY_FILE, Registry
from fedmocha.core.errors import InputError
from fedmocha.protos.address import Address
from fedmocha.protos.invite import Invite


@contextmanager
def registry_in(state: Path) -> Iterator[Registry]:
    if not (state / REGISTRY_FILE).exists():
        raise InputError(
            f"no coordinator has run in {state}: start `fedmocha coordinator` with that --state"
        )
    with closing(Registry(state)) as registry:
        yield registry


def make_invite(
    state: Path,
    seconds: float,
    *,
    uses: int = 1,
    name: str | None = None,
    operator: bool = False,
    address: Address | None = None,
) -> Invite:
    """An invite with a name is good for that device alone, and takes the name over."""
    with registry_in(state) as registry:
        invite = registry.invite(seconds, uses=uses, name=name, operator=operator, address=address)
    audit(state, "invited", operator=operator, name=name, uses=uses, seconds=seconds)
    return invite


def revoke(registry: Registry, state: Path | None, name: str | None, host: str) -> int:
    """Revoke the name or, with None, every invite. Returns how many invites remain open."""
    if name is None:
        registry.cancel_invites()
        audit(state, "invites-cancelled", host=host)
    else:
        registry.revoke(name)
        audit(state, "revoked", name=name, host=host)
    return registry.open_invites()
