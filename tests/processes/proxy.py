"""Passes connections to an address and port on to the same port on loopback."""

import asyncio
import contextlib
import sys

ADDRESS, PORT = sys.argv[1], int(sys.argv[2])


async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError), contextlib.closing(sink):
        while data := await source.read(1 << 16):
            sink.write(data)
            await sink.drain()


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError), contextlib.closing(writer):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", PORT)
        await asyncio.gather(copy(reader, inner_writer), copy(inner_reader, writer))


async def main() -> None:
    server = await asyncio.start_server(serve, ADDRESS, PORT)
    await server.serve_forever()


asyncio.run(main())
