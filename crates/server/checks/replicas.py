"""Two servers behind vllm-router: a conversation returns to its cache, and a replica may die or drain."""

import argparse
import asyncio
import contextlib
import json
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from serving import Server, arguments, fetch, metrics, request, serve

# As docs/deployment.md gives them.
ROUTER_FLAGS = ["--policy", "cache_aware", "--cb-failure-threshold", "2", "--cb-timeout-duration-secs", "10"]
ROUTER_FLAGS += ["--health-check-interval-secs", "5", "--worker-startup-check-interval", "1"]
CHAT, RESPONSES, COMPLETIONS = "/v1/chat/completions", "/v1/responses", "/v1/completions"
WORDS = ["river", "stone", "lamp", "north", "bread", "cloud", "horse", "glass", "paper", "storm"]
BLOCK_TOKENS = 32
LONG_REPLY = 300
PATIENCE = 600


@dataclass
class Cluster:
    url: str
    replicas: list[Server]

    async def each(self, name: str) -> list[float]:
        return [(await metrics(replica.url))[name] for replica in self.replicas]

    async def wait_for_running(self, count: int) -> list[float]:
        while sum(running := await self.each("requests_running")) != count:
            await asyncio.sleep(0.01)
        return running


def free_ports() -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        return [str(each.getsockname()[1]) for each in (one, two)]


@contextlib.contextmanager
def cluster(args: argparse.Namespace) -> Iterator[Cluster]:
    with serve(args, "--threads", "1") as first, serve(args, "--threads", "1") as second:
        port, metrics_port = free_ports()
        command = [args.router, "--worker-urls", first.url, second.url, *ROUTER_FLAGS, "--log-level", "error"]
        command += ["--host", "127.0.0.1", "--port", port]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
        url = f"http://127.0.0.1:{port}"
        with subprocess.Popen(command) as router:
            try:
                while not is_ready(url):
                    assert router.poll() is None, "the router did not start"
                    time.sleep(0.1)
                yield Cluster(url, [first, second])
            finally:
                router.kill()


def is_ready(url: str) -> bool:
    try:
        return bool(asyncio.run(fetch(url, "/readiness")))
    except ConnectionError:
        return False


class Conversation:
    """No two start alike."""

    def __init__(self, path: str = CHAT) -> None:
        self.path = path
        self.turns = [{"role": "system", "content": " ".join(random.choices(WORDS, k=100))}]

    def next_request(self, tokens: int, **more: Any) -> dict[str, Any]:
        self.turns.append({"role": "user", "content": " ".join(random.choices(WORDS, k=20))})
        bodies: dict[str, dict[str, Any]] = {
            CHAT: {"messages": self.turns, "max_tokens": tokens},
            RESPONSES: {"input": self.turns, "max_output_tokens": tokens},
            COMPLETIONS: {"prompt": "\n".join(turn["content"] for turn in self.turns), "max_tokens": tokens},
        }
        return bodies[self.path] | {"model": "any", "ignore_eos": True} | more

    async def talk(self, url: str, tokens: int = 4) -> tuple[int, int]:
        """Takes a turn, and gives the length of its prompt and of the part that was cached."""
        usage = json.loads(await fetch(url, self.path, self.next_request(tokens)))["usage"]
        self.turns.append({"role": "assistant", "content": "Go on."})
        kind = "input" if self.path == RESPONSES else "prompt"
        assert usage["total_tokens"] == usage[f"{kind}_tokens"] + tokens, usage
        return usage[f"{kind}_tokens"], usage[f"{kind}_tokens_details"]["cached_tokens"]

    async def stream(self, url: str) -> bool:
        """Takes a long turn, and says whether all of it came."""
        async with request(url, self.path, self.next_request(LONG_REPLY, stream=True)) as response:
            assert await response.status() == 200
            try:
                text = await response.text()
            except (ValueError, EOFError, ConnectionError):
                return False
        return '"finish_reason":"length"' in text and text.endswith("data: [DONE]\n\n")


async def spread(site: Cluster, path: str) -> list[Conversation]:
    """A conversation on each replica, in their order. A new one goes to the replica with less to do."""
    first, second = Conversation(path), Conversation(path)
    await first.talk(site.url)
    async with request(site.url, path, first.next_request(10_000, stream=True)) as response:
        assert await response.status() == 200
        running = await site.wait_for_running(1)
        await second.talk(site.url)
    # The router passes a hang-up on.
    await site.wait_for_running(0)
    return [first, second] if running[0] else [second, first]


async def conversations_return(site: Cluster) -> None:
    for path in (CHAT, RESPONSES, COMPLETIONS):
        conversations = await spread(site, path)
        earlier = [100, 100]
        for home in (0, 1, 1, 0, 0, 1, 0, 1):
            before = await site.each("prompt_tokens_total")
            length, cached = await conversations[home].talk(site.url)
            after = await site.each("prompt_tokens_total")
            assert after[home] - before[home] == length, f"{path}: a turn went to the other replica"
            # The template's opening of the reply is not part of the history.
            assert cached > earlier[home] - BLOCK_TOKENS - 8, (path, cached, earlier)
            earlier[home] = length
        print(f"{path}: 8 of 8 turns went home; the last took {cached} of {length} tokens from the cache")


async def one_replica_goes(ending: signal.Signals, site: Cluster) -> None:
    leaving, staying = await spread(site, CHAT)
    streams = [asyncio.create_task(each.stream(site.url)) for each in (leaving, staying)]
    assert await site.wait_for_running(2) == [1, 1]
    whole = asyncio.create_task(leaving.talk(site.url, LONG_REPLY))
    assert await site.wait_for_running(3) == [2, 1]

    process = site.replicas[0].process
    process.send_signal(ending)
    later = [leaving, staying, *(Conversation() for _ in range(6))]
    await asyncio.gather(*(each.talk(site.url) for each in later))
    # The router sends a request again if none of its reply has gone out.
    await whole
    finished, drains = await asyncio.gather(*streams), ending == signal.SIGTERM
    assert finished == [drains, True], finished
    assert await asyncio.to_thread(process.wait) == (0 if drains else -ending)
    await leaving.talk(site.url)
    print(
        f"{ending.name}: lost {finished.count(False)} of 3 running requests, and 0 of {len(later) + 1} later"
    )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--router", default="vllm-router", help="the router's command")
    args = parser.parse_args()
    checks: list[Callable[[Cluster], Coroutine[Any, Any, None]]] = [conversations_return]
    checks += [partial(one_replica_goes, ending) for ending in (signal.SIGKILL, signal.SIGTERM)]
    for check in checks:
        with cluster(args) as site:
            asyncio.run(asyncio.wait_for(check(site), PATIENCE))
    print("passed")


if __name__ == "__main__":
    main()
