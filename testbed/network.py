"""A private network: one bridge, in a namespace of its own, with no route out."""

import threading

from testbed.namespaces import Namespaces

INTERFACE = "eth0"
ADDRESSES = [f"192.0.2.{number}" for number in range(1, 255)]  # reserved for documentation, so never a real host
_NOBODY = "02:00:00:00:ff:ff"


def host_name(address: str) -> str:
    return f"node-{_number(address)}"


def hosts_file() -> str:
    return "127.0.0.1 localhost\n" + "".join(f"{address} {host_name(address)}\n" for address in ADDRESSES)


class Network:
    def __init__(self) -> None:
        self._switch = Namespaces(["--net"])
        self._switch.ip("link add name bridge0 address 02:00:00:00:ff:00 type bridge", "link set bridge0 up")
        self._unused = iter(ADDRESSES)
        self._lock = threading.Lock()

    def fresh_address(self) -> str:
        with self._lock:
            address = next(self._unused, None)
        if address is None:
            raise RuntimeError(f"this cluster has used all of its {len(ADDRESSES)} addresses: start a new one")
        return address

    def connect(self, machine: Namespaces, address: str) -> None:
        port = _port(address)
        self._switch.ip(
            f"link add name {port} type veth peer name {INTERFACE} address {_mac(address)} netns {machine.pid}",
            f"link set {port} master bridge0 up",
        )
        machine.ip(
            "link set lo up",
            f"link set {INTERFACE} addrgenmode none",
            f"address add {address}/24 dev {INTERFACE}",
            f"link set {INTERFACE} up",
            # A failed ARP lookup would tell peers "no route to host" within seconds. A cloud tells them nothing.
            *(_neighbour(peer, _mac(peer)) for peer in ADDRESSES if peer != address),
        )

    def unplug(self, address: str) -> None:
        """The port leaves the bridge but keeps its carrier, so neither side sees an error."""
        self._switch.ip(f"link set {_port(address)} nomaster")

    def plug(self, address: str) -> None:
        self._switch.ip(f"link set {_port(address)} master bridge0")

    def close(self) -> None:
        self._switch.close()


def drop_traffic(machine: Namespaces, to: str) -> None:
    machine.ip(_neighbour(to, _NOBODY))


def deliver_traffic(machine: Namespaces, to: str) -> None:
    machine.ip(_neighbour(to, _mac(to)))


def _neighbour(address: str, mac: str) -> str:
    return f"neighbour replace {address} lladdr {mac} dev {INTERFACE} nud permanent"


def _number(address: str) -> int:
    return int(address.rpartition(".")[2])


def _mac(address: str) -> str:
    return f"02:00:00:00:00:{_number(address):02x}"


def _port(address: str) -> str:
    return f"port{_number(address)}"
