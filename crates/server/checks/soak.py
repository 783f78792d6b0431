"""Many clients, random disconnects and a small KV cache: nothing may hang, leak or grow. Needs Linux.

Then as many clients send the costliest legal requests and stall at random, under a cap on memory.
"""

import asyncio
import json
import multiprocessing
import random
import statistics
import time
import urllib.request
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from costly import costly_requests
from serving import Response, Server, arguments, fetch, metrics, request, serve

CONTEXT = 512
REQUEST_MIB = 1024
HEALTH_SECONDS = 0.1
WORDS = ["river", "stone", "社区", "lamp", "why", "é", "🙂", "north", "<|im_end|>", "\n"]
OPENINGS = ["", "You are terse. " * 18, "You like rivers. " * 40]
SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}}
# What the end of each route's reply holds, streamed or not.
ENDINGS = {
    "/v1/chat/completions": '"finish_reason":"',
    "/v1/completions": '"finish_reason":"',
    "/v1/responses": '"total_tokens"',
    "/v1/messages": '"stop_reason":"',
    "/completion": '"stop":true',
}
GREEDY = {"prompt": OPENINGS[1] + "Count: 1, 2,", "temperature": 0, "max_tokens": 24}


def draw_request(rng: random.Random) -> tuple[str, dict[str, Any], bool]:
    """A route, a body, and whether that is a bad one."""
    path, tokens = rng.choice(list(ENDINGS)), rng.choice([1, 8, 30, 120])
    text = rng.choice(OPENINGS) + " ".join(rng.choices(WORDS, k=rng.randint(1, 20)))
    is_too_long, is_invalid = rng.random() < 0.03, rng.random() < 0.03
    text += " word" * CONTEXT * is_too_long
    body: dict[str, Any] = {"messages": [{"role": "user", "content": text}], "input": text}
    body |= {"max_tokens": tokens, "max_output_tokens": tokens, "stream": rng.random() < 0.7}
    if path in ("/v1/completions", "/completion"):
        body["prompt"] = text
    extras: list[dict[str, Any]] = [{}, {"n": 2}, {"stop": ["the"]}, {"ignore_eos": True}]
    body |= rng.choice([*extras, {"json_schema": SCHEMA}, {"repetition_penalty": 1.1}])
    body["temperature"] = -1 if is_invalid else rng.choice([0, 0.8])
    return path, body, is_too_long or is_invalid


async def read_answer(response: Response, path: str, is_bad: bool) -> str:
    status, text = await response.status(), await response.text()
    if status == 200 and not is_bad:
        assert ENDINGS[path] in text and '"error":{' not in text, text
        return "answered"
    if status == 200 and path == "/v1/responses":
        assert "event: response.failed" in text and "context_length_exceeded" in text, text
        return "refused in its stream"
    assert status in ((400, 429) if is_bad else (429,)) and json.loads(text)["error"]["message"], text
    return f"refused with {status}"


async def client(url: str, seed: int, until: float, outcomes: Counter[str]) -> None:
    rng = random.Random(seed)
    while time.monotonic() < until:
        path, body, is_bad = draw_request(rng)
        leaves = rng.random() < 0.3
        patience = 10 ** rng.uniform(-3, 1.5) if leaves else 600
        async with request(url, path, body) as response:
            try:
                outcome = await asyncio.wait_for(read_answer(response, path, is_bad), patience)
            except TimeoutError:
                assert leaves, "a request was never answered"
                outcome = "left"
        outcomes[outcome] += 1
        if outcome.endswith("429"):
            await asyncio.sleep(rng.uniform(1, 3))


async def costly_client(
    url: str, seed: int, until: float, requests: dict[str, tuple[str, bytes]], outcomes: Counter[str]
) -> None:
    rng = random.Random(seed)
    while time.monotonic() < until:
        path, body = rng.choice(list(requests.values()))
        manner = rng.choices(["reads", "leaves", "never reads", "never ends its body"], [6, 2, 1, 1])[0]
        async with request(url, path, body, withheld=manner == "never ends its body") as response:
            if manner == "reads":
                status, text = await response.status(), await response.text()
                assert status in (200, 400, 413, 429), text
                assert status == 200 or json.loads(text)["error"]["message"], text
                manner = f"got a {status}"
            else:
                await asyncio.sleep(rng.uniform(0, 1 if manner == "leaves" else 10))
        outcomes[manner] += 1
        await asyncio.sleep(rng.uniform(0, 3))


def resident_mib(pid: int, field: str = "VmRSS") -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def health_delays(url: str, seconds: float) -> list[float]:
    """It runs in a process of its own, so that the clients' work is not counted."""
    until, delays = time.monotonic() + seconds, []
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while (start := time.monotonic()) < until:
        opener.open(f"{url}/health").close()
        delays.append(time.monotonic() - start)
        time.sleep(0.05)
    return delays


async def under_load(server: Server, load: asyncio.Future[Any], seconds: float) -> list[float]:
    """Checks that the server answers throughout and then holds nothing, and gives samples of its memory."""
    memory = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        probe = pool.submit(health_delays, server.url, seconds)
        while not load.done():
            memory.append(resident_mib(server.pid))
            await asyncio.sleep(0.25)
        await load
        delays = probe.result()
    await asyncio.sleep(2)
    end = await metrics(server.url)
    print(f"/health: median {1000 * statistics.median(delays):.1f} ms, worst {1000 * max(delays):.0f} ms")
    for name in (
        "requests_running",
        "requests_waiting",
        "kv_blocks_used",
        "request_memory_bytes",
        "requests_failed_total",
    ):
        assert end[name] == 0, name
    assert max(delays) < HEALTH_SECONDS, "/health was slow"
    return memory


async def soak(server: Server, seconds: float, clients: int) -> None:
    async def greedy_text() -> Any:
        return json.loads(await fetch(server.url, "/v1/completions", GREEDY))["choices"]

    def open_files() -> int:
        return len(list(Path(f"/proc/{server.pid}/fd").iterdir()))

    files, before = open_files(), await greedy_text()
    outcomes: Counter[str] = Counter()
    until = time.monotonic() + seconds
    load = asyncio.gather(*(client(server.url, seed, until, outcomes) for seed in range(clients)))
    memory = await under_load(server, load, seconds)
    await asyncio.sleep(1)
    files_left, end = open_files(), await metrics(server.url)

    quarter = len(memory) // 4
    peaks = [max(memory[index * quarter : (index + 1) * quarter]) for index in range(4)]
    print(f"requests: {dict(outcomes)}")
    print(*(f"{name} {value:.0f}" for name, value in end.items() if name.endswith("_total")), sep=", ")
    print("peak resident MiB in each quarter:", *(f"{peak:.1f}" for peak in peaks))
    assert files_left <= files, "connections were left open"
    assert outcomes["answered"] and outcomes["left"] and end["preemptions_total"], "the load was too light"
    assert await greedy_text() == before, "the same request got another reply"
    assert peaks[3] < peaks[1] * 1.05, "memory grew"


async def strain(server: Server, seconds: float, clients: int) -> None:
    requests, idle = costly_requests(), resident_mib(server.pid)
    outcomes: Counter[str] = Counter()
    until = time.monotonic() + seconds
    load = asyncio.gather(
        *(costly_client(server.url, seed, until, requests, outcomes) for seed in range(clients))
    )
    await under_load(server, load, seconds)
    added = resident_mib(server.pid, "VmHWM") - idle
    print(f"costly requests: {dict(outcomes)}")
    print(f"peak resident MiB: {idle:.0f} when idle, and {added:.0f} more under load")
    assert outcomes["got a 200"] and outcomes["got a 429"], "the load was too light"
    assert added < REQUEST_MIB, "requests took more than their budget"


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--kv-memory", default="32M", help="it should hold only a few of the requests")
    parser.add_argument("--data-mib", type=int, default=3800, help="the server's `ulimit -d`")
    args = parser.parse_args()
    small = ["-c", str(CONTEXT), "--kv-memory", args.kv_memory, "-np", "32", "--queue", "24"]
    with serve(args, *small, data_mib=args.data_mib) as server:
        asyncio.run(soak(server, args.seconds / 2, args.clients))
    with serve(args, "--kv-memory", args.kv_memory, data_mib=args.data_mib) as server:
        asyncio.run(strain(server, args.seconds / 2, args.clients))
    print("passed")


if __name__ == "__main__":
    main()
