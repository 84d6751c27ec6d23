"""Waits for worker 0's DNS record without making the cluster's DNS remember that it was missing.

A look-up that comes too early is cached as a miss, for up to 30 s. CoreDNS caches each type of record
apart, and for any type it says whether the name exists. So we ask for a type that nobody has asked for.
"""

import contextlib
import time
from pathlib import Path

import dns.resolver

_PAUSE_SECONDS = 0.05
_ANSWER_SECONDS = 0.5
_PATIENCE_SECONDS = 15  # all that a server costs which denies a name for lack of the type
_UNASSIGNED_TYPES = range(4096, 32768)


def wait_for_record(host: str, *, resolv_conf: Path = Path("/etc/resolv.conf"), port: int = 53) -> None:
    """Only a hint: at any doubt it returns, and the ordinary look-up decides."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with contextlib.suppress(OSError, ValueError, IndexError, dns.exception.DNSException):
        resolver = dns.resolver.Resolver(str(resolv_conf))
        server, domain = str(resolver.nameservers[0]), str(resolver.search[0])  # that of the pod's namespace
        if dns.inet.is_address(host) or ".svc." not in domain:
            return
        while time.monotonic() < deadline and _is_denied(f"{host}.{domain}", server, port):
            time.sleep(_PAUSE_SECONDS)


def _is_denied(name: str, server: str, port: int) -> bool:
    # By the clock, so that workers who ask at one moment share an answer, and none gets an older one.
    record_type = _UNASSIGNED_TYPES[int(time.time() / _PAUSE_SECONDS) % len(_UNASSIGNED_TYPES)]
    question = dns.message.make_query(name, dns.rdatatype.RdataType.make(record_type))
    return dns.query.udp(question, server, _ANSWER_SECONDS, port).rcode() == dns.rcode.NXDOMAIN
