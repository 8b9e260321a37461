"""Past each limit on what a peer can make a node hold comes a refusal, and those who behave are still served."""

import asyncio
import contextlib
import logging
import socket
import sys
from pathlib import Path

import pytest

from neargpu.api import actions, records
from neargpu.broker import accept
from neargpu.discovery.interfaces import Network
from neargpu.discovery.mdns import Mdns
from neargpu.protocol import limits
from neargpu.protocol.codec import encode
from neargpu.protocol.frames import CALLS, CHUNK, PING, pack
from neargpu.protocol.lease import Define, Open
from neargpu.protocol.version import VERSIONS
from neargpu.sizes import format_size
from neargpu.store.identity import load_identity
from neargpu.store.loans import read_loans, record_loan
from neargpu.store.running import BoundedLog
from testbed.fuzz.parsers import announcing
from testbed.machine import until
from testbed.wire import open_lease, reason_for_ending, stranger, websocket_request
from testbed.workers import worker_of

many_loopbacks = pytest.mark.skipif(sys.platform == "darwin", reason="macOS has one loopback address")


def is_closed(connection):
    connection.setblocking(False)
    try:
        return connection.recv(1) == b""
    except OSError as error:
        return not isinstance(error, BlockingIOError)


@many_loopbacks
def test_idle_connections_are_bounded_and_keep_no_borrower_out(pair):
    den, laptop = pair
    port = den.ask(actions.GetStatus()).port
    with contextlib.ExitStack() as stack:

        def connect(host, count):
            where = ("127.0.0.1", port), 20, (f"127.0.0.{host}", 0)
            return [stack.enter_context(socket.create_connection(*where)) for _ in range(count)]

        flood = connect(2, limits.MAX_PER_ADDRESS + 5)
        until(lambda: all(map(is_closed, flood[:5])), limits.ARRIVAL_S / 2)
        assert not is_closed(flood[-1])
        for host in range(3, 8):
            flood += connect(host, limits.MAX_PER_ADDRESS)
        with laptop.borrow() as gpu:
            assert gpu.xp.ones(2).sum() == 2
        assert sum(not is_closed(each) for each in flood) <= limits.MAX_ARRIVALS


@pytest.mark.calm
def test_a_connection_that_never_asks_for_anything_is_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(accept, "ARRIVAL_S", 0.3)

    def wait(port):
        with socket.create_connection(("127.0.0.1", port), 20) as mute, stranger(port) as slow:
            slow.sendall(b"GET /probe HTTP/1.1\r\n")
            with contextlib.suppress(ConnectionError):
                return mute.recv(1) + slow.recv(1)
        return b""

    async def serve():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(
                accept.Acceptor(load_identity(tmp_path).tls, asyncio.Protocol).serve(listener)
            )
            assert await asyncio.to_thread(wait, listener.getsockname()[1]) == b""
            serving.cancel()

    asyncio.run(serve())


@many_loopbacks
@pytest.mark.calm
def test_one_machine_cannot_take_every_probe_connection(pair):
    den, laptop = pair
    port = den.ask(actions.GetStatus()).port
    with contextlib.ExitStack() as stack:

        def status(source):
            connection = stack.enter_context(stranger(port, source))
            connection.sendall(websocket_request("/probe"))
            return int(connection.recv(4096).split()[1])

        assert [status("127.0.0.2") for _ in range(limits.MAX_PER_ADDRESS + 1)][-2:] == [101, 503]
        assert status("127.0.0.3") == 101
        for _ in range(limits.MAX_PER_ADDRESS):
            status("127.0.0.1")
        laptop.stop()
        status("127.0.0.1")
        laptop.start()
        until(lambda: "too many connections" in (laptop.peer(den.name).problem or ""))


def test_a_frame_a_template_or_a_window_too_large_ends_that_lease_with_the_reason(laptop):
    def reason(*frames, frozen=False):
        connection, _ = open_lease(laptop, Open(VERSIONS, []))
        if frozen:
            worker_of(laptop.lender).suspend()
        with connection:
            connection.sendall(pack(PING) + b"".join(frames))
            return str(reason_for_ending(connection))

    def define(slot, *args):
        return pack(CALLS, 1, payload=encode([Define(slot, "arrays", "add", list(args), {}, None, [])]))

    assert f"{limits.MAX_PAYLOAD + 1} bytes" in reason(pack(CHUNK, 1, payload=bytes(limits.MAX_PAYLOAD + 1)))
    assert "template is too large" in reason(define(0, "x" * limits.MAX_TEMPLATE_BYTES))
    assert f"<= {limits.MAX_TEMPLATES - 1}" in reason(define(limits.MAX_TEMPLATES))
    chunks = (pack(CHUNK, number, payload=bytes(limits.MAX_PAYLOAD)) for number in range(1, 100))
    assert "more than its window" in reason(*chunks, frozen=True)


def test_announced_peers_are_bounded(isolated):
    async def listen():
        mdns = Mdns(Network([]), lambda: None)
        running = asyncio.create_task(mdns.run())
        with socket.socket(type=socket.SOCK_DGRAM) as multicast:
            multicast.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton("127.0.0.1"))
            number = 0
            while number < limits.MAX_ANNOUNCEMENTS + 150 or len(mdns.heard) < limits.MAX_ANNOUNCEMENTS:
                multicast.sendto(announcing(f"{(number := number + 1):08x}", 1), ("224.0.0.251", 5353))
                await asyncio.sleep(0.002)
                assert number < 2000
        running.cancel()
        return len(mdns.heard)

    assert asyncio.run(listen()) == limits.MAX_ANNOUNCEMENTS


def test_the_logs_are_bounded_and_keep_the_latest(tmp_path):
    with (tmp_path / "node.log").open("w") as stream:
        for number in range(60):
            BoundedLog(stream).emit(logging.makeLogRecord({"msg": f"{number:100000}"}))
            record_loan(tmp_path, records.Loan(str(number), "a", "b", "cpu", "CPU", 0, outcome=" " * 100_000))
    assert all(file.stat().st_size < limits.MAX_LOG_BYTES + 200_000 for file in tmp_path.iterdir())
    assert (tmp_path / "node.log").read_text().endswith(" 59\n")
    assert [loan.lease for loan in read_loans(tmp_path)][:21] == [str(number) for number in range(59, 38, -1)]


def test_the_manual_gives_each_limit_on_what_a_peer_can_make_us_hold():
    rows = (Path(__file__).parents[2] / "docs" / "security.md").read_text().splitlines()
    for name, value in vars(limits).items():
        if name.startswith(("MAX_", "WORKER_HOST", "WINDOW_", "PAIRING_ATTEMPTS", "ARRIVAL_")):
            (row,) = [row for row in rows if f"`{name}`" in row]
            assert f"{value:,.0f}" in row or format_size(value) in row, row
