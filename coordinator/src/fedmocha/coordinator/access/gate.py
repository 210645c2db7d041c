"""The one place where a caller is let in or refused."""

import asyncio
import hmac
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from fedmocha.coordinator.access.audit import audit
from fedmocha.coordinator.access.registry import Refusal, Registry
from fedmocha.core.errors import FedmochaError
from fedmocha.core.limits import MAX_NAME_LENGTH
from fedmocha.core.token_bucket import TokenBucket

FAILURES_AT_ONCE = 20
SECONDS_A_FAILURE = 3.0
_MOST_HOSTS = 10_000
_log = logging.getLogger(__name__)


class Throttled(FedmochaError):
    def __init__(self) -> None:
        super().__init__("too many failed attempts have come from this address: wait a minute")


def host_of(peer: str) -> str:
    """The host in gRPC's `ipv4:192.0.2.7:50000` or `ipv6:%5B::1%5D:50000`."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")


def _same(secret: str, other: str) -> bool:
    return hmac.compare_digest(secret.encode(errors="replace"), other.encode())


class Gate:
    """A valid credential is never throttled, so nobody can lock out those who share their NAT."""

    def __init__(self, registry: Registry, owner_secret: str, folder: Path | None) -> None:
        self.registry = registry
        self.owner_secret = owner_secret
        self.page_secret = hmac.new(owner_secret.encode(), b"page", "sha256").hexdigest()[:40]
        """Opens the page and the metrics only, since links end up in histories and screenshots."""
        self.folder = folder
        self._failures: dict[str, TokenBucket] = {}

    async def admit_device(self, name: str, secret: str, invite: str, host: str) -> bool:
        """Whether the device has enrolled just now."""
        with self._attempt(host, name=name[:MAX_NAME_LENGTH]):
            if self.registry.knows_device(name, secret):
                return False
            if self._throttled(host):
                raise Throttled
            await asyncio.to_thread(self.registry.enrol, name, secret, invite)
        self.record("joined", name=name, host=host)
        return True

    def is_operator(self, secret: str) -> bool:
        try:
            self.confirm_operator(secret)
        except FedmochaError:
            return False
        return True

    def check_operator(self, secret: str, host: str, call: str) -> None:
        """Refuse anyone but an operator. A failure is counted and logged."""
        with self._attempt(host, call=call[:MAX_NAME_LENGTH]):
            self.confirm_operator(secret)

    def confirm_operator(self, secret: str) -> None:
        """Refuse anyone but an operator, without counting or logging the failure."""
        if not secret:
            raise Refusal("an operator's credential is needed")
        if not _same(secret, self.owner_secret):
            self.registry.check_operator(secret)

    def may_watch(self, secret: str) -> bool:
        try:
            if not _same(secret, self.page_secret):
                self.check_operator(secret, "a browser", "the page")
        except FedmochaError:
            return False
        return True

    def record(self, event: str, **facts: object) -> None:
        audit(self.folder, event, **facts)

    def refused(self, host: str, reason: str, **facts: str) -> None:
        _log.warning("refused %s from %s: %s", " ".join(facts.values()), host, reason)
        self.record("refused", **facts, host=host, reason=reason)

    def _throttled(self, host: str) -> bool:
        return host in self._failures and self._failures[host].wait(time.monotonic()) > 0

    @contextmanager
    def _attempt(self, host: str, **facts: str) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            if self._throttled(host):
                raise Throttled from None
            self.refused(host, str(refusal), **facts)
            # Put last again, so that the host which failed longest ago is the one to be forgotten.
            allowance = self._failures.pop(host, TokenBucket(FAILURES_AT_ONCE, SECONDS_A_FAILURE))
            allowance.spend(time.monotonic())
            self._failures[host] = allowance
            if len(self._failures) > _MOST_HOSTS:
                del self._failures[next(iter(self._failures))]
            raise
