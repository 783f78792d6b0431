"""Runs workloads of many streaming clients, one after another on one server, and measures each.

A workload is written KIND:CLIENTS or KIND:CLIENTSxREQUESTS, such as plain:32x2. Its clients start together,
and each sends its requests in turn. Prompts are random ids, and the lengths of prompts and replies are drawn
evenly from a range. Workloads of one size have the same lengths, so each is compared with the last plain one
of its size. Nothing warms the server, so the first workload meets it as its first users would.

If the server's flags have any `--adapter NAME=DIR`, the clients take those adapters in turn.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

from load import Stream, stream
from serving import arguments, serve

PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["engineer", "designer", "manager"]},
    "active": {"type": "boolean"},
    "notes": {"type": "string", "maxLength": 200},
}
# The list is too long for any reply to finish, and its strings are bounded so that random weights leave them.
SCHEMA = {
    "type": "array",
    "minItems": 500,
    "items": {"type": "object", "properties": PERSON, "required": [*PERSON], "additionalProperties": False},
}
KINDS: dict[str, dict[str, Any]] = {
    "plain": {"temperature": 0},
    "penalties": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5},
    "logprobs": {"temperature": 0, "logprobs": 5},
    "schema": {
        "temperature": 1,
        "ignore_eos": False,
        "response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}},
    },
}
DEFAULT_WORKLOADS = "plain:32,plain:32,penalties:32,logprobs:32,schema:32,plain:32x2,plain:256"

# One Python process could not read every token of a large workload in time, so they share its clients.
CLIENTS_PER_PROCESS = 16
# How long the processes have to get ready, so that they all start together.
START_DELAY = 0.25


@dataclass(frozen=True)
class Size:
    clients: int
    requests: int


@dataclass(frozen=True)
class Workload:
    kind: str
    size: Size

    def __str__(self) -> str:
        return f"{self.kind}:{self.size.clients}x{self.size.requests}"


@dataclass
class Request:
    prompt: list[int]
    reply_tokens: int
    adapter: str | None


@dataclass
class Readings:
    """What one process saw."""

    streams: list[Stream]
    cpu_seconds: float


def parse_workloads(text: str) -> list[Workload]:
    workloads = []
    for item in text.split(","):
        match = re.fullmatch(r"(\w+):([1-9]\d*)(?:x([1-9]\d*))?", item)
        if not match or match[1] not in KINDS:
            raise argparse.ArgumentTypeError(f"{item} is not like plain:32x2, with a kind from {[*KINDS]}")
        workloads.append(Workload(match[1], Size(int(match[2]), int(match[3] or 1))))
    return workloads


def adapter_names(flags: list[str]) -> list[str | None]:
    values = [value for flag, value in itertools.pairwise(flags) if flag == "--adapter"]
    return [value.split("=")[0] for value in values if "=" in value]


def draw_requests(size: Size, args: argparse.Namespace) -> list[list[Request]]:
    """Each client's requests. The seed decides only their lengths, so no prompt is in the prefix cache."""
    lengths = random.Random(args.seed)

    def draw(adapter: str | None) -> Request:
        prompt_tokens, reply_tokens = (lengths.randint(args.shortest, args.longest) for _ in range(2))
        return Request(random.choices(range(args.vocab), k=prompt_tokens), reply_tokens, adapter)

    adapters = itertools.islice(itertools.cycle(adapter_names(args.flags) or [None]), size.clients)
    return [[draw(adapter) for _ in range(size.requests)] for adapter in adapters]


def run_clients(url: str, kind: str, clients: list[list[Request]], start: float) -> Readings:
    streams = []

    async def run_client(requests: list[Request]) -> None:
        for request in requests:
            fields = KINDS[kind] | ({"model": request.adapter} if request.adapter else {})
            streams.append(await stream(url, request.prompt, request.reply_tokens, fields))

    async def run_all() -> None:
        await asyncio.sleep(start - time.perf_counter())
        await asyncio.gather(*map(run_client, clients))

    cpu_before = time.process_time()
    asyncio.run(run_all())
    return Readings(streams, time.process_time() - cpu_before)


def measure(url: str, kind: str, clients: list[list[Request]]) -> dict[str, float]:
    shares = [clients[at : at + CLIENTS_PER_PROCESS] for at in range(0, len(clients), CLIENTS_PER_PROCESS)]
    with ProcessPoolExecutor(len(shares)) as processes:
        start = time.perf_counter() + START_DELAY
        futures = [processes.submit(run_clients, url, kind, share, start) for share in shares]
        readings = [future.result() for future in futures]
    streams = [each for reading in readings for each in reading.streams]
    elapsed = max(each.arrivals[-1] for each in streams) - min(each.started for each in streams)
    pauses = [later - earlier for each in streams for earlier, later in itertools.pairwise(each.arrivals)]
    return {
        "tok/s": sum(each.generated for each in streams) / elapsed,
        "seconds": elapsed,
        "first token ms": 1000 * statistics.median(each.first_token() for each in streams),
        "latest first ms": 1000 * max(each.first_token() for each in streams),
        "longest pause ms": 1000 * max(pauses, default=0),
        # Near 100, the figures would be those of this script and not of the server.
        "client CPU %": 100 * max(reading.cpu_seconds for reading in readings) / elapsed,
    }


def run_workloads(url: str, args: argparse.Namespace) -> None:
    rates = []
    for workload in args.workloads:
        figures = measure(url, workload.kind, draw_requests(workload.size, args))
        rates.append(figures["tok/s"])
        print(
            f"{workload!s:16}",
            ", ".join(f"{value:.1f} {name}" for name, value in figures.items()),
            flush=True,
        )
    print_shares(args.workloads, rates)


def print_shares(workloads: list[Workload], rates: list[float]) -> None:
    last_plain = {each.size: index for index, each in enumerate(workloads) if each.kind == "plain"}
    for index, workload in enumerate(workloads):
        baseline = last_plain.get(workload.size, index)
        if baseline != index:
            share = rates[index] / rates[baseline]
            print(
                f"Workload {index + 1}, {workload}, has {share:.1%} of the tok/s of workload {baseline + 1}."
            )


@contextlib.contextmanager
def own_server(args: argparse.Namespace) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as empty_folder:
        if args.cold:
            os.environ["CELER_CACHE_DIR"] = empty_folder
        started = time.perf_counter()
        with serve(args) as server:
            print(f"The server was ready in {time.perf_counter() - started:.1f} s.", flush=True)
            yield server.url


def main() -> None:
    parser = arguments(__doc__)
    kinds = ", ".join(KINDS)
    parser.add_argument("--workloads", type=parse_workloads, default=DEFAULT_WORKLOADS, help=f"of {kinds}")
    server = parser.add_mutually_exclusive_group()
    server.add_argument("--url", help="a server that is running")
    server.add_argument("--cold", action="store_true", help="start the server with an empty kernel cache")
    parser.add_argument("--shortest", type=int, default=500, help="the fewest tokens in a prompt or reply")
    parser.add_argument("--longest", type=int, default=1500, help="the most tokens in a prompt or reply")
    parser.add_argument("--vocab", type=int, default=32000, help="the prompts' ids are below this")
    parser.add_argument("--seed", type=int, default=0, help="decides the lengths")
    args = parser.parse_args()
    with contextlib.nullcontext(args.url) if args.url else own_server(args) as url:
        run_workloads(url, args)


if __name__ == "__main__":
    main()
