"""What the listener knows of a caller."""

import asyncio
from contextlib import closing

from aiohttp import web

from neargpu.broker.listener import _host_of


def test_a_callers_address_is_still_known_when_its_connection_has_closed():
    async def main():
        host = asyncio.get_running_loop().create_future()

        async def handle(request):
            request.transport.abort()
            await asyncio.sleep(0)
            host.set_result((request.transport, _host_of(request)))
            return web.Response()

        async with await asyncio.get_running_loop().create_server(web.Server(handle), "127.0.0.1", 0) as server:
            _, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            with closing(writer):
                writer.write(b"GET / HTTP/1.1\r\nHost: den\r\n\r\n")
                return await host

    assert asyncio.run(main()) == (None, "127.0.0.1")
