"""A device's proof of who it is, and its memory of where it belongs."""

import base64
import hmac
from dataclasses import replace
from pathlib import Path

from fedmocha.core.errors import InputError
from fedmocha.protos.invite import Invite
from fedmocha.storage.folder import kept_secret, write_text

KEY_FILE = "device.key"
FLEET_FILE = "fleet.invite"


def secret_for(invite: Invite, state: Path) -> str:
    """The credential is the device's own making and is stored first, so no crash can lose it.

    It depends on whom the invite trusts, so that one coordinator cannot use it at another.
    """
    fleet = b"\0".join((invite.server_name.encode(), *invite.authorities))
    digest = hmac.digest(kept_secret(state / KEY_FILE).encode(), fleet, "sha256")
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def remember(invite: Invite, state: Path) -> None:
    write_text(state / FLEET_FILE, replace(invite, secret="").format() + "\n", private=True)


def remembered(state: Path) -> Invite:
    if not (state / FLEET_FILE).exists():
        raise InputError(
            f"{state} has not joined a fleet yet: give `join=` with what `fedmocha invite` prints"
        )
    return Invite.read(state / FLEET_FILE)


def has_met(invite: Invite, state: Path) -> bool:
    try:
        known = remembered(state)
    except InputError:
        return False
    return (known.server_name, known.authorities) == (invite.server_name, invite.authorities)
