"""Waits for worker 0's DNS record without making the cluster's DNS remember that it was missing.

A look-up that comes too early is cached as a miss, for up to 30 s. CoreDNS caches each type of record
apart, and for any type it says whether the name exists. So we ask for a type that nobody has asked for.
"""

import ipaddress
import time
from pathlib import Path

_PAUSE_SECONDS = 0.05
_ANSWER_SECONDS = 0.5
_PATIENCE_SECONDS = 15  # all that a server costs which denies a name for lack of the type
_UNASSIGNED_TYPES = range(4096, 32768)


def wait_for_record(host: str, *, resolv_conf: Path = Path("/etc/resolv.conf"), port: int = 53) -> None:
    """Only a hint: at any doubt it returns, and the ordinary look-up decides."""
    if _is_address(host) or not (cluster_dns := _cluster_dns(resolv_conf)):
        return
    server, domain = cluster_dns
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline and _is_denied(f"{host}.{domain}", server, port):
        time.sleep(_PAUSE_SECONDS)


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _cluster_dns(resolv_conf: Path) -> tuple[str, str] | None:
    """The server, and the domain of the pod's namespace."""
    try:
        lines = [line.split() for line in resolv_conf.read_text(errors="replace").splitlines()]
    except OSError:
        return None
    first = {words[0]: words[1] for words in reversed(lines) if len(words) > 1}
    server, domain = first.get("nameserver", ""), first.get("search", "")
    return (server, domain) if _is_address(server) and ".svc." in domain else None


def _is_denied(name: str, server: str, port: int) -> bool:
    # By the clock, so that workers who ask at one moment share an answer, and none gets an older one.
    record_type = _UNASSIGNED_TYPES[int(time.time() / _PAUSE_SECONDS) % len(_UNASSIGNED_TYPES)]
    import dns.exception  # only in a pod, and while the ranks import torch
    import dns.message
    import dns.query

    try:
        question = dns.message.make_query(name, dns.rdatatype.RdataType.make(record_type))
        answer = dns.query.udp(question, server, _ANSWER_SECONDS, port)
    except (OSError, ValueError, dns.exception.DNSException):
        return False
    return answer.rcode() == dns.rcode.NXDOMAIN
