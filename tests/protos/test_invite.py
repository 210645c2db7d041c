import base64
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmocha.coordinator.access.authority import OwnAuthority, new_authority
from fedmocha.core.errors import InputError
from fedmocha.protos.address import Address
from fedmocha.protos.invite import Invite
from fedmocha.protos.v1 import control_pb2
from support.messages import damaged, seeded

SECRET = "s3cret" * 7
INVITE = Invite((Address("fleet.test", 7447),), (bytes(range(256)),), "fedmocha", SECRET)
TEXT = INVITE.format()


def sealed(body):
    return "fedmocha1_" + base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4)).decode()


def test_an_invite_is_one_short_word_that_needs_no_quoting():
    authority = OwnAuthority(new_authority())
    invite = Invite(INVITE.addresses, authority.authorities, authority.server_name, SECRET)
    assert Invite.parse(invite.format()) == invite
    assert invite.format().replace("-", "_").isidentifier()
    assert len(invite.format()) < 600


def test_an_invite_survives_being_wrapped_by_a_mail_program():
    assert Invite.parse(f"\ufeff {TEXT[:70]}\r\n{TEXT[70:]}\n") == INVITE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_an_invite_survives_being_saved_by_powershell(tmp_path, encoding):
    (tmp_path / "invite").write_bytes(f"\ufeff{TEXT}\r\n".encode(encoding))
    assert Invite.read(tmp_path / "invite") == INVITE


def test_the_secret_is_not_in_what_a_log_would_print():
    assert SECRET not in f"{INVITE} {INVITE!r} {INVITE.place}"


@seeded(300)
@given(st.text() | damaged(st.just(TEXT.encode())).map(lambda data: data.decode("latin-1")))
def test_a_damaged_invite_is_refused_or_means_the_same(text):
    try:
        assert Invite.parse(text) == INVITE
    except InputError as error:
        assert "invite" in str(error)
        assert TEXT[20:40] not in str(error)


@seeded(200)
@given(
    st.binary()
    | st.builds(
        control_pb2.Invite,
        addresses=st.lists(st.text() | st.sampled_from(["192.0.2.1:1", "a:2", "[::]:1"])),
        server_name=st.text(),
        secret=st.text(),
    ).map(lambda invite: invite.SerializeToString())
)
def test_a_forged_invite_yields_only_what_is_safe_to_dial_and_to_send(body):
    try:
        invite = Invite.parse(sealed(body))
    except InputError:
        return
    assert invite.addresses
    text = invite.secret + invite.server_name + "".join(each.host for each in invite.addresses)
    assert text.isascii() and text.isprintable() and not set(text) & set(" /,@")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "not an invite"),
        (TEXT[:-9], "cut short"),
        ("fedmocha2_abc", "version 2, and this fedmocha reads version 1"),
        (TEXT + "A" * 10**6, "at most"),
    ],
    ids=["empty", "cut", "newer", "huge"],
)
def test_each_refusal_names_its_cause(text, complaint):
    with pytest.raises(InputError, match=complaint):
        Invite.parse(text)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("0.0.0.0:7447", "wildcard"),
        ("[::]:7447", "wildcard"),
        ("fleet.test:0", "wildcard"),
        ("fleet.test", "write HOST:PORT"),
        ("fleet.test:70000", "write HOST:PORT"),
        ("https://fleet.test:7447", "write HOST:PORT"),
    ],
)
def test_an_address_that_cannot_be_dialled_is_told_apart(text, complaint):
    with pytest.raises(InputError, match=complaint):
        Address.to_dial(text)
