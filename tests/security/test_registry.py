from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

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
    registry.revoke("ann")
    assert registry.revoked() == {"ann"}
    for attempt in [("ann", ANN, shared), ("bob", ANN, shared), ("ann", OTHER, shared)]:
        with pytest.raises(Refusal, match="revoked"):
            registry.enrol(*attempt)
    with pytest.raises(Refusal, match="revoked"):
        registry.enrol("ann", OTHER, named)
    assert registry.open_invites() == 1
    registry.cancel_invites()
    with pytest.raises(Refusal, match="cancelled"):
        registry.enrol("bob", BOB, shared)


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
