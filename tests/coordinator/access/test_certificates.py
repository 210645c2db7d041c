"""Whom a device trusts, however it reaches the coordinator."""

import asyncio
import shutil
import socket
import ssl
import subprocess
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from unittest import mock

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedmocha.coordinator.access.authority import OwnAuthority, new_authority
from fedmocha.coordinator.access.own_certificate import OwnCertificate
from fedmocha.coordinator.serve.server import credentials
from fedmocha.core.errors import InputError
from fedmocha.device_agent.link.credential import secret_for
from fedmocha.protos.address import Address
from fedmocha.protos.channel import explain, open_channel
from fedmocha.protos.invite import Invite
from fedmocha.storage.folder import new_secret
from support.outcomes import JOB, assert_refused, settle
from support.processes import Fleet, fedmocha, write_devices
from support.streams import HandDevice, hand_coordinator

LONG_NAME = ".".join(["a" * 60] * 3) + ".test"


def trusting(authority, address):
    return Invite((address,), authority.authorities, authority.server_name, new_secret())


def shown(address, authority_file, name):
    """The certificate that the server shows, as verified by OpenSSL at its strictest."""
    context = ssl.create_default_context(cafile=authority_file)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_connection(address), server_hostname=name) as tls:
        return x509.load_der_x509_certificate(tls.getpeercert(binary_form=True))


def issue(folder, host):
    """Files for a certificate from some other authority."""
    key, certificate = OwnAuthority.kept_in(folder, [Address(host, 1)]).renewal()
    (folder / "key.pem").write_bytes(key)
    (folder / "certificate.pem").write_bytes(certificate)
    return folder / "certificate.pem", folder / "key.pem", folder / "authority.pem"


def test_an_agent_sends_the_wrong_coordinator_nothing(tmp_path):
    calls = []
    with hand_coordinator(lambda *call: calls.append(call), OwnAuthority(new_authority())) as place:
        invite = trusting(OwnAuthority(new_authority()), place).format()
        words = ("--state", tmp_path / "state", "--join", invite, "--normal-priority")
        done = fedmocha("agent", write_devices(tmp_path, 1)[0], *words)
    assert done.returncode == 1
    assert "not the coordinator that made the invite" in done.stderr
    assert calls == []


def test_one_coordinator_never_sees_a_devices_credential_for_another(tmp_path):
    ours, theirs = (trusting(OwnAuthority(new_authority()), Address("a", 1)) for _ in range(2))
    moved = replace(ours, addresses=(Address("b", 2),), secret="")
    assert secret_for(moved, tmp_path) == secret_for(ours, tmp_path) != secret_for(theirs, tmp_path)


@pytest.mark.parametrize(
    ("tls", "name", "advice"),
    [(True, "other.test", "other.test is not in its certificate"), (False, "x", "--insecure")],
)
def test_a_failed_handshake_says_which_fix(tls, name, advice):
    authority = OwnAuthority(new_authority())
    with hand_coordinator(None, authority if tls else None) as address:
        invite = replace(trusting(authority, address), server_name=name)
        with open_channel(invite) as channel, pytest.raises(grpc.RpcError) as failure:
            channel.unary_unary("/any/call")(b"", timeout=60)
    assert advice in str(explain(failure.value, invite))


def test_the_coordinator_is_verified_by_any_address_and_whatever_the_clock(tmp_path):
    with Fleet(tmp_path) as fleet:
        fleet.coordinator("--devices", 9, "--lam", 0.1, "--advertise", f"{LONG_NAME}:443")
        assert fleet.invite().addresses == (Address(LONG_NAME, 443),)
        # As through a forwarded port: the address dialled is not the one advertised.
        place = fleet.operator.addresses[0]
        for host in ("127.0.0.1", "localhost"):
            invite = fleet.invite(address=place._replace(host=host))
            with HandDevice(invite, host, new_secret()) as device:
                assert device.admitted
        for name in (LONG_NAME, "127.0.0.1", "localhost"):
            certificate = shown(place, fleet.state / "authority.pem", name)
            assert certificate.not_valid_before_utc.year == 1970
            assert certificate.not_valid_after_utc > datetime.now(UTC) + timedelta(days=180)


def test_the_certificate_renews_itself_while_the_server_runs(tmp_path):
    OwnAuthority.kept_in(tmp_path, [])
    authority = OwnAuthority((tmp_path / "authority.key").read_text(), timedelta(hours=1))

    async def serve():
        server = grpc.aio.server()
        place = Address("127.0.0.1", server.add_secure_port("127.0.0.1:0", credentials(authority)))
        await server.start()
        look = partial(asyncio.to_thread, shown, place, tmp_path / "authority.pem", "fedmocha")
        seen = [await look(), await look()]
        with mock.patch("fedmocha.coordinator.access.authority.datetime") as clock:
            clock.now.return_value = datetime.now(UTC) + timedelta(minutes=31)
            seen.append(await look())
        await server.stop(None)
        return seen

    first, same, renewed = asyncio.run(serve())
    assert first == same
    assert renewed.not_valid_after_utc > first.not_valid_after_utc + timedelta(minutes=30)


