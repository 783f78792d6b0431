"""Measures the throughput of streaming clients, and the time to first token with a repeated prefix."""

import argparse
import asyncio
import json
import random
import statistics
import time
from dataclasses import dataclass
from typing import Any

from serving import arguments, request, serve


@dataclass
class Stream:
    started: float
    # When each event came. There is one for each token, and a few to end with.
    arrivals: list[float]
    generated: int
    cached: int

    def first_token(self) -> float:
        return self.arrivals[0] - self.started


def prompt(length: int) -> list[int]:
    """Ids that every vocabulary has, and that no cache has seen."""
    return random.choices(range(10, 300), k=length)


async def stream(url: str, ids: list[int], tokens: int, fields: dict[str, Any]) -> Stream:
    body = {"prompt": ids, "max_tokens": tokens, "ignore_eos": True} | fields
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started, chunks = time.perf_counter(), []
    async with request(url, "/v1/completions", body) as response:
        assert await response.status() == 200, await response.text()
        async for chunk in response.chunks():
            chunks.append((time.perf_counter(), chunk))
    last_chunk = next(chunk for _, chunk in reversed(chunks) if b"data: {" in chunk)
    last_event = json.loads([line for line in last_chunk.splitlines() if line.startswith(b"data: {")][-1][6:])
    usage = last_event.get("usage")
    assert usage and usage["completion_tokens"] == tokens, last_event
    arrivals = [at for at, chunk in chunks for _ in range(chunk.count(b"data: {"))]
    return Stream(started, arrivals[:tokens], tokens, usage["prompt_tokens_details"]["cached_tokens"])


async def throughput(url: str, args: argparse.Namespace) -> dict[str, float]:
    clients = [stream(url, prompt(args.pp), args.tg, {"temperature": args.temp}) for _ in range(args.clients)]
    streams = await asyncio.gather(*clients)
    elapsed = max(each.arrivals[-1] for each in streams) - min(each.started for each in streams)
    figures = {"total tok/s": sum(each.generated for each in streams) / elapsed}
    # While every client is decoding, which is what `celer bench --batch` times.
    start, end = max(each.arrivals[0] for each in streams), min(each.arrivals[-1] for each in streams)
    tokens = sum(start < at <= end for each in streams for at in each.arrivals)
    figures["decode tok/s"] = tokens / (end - start) if end > start else float("nan")
    figures["first token ms"] = 1000 * statistics.median(each.first_token() for each in streams)
    return figures


async def repeated_prefix(url: str, args: argparse.Namespace) -> dict[str, float]:
    prefix = prompt(args.prefix)
    cold, warm = [await stream(url, prefix + prompt(16), 1, {"temperature": 0}) for _ in range(2)]
    return {
        "cold prefix ms": 1000 * cold.first_token(),
        "repeated prefix ms": 1000 * warm.first_token(),
        "cached tokens": warm.cached,
        "cold / repeated": cold.first_token() / warm.first_token(),
    }


async def measure(urls: list[str], args: argparse.Namespace) -> None:
    runs: dict[str, list[dict[str, float]]] = {url: [] for url in urls}
    for url in urls:
        fields = {"temperature": args.temp}
        await asyncio.gather(*(stream(url, prompt(16), 4, fields) for _ in range(max(args.clients, 1))))
    for _ in range(args.runs):
        for url in urls:
            figures = await throughput(url, args) if args.clients else {}
            runs[url].append(figures | (await repeated_prefix(url, args) if args.prefix else {}))
    for url, results in runs.items():
        print(f"{url}: {args.clients} clients, pp{args.pp}/tg{args.tg}; median, then each run")
        for name in results[0]:
            values = [result[name] for result in results]
            print(f"  {name:20}{statistics.median(values):10.1f}  ", *(f"{value:.1f}" for value in values))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--url", action="append", help="a server that is running; several take turns")
    parser.add_argument("--clients", type=int, default=8, help="0 leaves throughput out")
    parser.add_argument("--pp", type=int, default=128, help="tokens in each prompt")
    parser.add_argument("--tg", type=int, default=128, help="tokens in each reply")
    parser.add_argument("--temp", type=float, default=0)
    parser.add_argument("--prefix", type=int, default=2000, help="tokens to repeat; 0 leaves that out")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    if args.url:
        asyncio.run(measure(args.url, args))
    else:
        with serve(args) as server:
            asyncio.run(measure([server.url], args))


if __name__ == "__main__":
    main()
