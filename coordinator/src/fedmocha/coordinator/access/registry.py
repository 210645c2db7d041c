"""The hashes of every invite and credential, in SQLite, which `invite` shares with the service."""

import hashlib
import hmac
import math
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedmocha.core.errors import FedmochaError, InputError
from fedmocha.core.limits import check_device_name
from fedmocha.protos.address import Address
from fedmocha.protos.invite import Invite
from fedmocha.storage.folder import SECRET_LENGTH, new_secret

REGISTRY_FILE = "access.db"
_VERSION = 2
# Each version only adds to the last, so this also migrates, even beside an older coordinator.
_TABLES = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS secrets (
        key BLOB PRIMARY KEY,  -- The start of the digest.
        digest BLOB NOT NULL,
        role TEXT NOT NULL,    -- device, invite or operator.
        name TEXT,             -- The device's; for an invite, the only one that it is good for.
        uses INTEGER NOT NULL,
        expires REAL NOT NULL,
        void TEXT              -- revoked, replaced or cancelled.
    );
    CREATE INDEX IF NOT EXISTS by_name ON secrets (name);
    CREATE TABLE IF NOT EXISTS admissions (
        device BLOB PRIMARY KEY,  -- The keys of a credential, and of the invite that let it in.
        invite BLOB NOT NULL
    );
    CREATE TABLE IF NOT EXISTS settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
    PRAGMA user_version = {_VERSION};
    COMMIT;
"""
# Version 1 kept no admissions. For a device of its day, it may be any shared invite made before.
_END_ITS_INVITES = """
    UPDATE secrets SET void = 'revoked'
    WHERE role = 'invite' AND name IS NULL AND void IS NULL AND EXISTS (
        SELECT 1 FROM secrets AS own LEFT JOIN admissions ON device = own.key
        WHERE own.role = 'device' AND own.name = ?
        AND coalesce(invite = secrets.key, secrets.rowid < own.rowid)
    )
