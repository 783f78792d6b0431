"""How long a short request waits behind a long prompt or a large n, and what it costs the long prompt."""

import asyncio
import random
import statistics
import time
from typing import Any

from serving import Server, arguments, fetch, metrics, request, serve

PATH = "/v1/completions"


def completion(prompt_tokens: int, reply_tokens: int, **fields: Any) -> dict[str, Any]:
    prompt = random.choices(range(5, 300), k=prompt_tokens)
    return {"prompt": prompt, "max_tokens": reply_tokens, "ignore_eos": True} | fields


async def timed(url: str, body: dict[str, Any]) -> float:
    start = time.monotonic()
    await fetch(url, PATH, body)
    return time.monotonic() - start


async def measure(server: Server, length: int) -> dict[str, float]:
    """Seconds, by what took them."""
    url = server.url
    times = {"short, alone": await timed(url, completion(30, 1))}
    times["long, alone"] = alone = await timed(url, completion(length, 1))
    for name, reply_tokens in [("one token", 1), ("a reply that streams throughout", 2000)]:
        long = asyncio.create_task(timed(url, completion(length, 1)))
        await asyncio.sleep(alone / 4)
        short = asyncio.create_task(timed(url, completion(30, reply_tokens)))
        times[f"long, beside {name}"] = await long
        if reply_tokens == 1:
            times["short, behind the long"] = await short
        short.cancel()
    async with request(url, PATH, completion(30, 2000, n=128)):
        while (await metrics(url))["requests_running"] < 64:
            await asyncio.sleep(0.01)
        times["short, behind n=128"] = await timed(url, completion(30, 1))
    await asyncio.sleep(1)
    return times


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--length", type=int, default=6000, help="tokens in the long prompt")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with serve(args) as server:
        runs = [asyncio.run(measure(server, args.length)) for _ in range(args.runs)]
    for name in runs[0]:
        print(f"{name}: {statistics.median(run[name] for run in runs):.3f} s")


if __name__ == "__main__":
    main()
