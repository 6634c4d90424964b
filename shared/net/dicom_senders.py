"""The allowlist of systems that may open a DICOM association."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from re import fullmatch

from shared.core.patterns import AE_TITLE


@dataclass(frozen=True)
class Sender:
    """A calling AE title, and the network from which it may connect."""

    ae_title: str
    network: IPv4Network | IPv6Network

    def has_address(self, address: str) -> bool:
        """Return whether the IP address `address` is in the sender's network."""
        parsed = ip_address(address)
        return ((isinstance(parsed, IPv6Address) and parsed.ipv4_mapped) or parsed) in self.network


def parse_senders(text: str) -> list[Sender]:
    """Parse comma-separated `AE_TITLE@ADDRESS` entries, or raise `ValueError`. An address may be a CIDR."""
    senders = []
    for entry in filter(None, map(str.strip, text.split(","))):
        ae_title, _, address = entry.rpartition("@")
        try:
            network = ip_network(address)
        except ValueError:
            network = None
        if network is None or not fullmatch(AE_TITLE, ae_title):
            raise ValueError(f"expected an entry such as MR1@192.0.2.7 or TPS@192.0.2.0/28, got {entry!r}")
        senders.append(Sender(ae_title, network))
    return senders
