"""The wait for worker 0's record, against a server that caches misses by name and type, as CoreDNS does."""

import socketserver
import threading

import pytest

from mnist_supervisor.peers import dns_wait

NAME = b"\x07run-0-0\x03run\x04team\x03svc\x07cluster\x05local\x00"
POD = "search team.svc.cluster.local svc.cluster.local\nnameserver 127.0.0.1\noptions ndots:5\n"
EXISTS, FAILS, MISSING = 0, 2, 3


class Dns(socketserver.UDPServer):
    def __init__(self, codes):
        super().__init__(("127.0.0.1", 0), None)
        self.codes, self.cache, self.questions = iter(codes), {}, []

    def finish_request(self, request, client):
        query, link = request
        self.questions.append(question := (query[12:-4], int.from_bytes(query[-4:-2])))
        if question not in self.cache:
            self.cache[question] = next(self.codes, MISSING)
        link.sendto(query[:2] + bytes([0x81, self.cache[question]]) + query[4:], client)


@pytest.fixture
def wait(tmp_path, monkeypatch):
    monkeypatch.setattr(dns_wait, "_ANSWER_SECONDS", 60)

    def questions_asked(codes, host="run-0-0.run", resolv_conf=POD):
        (path := tmp_path / "resolv.conf").write_text(resolv_conf)
        with Dns(codes) as dns:
            threading.Thread(target=dns.serve_forever, args=(0.01,)).start()
            try:
                dns_wait.wait_for_record(host, resolv_conf=path, port=dns.server_address[1])
            finally:
                dns.shutdown()
        return dns.questions

    return questions_asked


def test_record_is_seen_at_once_and_no_miss_is_cached_for_its_address(wait):
    names, types = zip(*wait([MISSING, MISSING, MISSING, EXISTS]), strict=True)
    assert names == (NAME,) * 4
    assert not {1, 28} & set(types)  # A and AAAA


def test_server_that_fails_is_left_to_the_ordinary_look_up(wait):
    assert len(wait([FAILS])) == 1


def test_wait_ends_if_the_name_is_always_denied(wait, monkeypatch):
    monkeypatch.setattr(dns_wait, "_PATIENCE_SECONDS", 0.2)
    assert 1 <= len(wait([])) <= 5


@pytest.mark.parametrize(
    "options", [{"host": "127.0.0.1"}, {"resolv_conf": "search home.test\nnameserver 127.0.0.1\n"}]
)
def test_nothing_is_asked_for_an_address_or_outside_a_cluster(wait, options):
    assert wait([], **options) == []
