"""Where to dial a coordinator, given where it listens."""

import socket

import psutil

from fedmocha.protos.address import Address

_MOST_ADDRESSES = 8


def from_this_machine(listen: Address) -> Address:
    if listen.is_wildcard:
        return Address("127.0.0.1", listen.port)
    return listen


def from_elsewhere(listen: Address) -> tuple[Address, ...]:
    """A wildcard stands for every network that the machine is on. Devices try them all."""
    if not listen.is_wildcard:
        return (listen,)
    up = {name for name, each in psutil.net_if_stats().items() if "up" in each.flags or each.isup}
    found = [
        Address(each.address, listen.port)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if name in up and each.family == socket.AF_INET
    ]
    outward = tuple(address for address in found if not address.is_loopback)
    return outward[:_MOST_ADDRESSES] or (from_this_machine(listen),)