"""
_KEY_BYTES = 12
_ASK_AGAIN = "ask the operator for a new one"


class Refusal(InputError):
    """A credential or an invite does not let its bearer in."""


class _Entry(NamedTuple):
    key: bytes
    digest: bytes
    role: str
    name: str | None
    uses: int
    expires: float
    void: str | None


class Revocation(NamedTuple):
    device: bool = False
    """The name was a device's, and not only an invite's."""
    ended_invites: int = 0
    """Shared invites that ended with it, and could still have enrolled a device."""
    open_invites: int = 0


def _digest(secret: str) -> bytes:
    # Secrets are 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).digest()


class Registry:
    """Safe from any thread. With no folder, it lives in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._path = ":memory:" if folder is None else folder / REGISTRY_FILE
        self._lock = threading.Lock()
        if isinstance(self._path, Path):
            self._path.touch(0o600)
        self._db = sqlite3.connect(
            self._path, timeout=30, isolation_level=None, check_same_thread=False
        )
        with self._using():
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version < _VERSION:
                self._db.executescript(_TABLES)
            elif version != _VERSION:
                raise InputError(
                    f"{self._path} has format version {version}, and this fedmocha reads version "
                    f"{_VERSION}: upgrade fedmocha"
                )

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def _using(self, *, write: bool = False) -> Iterator[None]:
        try:
            with self._lock, self._db:
                if write:
                    self._db.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.Error as error:
            raise FedmochaError(f"cannot use {self._path}: {error}") from error

    def _find(self, secret: str) -> _Entry | None:
        digest = _digest(secret)
        query = "SELECT * FROM secrets WHERE key = ?"
        row = self._db.execute(query, (digest[:_KEY_BYTES],)).fetchone()
        return _Entry(*row) if row and hmac.compare_digest(row[1], digest) else None

    def _add(self, secret: str, role: str, name: str | None, uses: int, expires: float) -> None:
        digest = _digest(secret)
        entry = _Entry(digest[:_KEY_BYTES], digest, role, name, uses, expires, None)
        self._db.execute("INSERT INTO secrets VALUES (?, ?, ?, ?, ?, ?, ?)", entry)

    def publish(self, blank: Invite) -> None:
        """Record what every invite is to say apart from its secret."""
        with self._using(write=True):
            # Nothing is written unless it differs, so that a restart works on a full disk.
            entry = ("invite", blank.format())
            if entry not in self._db.execute("SELECT * FROM settings").fetchall():
                self._db.execute("REPLACE INTO settings VALUES (?, ?)", entry)

    def invite(
        self,
        seconds: float,
        *,
        uses: int = 1,
        name: str | None = None,
        operator: bool = False,
        address: Address | None = None,
    ) -> Invite:
        """An operator's invite is itself a credential, good for any number of calls."""
        if name is not None:
            check_device_name(name)
        secret = new_secret()
        with self._using(write=True):
            row = self._db.execute("SELECT value FROM settings WHERE key = 'invite'").fetchone()
            if row is None:
                raise InputError("start the coordinator once, so that invites can say where it is")
            blank = Invite.parse(row[0])
            if blank.insecure:
                raise InputError(
                    "this coordinator runs with --insecure and takes no invites: start agents with "
                    f"--insecure --coordinator {blank.addresses[0]}"
                )
            role = "operator" if operator else "invite"
            self._add(secret, role, name, uses, time.time() + seconds)
        addresses = blank.addresses if address is None else (address,)
        return replace(blank, addresses=addresses, secret=secret, operator=operator)

    def knows_device(self, name: str, secret: str) -> bool:
        """False for a secret never seen. One that is known, and not this device's, is refused."""
        with self._using():
            return self._knows_device(name, secret)

    def _knows_device(self, name: str, secret: str) -> bool:
        entry = self._find(secret)
        if entry is None:
            return False
        if entry.role != "device":
            raise Refusal("that secret is not a device's credential")
        if entry.void is not None:
            raise Refusal(f"the credential of {entry.name!r} has been {entry.void}")
        if entry.name != name:
            raise Refusal(
                f"this credential is that of {entry.name!r}, not of {name!r}: give that --name, "
                "or a state folder of its own to each device"
            )
        return True

    def enrol(self, name: str, secret: str, invite_secret: str) -> None:
        """Make the device's own secret its credential. Doing so twice costs one use."""
        with self._using(write=True):
            if self._knows_device(name, secret):
                return
            if len(secret) < SECRET_LENGTH:
                raise Refusal("a device must show a credential")
            if not invite_secret:
                raise Refusal("this device's credential is unknown: it must --join with an invite")
            invite = self._usable(invite_secret, "invite")
            check_device_name(name)
            if invite.uses == 0:
                raise Refusal(f"the invite has been used up: {_ASK_AGAIN}")
            if invite.name is None:
                self._check_free(name)
            elif invite.name != name:
                raise Refusal(f"the invite is for {invite.name!r}, not {name!r}: give that --name")
            self._db.execute(
                "UPDATE secrets SET void = 'replaced' "
                "WHERE role = 'device' AND name = ? AND void IS NULL",
                (name,),
            )
            self._db.execute("UPDATE secrets SET uses = uses - 1 WHERE key = ?", (invite.key,))
            self._add(secret, "device", name, 0, math.inf)
            admission = (_digest(secret)[:_KEY_BYTES], invite.key)
            self._db.execute("INSERT INTO admissions VALUES (?, ?)", admission)

    def _check_free(self, name: str) -> None:
        query = "SELECT void FROM secrets WHERE role = 'device' AND name = ?"
        voids = {void for (void,) in self._db.execute(query, (name,))}
        if None in voids:
            raise Refusal(
                f"the name {name!r} is taken: choose another with --name or, if this device lost "
                "its state folder, ask the operator for an invite made with that --name"
            )
        if voids:
            raise Refusal(f"the device {name!r} has been revoked")

    def _usable(self, secret: str, role: str) -> _Entry:
        entry = self._find(secret)
        if entry is None:
            raise Refusal(f"the invite is unknown: {_ASK_AGAIN}")
        if entry.role != role:
            raise Refusal(
                "an operator's credential is needed, and this is a device's"
                if role == "operator"
                else "that invite is not for a device"
            )
        if entry.void is not None:
            raise Refusal(f"the invite has been {entry.void}: {_ASK_AGAIN}")
        if entry.expires < time.time():
            raise Refusal(f"the invite has expired: {_ASK_AGAIN}")
        return entry

    def check_operator(self, secret: str) -> None:
        with self._using():
            self._usable(secret, "operator")

    def revoke(self, name: str) -> Revocation:
        """Void all that bears the name, a device's or an operator's, and whatever let it in."""
        with self._using(write=True):
            query = "SELECT role FROM secrets WHERE name = ?"
            roles = {role for (role,) in self._db.execute(query, (name,))}
            if not roles:
                raise InputError(f"no device or operator is called {name!r}")
            before = self._open_invites()
            self._db.execute(
                "UPDATE secrets SET void = 'revoked' WHERE name = ? AND void IS NULL", (name,)
            )
            self._db.execute(_END_ITS_INVITES, (name,))
            after = self._open_invites()
        return Revocation("device" in roles, before - after, after)

    def cancel_invites(self) -> None:
        with self._using(write=True):
            self._db.execute(
                "UPDATE secrets SET void = 'cancelled' WHERE role != 'device' AND void IS NULL"
            )

    def open_invites(self) -> int:
        """How many invites could still enrol a device under any free name."""
        with self._using():
            return self._open_invites()

    def _open_invites(self) -> int:
        query = (
            "SELECT count(*) FROM secrets WHERE role = 'invite' AND name IS NULL AND uses > 0 "
            "AND void IS NULL AND expires > ?"
        )
        return int(self._db.execute(query, (time.time(),)).fetchone()[0])

    def revoked(self) -> set[str]:
        """The devices that have no valid credential left."""
        query = (
            "SELECT name FROM secrets WHERE role = 'device' GROUP BY name "
            "HAVING count(void) = count(*)"
        )
        with self._using():
            return {name for (name,) in self._db.execute(query)}
