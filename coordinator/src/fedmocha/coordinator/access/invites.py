"""Inviting and revoking through a coordinator's state folder, whether or not it is running."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fedmocha.coordinator.access.audit import audit
from fedmocha.coordinator.access.registry import REGISTRY_FILE, Registry, Revocation
from fedmocha.core.errors import FedmochaError, InputError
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


def revoke(registry: Registry, state: Path, name: str | None, host: str) -> Revocation:
    """Revoke the name or, with None, every invite."""
    try:
        if name is None:
            registry.cancel_invites()
            audit(state, "invites-cancelled", host=host)
            return Revocation()
        done = registry.revoke(name)
    except FedmochaError as error:
        raise type(error)(f"nothing was revoked: {error}") from error
    audit(state, "revoked", name=name, host=host, ended_invites=done.ended_invites)
    return done


def not_erased(name: str, error: Exception) -> FedmochaError:
    return FedmochaError(
        f"{name} is revoked, but its vectors are not erased yet: {error}. Mend that, and repeat "
        "the command"
    )
