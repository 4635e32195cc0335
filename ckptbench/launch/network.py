"""Sockets and addresses between hosts."""

import ipaddress
import os
import socket

import psutil

LOOPBACK = "127.0.0.1"
_GVISORS_BUILD = "#1 SMP Sun Jan 10 15:06:54 PST 2016"  # In every release.


def listen(port: int = 0, *, shared: bool) -> socket.socket:
    """Listen on loopback, or on every address if other hosts must reach the port."""
    if shared and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096
        )
    return socket.create_server(("" if shared else LOOPBACK, port), backlog=4096)


def keep_alive(connection: socket.socket) -> None:
    """Have the kernel notice within two minutes that the other host has vanished."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, 30),
        (socket.TCP_KEEPINTVL, 10),
        (socket.TCP_KEEPCNT, 6),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def plain(address: str) -> str:
    return address.removeprefix("::ffff:").partition("%")[0]


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def own_addresses() -> list[str]:
    """List the IPv4 addresses by which other hosts may reach this one."""
    held = (each for addresses in psutil.net_if_addrs().values() for each in addresses)
    ipv4 = (each.address for each in held if each.family == socket.AF_INET)
    return [address for address in ipv4 if not is_loopback(address)]


def own_address_towards(name: str) -> tuple[socket.AddressFamily, str]:
    """Find this host's address on the way to another host. It sends nothing."""
    family, kind, _, _, place = socket.getaddrinfo(name, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(place)
        return family, probe.getsockname()[0]


def interface_of(address: str) -> str | None:
    if is_loopback(address):
        return "lo"
    for interface, held in psutil.net_if_addrs().items():
        if any(plain(each.address) == address for each in held):
            return interface
    return None


def address_of(interface: str) -> tuple[socket.AddressFamily, str] | None:
    """Find an address by which other hosts may reach an interface."""
    for each in psutil.net_if_addrs().get(interface, ()):
        is_ip = each.family in (socket.AF_INET, socket.AF_INET6)
        if is_ip and not each.address.startswith("fe80:"):
            return each.family, each.address
    return None


def is_gvisor() -> bool:
    """Tell whether this is gVisor, which lists IPv4 and IPv6 addresses in a changing order."""
    return os.uname().version == _GVISORS_BUILD
