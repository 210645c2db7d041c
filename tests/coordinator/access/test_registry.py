import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path

import pytest

from fedmocha.coordinator.access.registry import REGISTRY_FILE, Refusal, Registry
from fedmocha.core.errors import FedmochaError
from fedmocha.protos.address import Address
from fedmocha.protos.invite import Invite
from fedmocha.storage.folder import new_secret

ANN, BOB, OTHER = new_secret(), new_secret(), new_secret()


@pytest.fixture
def registry(tmp_path):
    with closing(Registry(tmp_path)) as registry:
        registry.publish(Invite((Address("fleet.test", 1),), server_name="fedmocha"))
        yield registry


def test_an_enrolment_whose_answer_was_lost_can_be_repeated_after_a_restart(registry, tmp_path):
    invite = registry.invite(60, uses=2).secret
    registry.enrol("ann", ANN, invite)
    with closing(Registry(tmp_path)) as restarted:
        restarted.enrol("ann", ANN, invite)
        restarted.enrol("bob", BOB, invite)
        restarted.enrol("ann", ANN, "")
        assert restarted.knows_device("ann", ANN)


def test_a_crowd_cannot_stretch_an_invite(registry, tmp_path):
    invite = registry.invite(60, uses=3).secret

    def join(number):
        with closing(Registry(tmp_path)) as own, suppress(Refusal):
            own.enrol(f"d{number}", new_secret(), invite)
            return 1
        return 0

    with ThreadPoolExecutor(8) as crowd:
        assert sum(crowd.map(join, range(8))) == 3


def test_a_refused_attempt_costs_no_use(registry):
    invite = registry.invite(60, uses=2).secret
    registry.enrol("ann", ANN, invite)
    with pytest.raises(Refusal, match="is taken"):
        registry.enrol("ann", OTHER, invite)
    registry.enrol("bob", BOB, invite)


def test_only_an_invite_made_for_a_name_takes_it_over(registry):
    registry.enrol("ann", ANN, registry.invite(60).secret)
    named = registry.invite(60, name="ann").secret
    with pytest.raises(Refusal, match="is for 'ann'"):
        registry.enrol("bob", BOB, named)
    registry.enrol("ann", OTHER, named)
    with pytest.raises(Refusal, match="replaced"):
        registry.knows_device("ann", ANN)
    assert registry.revoked() == set()


def test_a_revoked_device_has_no_way_back_of_its_own(registry):
    shared, named = registry.invite(60, uses=9).secret, registry.invite(60, name="ann").secret
    registry.enrol("ann", ANN, shared)
    spare = registry.invite(60).secret
    registry.revoke("ann")
    assert registry.revoked() == {"ann"}
    for attempt in [("ann", ANN, shared), ("bob", ANN, shared), ("ann", OTHER, spare)]:
        with pytest.raises(Refusal, match="revoked"):
            registry.enrol(*attempt)
    with pytest.raises(Refusal, match="revoked"):
        registry.enrol("ann", OTHER, named)
    assert registry.open_invites() == 1
    registry.cancel_invites()
    with pytest.raises(Refusal, match="cancelled"):
        registry.enrol("bob", BOB, spare)


def test_revoking_ends_the_invite_that_let_the_device_in_and_no_other(registry):
    other, shared = (registry.invite(60, uses=9).secret for _ in range(2))
    registry.enrol("ann", ANN, shared)
    registry.enrol("bob", BOB, shared)
    registry.enrol("ann", OTHER, registry.invite(60, name="ann").secret)
    assert registry.revoke("ann") == (True, 1, 1)
    with pytest.raises(Refusal, match="the invite has been revoked"):
        registry.enrol("ann2", new_secret(), shared)
    assert registry.knows_device("bob", BOB)
    registry.enrol("cy", new_secret(), other)


def test_a_version_1_registry_keeps_everything_and_ends_any_invite_that_may_be_the_one(tmp_path):
    recorded = Path(__file__).parents[2] / "fixtures/version-1/coordinator" / REGISTRY_FILE
    with closing(sqlite3.connect(shutil.copy(recorded, tmp_path))) as old, old:
        assert old.execute("PRAGMA user_version").fetchone() == (1,)
        for secret, role, name in [
            ("first", "invite", None),
            ("second", "invite", None),
            ("for cy", "invite", "cy"),
            ("alice's", "operator", None),
            (ANN, "device", "ann"),
            (BOB, "device", "bob"),
            ("later", "invite", None),
        ]:
            digest = sha256(secret.encode()).digest()
            row = (digest[:12], digest, role, name, 5, 1e99, None)
            old.execute("INSERT INTO secrets VALUES (?, ?, ?, ?, ?, ?, ?)", row)
    with closing(Registry(tmp_path)) as registry:
        assert registry.revoked() == {"retired"} and registry.open_invites() == 3
        assert registry.knows_device("ann", ANN)
        assert registry.revoke("ann") == (True, 2, 1)
    with closing(Registry(tmp_path)) as registry:
        for invite in ("first", "second"):
            with pytest.raises(Refusal, match="revoked"):
                registry.enrol("ann2", OTHER, invite)
        assert registry.knows_device("bob", BOB)
        registry.check_operator("alice's")
        registry.enrol("cy", new_secret(), "for cy")
        registry.enrol("di", new_secret(), "later")


def test_the_roles_do_not_mix(registry):
    invite, operator = registry.invite(60, uses=2).secret, registry.invite(60, operator=True).secret
    registry.enrol("ann", ANN, invite)
    registry.check_operator(operator)
    for secret in (invite, ANN):
        with pytest.raises(Refusal, match="operator's credential"):
            registry.check_operator(secret)
    for attempt in [("bob", BOB, operator), ("bob", operator, invite), ("bob", BOB, ANN)]:
        with pytest.raises(Refusal, match=r"not (for )?a device"):
            registry.enrol(*attempt)


def test_no_secret_is_stored(registry, tmp_path):
    invite = registry.invite(60).secret
    registry.enrol("ann", ANN, invite)
    stored = (tmp_path / REGISTRY_FILE).read_bytes()
    assert b"ann" in stored
    assert ANN.encode() not in stored and invite.encode() not in stored


def test_a_damaged_registry_is_named(tmp_path):
    (tmp_path / REGISTRY_FILE).write_bytes(b"not a database" * 100)
    with pytest.raises(FedmochaError, match=REGISTRY_FILE):
        Registry(tmp_path)
