"""What the checks share: a server of their own, and a streaming client from the standard library."""

import argparse
import asyncio
import contextlib
import json
import re
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--celer", default="target/release/celer", help="the binary")
    parser.add_argument("-m", "--model", default=SMOLLM2)
    parser.add_argument("flags", nargs="*", help="more flags for celer serve, after --")
    return parser


@dataclass
class Server:
    url: str
    process: subprocess.Popen[str]

    @property
    def pid(self) -> int:
        return self.process.pid


@contextlib.contextmanager
def serve(args: argparse.Namespace, *flags: str, data_mib: int | None = None) -> Iterator[Server]:
    """Runs celer serve on a free loopback port. Unless it is waited for, it must stop cleanly on SIGTERM."""
    command = [args.celer, "serve", "-m", args.model, "--port", "0", *flags, *args.flags]
    if data_mib:
        command = ["sh", "-c", f'ulimit -d {data_mib << 10} && exec "$@"', "sh", *command]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if "listening on " in line:
                    break
            else:
                sys.exit("the server did not start")
            # A line for each request would bury what a check prints.
            others = (line for line in process.stderr if " total_ms=" not in line)
            threading.Thread(target=sys.stderr.writelines, args=[others], daemon=True).start()
            yield Server(line.split()[-1], process)
            if process.returncode is None:
                process.terminate()
                assert process.wait(timeout=60) == 0
        finally:
            process.kill()


@dataclass
class Response:
    reader: asyncio.StreamReader
    headers: bytes = b""

    async def status(self) -> int:
        self.headers = (await self.reader.readuntil(b"\r\n\r\n")).lower()
        return int(self.headers.split()[1])

    async def chunks(self) -> AsyncIterator[bytes]:
        """The body as it arrives. One that is cut off raises an error."""
        if b"transfer-encoding: chunked" not in self.headers:
            yield await self.reader.readexactly(int(self.headers.split(b"content-length:")[1].split()[0]))
            return
        while size := int(await self.reader.readline(), 16):
            yield (await self.reader.readexactly(size + 2))[:-2]

    async def text(self) -> str:
        return b"".join([chunk async for chunk in self.chunks()]).decode()


@contextlib.asynccontextmanager
async def request(
    url: str, path: str, body: dict[str, Any] | bytes | None = None, withheld: int = 0
) -> AsyncIterator[Response]:
    """Sends a request, less `withheld` bytes, on a connection of its own. Leaving the block hangs up."""
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    data = json.dumps(body).encode() if isinstance(body, dict) else body or b""
    method = "GET" if body is None else "POST"
    head = f"{method} {path} HTTP/1.1\r\nhost: {address.netloc}\r\ncontent-type: application/json\r\n"
    writer.write(f"{head}content-length: {len(data) + withheld}\r\n\r\n".encode() + data)
    try:
        yield Response(reader)
    finally:
        writer.transport.abort()


async def fetch(url: str, path: str, body: dict[str, Any] | None = None) -> str:
    async with request(url, path, body) as response:
        status, text = await response.status(), await response.text()
    assert status == 200, text
    return text


async def metrics(url: str) -> dict[str, float]:
    """Each metric, summed over its labels."""
    totals = defaultdict[str, float](float)
    for name, value in re.findall(r"^celer_(\w+).* (\S+)$", await fetch(url, "/metrics"), re.MULTILINE):
        totals[name] += float(value)
    return totals
