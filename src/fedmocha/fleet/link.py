"""Puts a slow wire between a container and its network.

    eth0 -- bridge -- outer ~~~~ inner, which takes over eth0's addresses and routes

Each direction leaves through one end of the wire, and is shaped there by `tc`. With netem the wire
is a veth pair. Without it, the ends are two taps limited by tbf, and a relay delays their frames.
"""

import json
import os
import struct
import subprocess
from dataclasses import dataclass
from typing import Any

from fedmocha.core.errors import FedmochaError
from fedmocha.fleet.relay import Relay

# The sender sees nothing amiss while the bridge is down, as in a real outage.
CUT = ("ip", "link", "set", "dev", "bridge", "down")
MEND = ("ip", "link", "set", "dev", "bridge", "up")
SHOW = ("ip", "-json", "link", "show", "dev", "bridge")

_TUNSETIFF = 0x400454CA
_TAP_WITHOUT_HEADER = 0x1002
_ETHERNET_HEADER = 14
_LEAST_IPV6_MTU = 1280
_FAMILIES = {"inet": "-4", "inet6": "-6"}


@dataclass(frozen=True)
class Shaping:
    down_kbit: float
    up_kbit: float
    round_trip_ms: float
    loss: float = 0.0
    mtu: int = 1500

    def __str__(self) -> str:
        return (
            f"{self.down_kbit:g} kbit/s down, {self.up_kbit:g} up, "
            f"{self.round_trip_ms:g} ms round trip, {self.loss * 100:g}% loss"
        )


def shape(link: Shaping) -> Relay | None:
    """Shape this network namespace. Returns the relay to run, where the kernel lacks netem."""
    (eth0,) = json.loads(_run("ip -json address show eth0"))
    mtu = min(link.mtu, eth0["mtu"])
    addresses = [each for each in eth0["addr_info"] if each["scope"] == "global"]
    if mtu < _LEAST_IPV6_MTU:
        # Such a link cannot carry IPv6, and is widened only if the network has nothing else.
        if ipv4 := [each for each in addresses if each["family"] == "inet"]:
            addresses = ipv4
        else:
            mtu = _LEAST_IPV6_MTU
    relay = None
    if _has_netem():
        _run("ip link add inner type veth peer name outer")
    else:
        relay = Relay(_tap("inner"), _tap("outer"), link.round_trip_ms / 2000, link.loss)
    for end, kbit in (("inner", link.up_kbit), ("outer", link.down_kbit)):
        qdisc = _tbf(kbit, mtu) if relay else _netem(kbit, mtu, link)
        _run(f"tc qdisc add dev {end} root {qdisc}")
    _splice(eth0["address"], addresses, mtu)
    return relay


def is_cut(shown: str) -> bool:
    """Whether the link is cut, given the output of `SHOW`."""
    return "UP" not in json.loads(shown)[0]["flags"]


def _has_netem() -> bool:
    try:
        _run("tc qdisc add dev eth0 root netem")
    except FedmochaError:
        return False
    _run("tc qdisc delete dev eth0 root")
    return True


def _netem(kbit: float, mtu: int, link: Shaping) -> str:
    # The queue also holds the packets in flight.
    packets = 1000 + int(kbit * link.round_trip_ms / 8 / mtu)
    return (
        f"netem limit {packets} rate {kbit}kbit "
        f"delay {link.round_trip_ms / 2}ms loss {link.loss * 100:f}%"
    )


def _tbf(kbit: float, mtu: int) -> str:
    # A burst passes unthrottled, so it is as small as will keep up the rate.
    bytes_per_ms = kbit / 8
    burst = int(max(mtu + 2 * _ETHERNET_HEADER, 4 * bytes_per_ms))
    return f"tbf rate {kbit}kbit burst {burst} limit {int(max(2**17, 250 * bytes_per_ms))}"


def _tap(name: str) -> int:
    import fcntl  # Linux alone runs this, but any system may import `Shaping`.

    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return tap


def _splice(hardware_address: str, addresses: list[dict[str, Any]], mtu: int) -> None:
    gateways = [
        route["gateway"]
        for family in {_FAMILIES[each["family"]] for each in addresses}
        for route in json.loads(_run(f"ip {family} -json route show default dev eth0"))
    ]
    # Neighbours keep the hardware address that Docker gave out; eth0 takes the one left spare.
    (inner,) = json.loads(_run("ip -json link show inner"))
    _run("ip address flush dev eth0")
    _run("ip link add name bridge up type bridge")
    _run(f"ip link set eth0 address {inner['address']} master bridge")
    _run("ip link set outer master bridge up")
    _run(f"ip link set inner address {hardware_address} mtu {mtu} up")
    for address in addresses:
        # Docker has seen to it that there is no duplicate, and looking for one takes seconds.
        at_once = "nodad" if address["family"] == "inet6" else ""
        _run(f"ip address add {address['local']}/{address['prefixlen']} dev inner {at_once}")
    for gateway in gateways:
        _run(f"ip route replace default via {gateway} dev inner")


def _run(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode != 0:
        raise FedmochaError(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout
