"""Many clients, random disconnects and a small KV cache: nothing may hang, leak or grow. Needs Linux."""

import asyncio
import json
import random
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any

from serving import Response, Server, arguments, fetch, metrics, request, serve

CONTEXT = 512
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


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


async def soak(server: Server, seconds: float, clients: int) -> None:
    async def greedy_text() -> Any:
        return json.loads(await fetch(server.url, "/v1/completions", GREEDY))["choices"]

    def open_files() -> int:
        return len(list(Path(f"/proc/{server.pid}/fd").iterdir()))

    files, before = open_files(), await greedy_text()
    outcomes: Counter[str] = Counter()
    until, delays, memory = time.monotonic() + seconds, [], []
    load = asyncio.gather(*(client(server.url, seed, until, outcomes) for seed in range(clients)))
    while not load.done():
        start = time.monotonic()
        await fetch(server.url, "/health")
        delays.append(time.monotonic() - start)
        memory.append(resident_mib(server.pid))
        await asyncio.sleep(0.25)
    await load
    after = await greedy_text()
    await asyncio.sleep(2)
    files_left, end = open_files(), await metrics(server.url)

    quarter = len(memory) // 4
    peaks = [max(memory[index * quarter : (index + 1) * quarter]) for index in range(4)]
    print(f"requests: {dict(outcomes)}")
    print(*(f"{name} {value:.0f}" for name, value in end.items() if name.endswith("_total")), sep=", ")
    print(f"/health: median {1000 * statistics.median(delays):.1f} ms, worst {1000 * max(delays):.0f} ms")
    print("peak resident MiB in each quarter:", *(f"{peak:.1f}" for peak in peaks))
    for name in ("requests_running", "requests_waiting", "kv_blocks_used", "requests_failed_total"):
        assert end[name] == 0, name
    assert files_left <= files, "connections were left open"
    assert outcomes["answered"] and outcomes["left"] and end["preemptions_total"], "the load was too light"
    assert after == before, "the same request got another reply"
    assert max(delays) < 1, "/health was slow"
    assert peaks[3] < peaks[1] * 1.05, "memory grew"


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--kv-memory", default="32M", help="it should hold only a few of the requests")
    args = parser.parse_args()
    with serve(
        args, "-c", str(CONTEXT), "--kv-memory", args.kv_memory, "-np", "32", "--queue", "24"
    ) as server:
        asyncio.run(soak(server, args.seconds, args.clients))
    print("passed")


if __name__ == "__main__":
    main()