def test_an_operators_own_certificate_is_used_and_read_again(tmp_path):
    certificate, key, authority = issue(tmp_path, "fleet.test")
    with Fleet(tmp_path) as fleet:
        own = ("--certificate", certificate, "--key", key, "--authority", authority)
        fleet.coordinator("--devices", 9, "--lam", 0.1, "--advertise", "fleet.test:443", *own)
        place = fleet.operator.addresses[0]
        invite = fleet.invite(address=place)
        assert invite.server_name == "fleet.test"
        with HandDevice(invite, "d0", new_secret()) as device:
            assert device.admitted
        first = shown(place, authority, "fleet.test")
        key.write_text("half a key")
        assert shown(place, authority, "fleet.test") == first
        issue(tmp_path, "other.test")
        assert shown(place, authority, "fleet.test") == first
        issue(tmp_path, "fleet.test")
        assert shown(place, authority, "fleet.test") != first


def test_a_certificate_that_cannot_serve_is_refused_at_the_start(tmp_path):
    certificate, key, authority = issue(tmp_path, "fleet.test")
    with pytest.raises(InputError, match=r"other\.test is not in .* names .*fleet\.test"):
        OwnCertificate(certificate, key, authority, Address("other.test", 443))
    with pytest.raises(InputError, match="is not the key of"):
        OwnCertificate(certificate, tmp_path / "authority.key", authority, None)
    with pytest.raises(InputError, match="is not a certificate"):
        OwnCertificate(key, key, authority, None)


def made_by_openssl(folder, key, extension="basicConstraints=CA:false"):
    """A certificate for fleet.test, its key, and the authority that signed it."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    OwnAuthority.kept_in(folder, [])
    command = f"""openssl req -x509 -newkey {key} -nodes -keyout key.pem -out certificate.pem
        -subj /CN=x -addext subjectAltName=DNS:fleet.test -addext {extension}
        -CA authority.pem -CAkey authority.key"""
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "certificate.pem", folder / "key.pem", folder / "authority.pem"


CURVE = "ec -pkeyopt ec_paramgen_curve:"


@pytest.mark.parametrize("key", ["rsa:2048", f"{CURVE}P-256", f"{CURVE}P-384"])
def test_each_kind_of_key_that_is_accepted_serves(tmp_path, key):
    identity = OwnCertificate(*made_by_openssl(tmp_path, key), None)
    with (
        hand_coordinator(lambda *_: iter(()), identity) as address,
        HandDevice(trusting(identity, address), "d0", new_secret()) as device,
    ):
        assert device.ending()[0] == grpc.StatusCode.OK


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ([f"{CURVE}P-521"], "is ECDSA on P-521, with which gRPC cannot serve"),
        ([f"{CURVE}secp256k1"], "is ECDSA on secp256k1"),
        (["ed448"], "is Ed448"),
        (["rsa:512"], "is RSA of 512 bits"),
        (["rsa-pss"], "gRPC cannot load it"),
        ([f"{CURVE}P-256", "extendedKeyUsage=clientAuth"], "unsupported certificate purpose"),
        (["rsa:2048", "keyUsage=keyEncipherment"], "key usage bit incorrect"),
    ],
)
def test_what_grpc_cannot_serve_is_refused_with_the_reason(tmp_path, how, reason):
    with pytest.raises(InputError, match=reason):
        OwnCertificate(*made_by_openssl(tmp_path, *how), None)


def test_an_ed25519_key_ends_the_command_before_it_listens(tmp_path):
    certificate, key, _ = made_by_openssl(tmp_path, "ed25519")
    words = ("--state", tmp_path / "state", "--devices", 1, "--listen", "127.0.0.1:0")
    done = fedmocha("coordinator", *words, "--certificate", certificate, "--key", key)
    assert_refused(done, 2, str(key), "is Ed25519", "P-256")


def test_the_authority_must_be_the_certificates_own_unless_devices_bring_it(tmp_path):
    certificate, key, _ = issue(tmp_path, "fleet.test")
    (tmp_path / "other").mkdir()
    with pytest.raises(InputError, match="not from the authority"):
        OwnCertificate(certificate, key, issue(tmp_path / "other", "fleet.test")[2], None)
    assert OwnCertificate(certificate, key, None, None).authorities == ()


def first_releases_authority():
    """Its key and certificate, with one extension only, as `authority.key` holds them."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=fleet")
    span = datetime(1970, 1, 1), datetime(9999, 12, 31, 23, 59, 59)
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, *span)
    certificate = draft.add_extension(x509.BasicConstraints(True, 0), True).sign(
        key, hashes.SHA256()
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    return key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain), certificate


def test_an_older_fleet_keeps_its_invites_and_gains_an_authority_that_is_strictly_valid(tmp_path):
    key, certificate = first_releases_authority()
    pem = certificate.public_bytes(serialization.Encoding.PEM)
    files = write_devices(tmp_path / "data", 1)
    with Fleet(tmp_path) as fleet:
        fleet.state.mkdir()
        (fleet.state / "authority.key").write_bytes(key + pem)
        published = fleet.state / "authority.pem"
        published.write_bytes(pem)
        fleet.coordinator("--devices", 1, *JOB)
        assert fleet.invite().authorities == (certificate.public_bytes(serialization.Encoding.DER),)
        fleet.agent(files[0])
        settle(fleet, files)
        assert (
            shown(fleet.operator.addresses[0], published, "localhost").issuer == certificate.subject
        )
    assert (fleet.state / "authority.key").read_bytes() == key + pem
    before = published.read_bytes()
    OwnAuthority.kept_in(fleet.state, [])
    assert published.read_bytes() == before
