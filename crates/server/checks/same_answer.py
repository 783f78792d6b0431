"""Checks that a request gets the same reply, with the same log-probabilities, when it is sent again.

Each request is sent twice to an idle server, so that its prompt is in the prefix cache the second time. With
--crowd, all are then sent at once, both cached and not, which needs a GPU server to be --deterministic. The
digest of the replies lets two servers be compared, such as one that speculates and one that does not.
"""

import argparse
import asyncio
import hashlib
import json
import random
import sys
from typing import Any

from serving import arguments, fetch, metrics, serve

# They lie on both sides of a KV block's 32 tokens and of a step's 2,048.
LENGTHS = [1, 5, 20, 32, 33, 40, 64, 100, 129, 515, 1000, 2500]
# The last of a prompt's tokens repeat its first, so that prompt lookup has drafts to offer.
ECHO_TOKENS = 4

Body = dict[str, Any]


def draw_requests(tokens: int) -> list[Body]:
    """Greedy and seeded requests in turn. Every third prompt starts with the one before it."""
    generator = random.Random(0)
    bodies: list[Body] = []
    prompt: list[int] = []
    for index, length in enumerate(LENGTHS):
        shared = prompt if index % 3 == 2 else []
        prompt = shared + generator.choices(range(10, 300), k=length - len(shared))
        prompt = (prompt[:-ECHO_TOKENS] + prompt[:ECHO_TOKENS])[:length]
        sampling = {"temperature": 0.8, "seed": index} if index % 2 else {"temperature": 0}
        bodies.append({"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "logprobs": 1} | sampling)
    return bodies


async def reply(url: str, body: Body) -> str:
    return json.dumps(json.loads(await fetch(url, "/v1/completions", body))["choices"])


def report(name: str, expected: list[str], found: list[str]) -> bool:
    differing = [length for length, one, other in zip(LENGTHS, expected, found, strict=True) if one != other]
    print(f"{name}: {len(differing)} of {len(LENGTHS)} differ", *differing)
    return not differing


async def check(url: str, args: argparse.Namespace) -> bool:
    bodies = draw_requests(args.tokens)
    first = [await reply(url, body) for body in bodies]
    passed = report("repeated alone", first, [await reply(url, body) for body in bodies])
    if args.crowd:
        variants: list[Body] = [{}, {"cache_prompt": False}] * args.crowd
        rounds = [asyncio.gather(*(reply(url, body | variant) for body in bodies)) for variant in variants]
        for variant, replies in zip(variants, await asyncio.gather(*rounds), strict=True):
            passed &= report(f"in a crowd, {'not ' if variant else ''}cached", first, replies)
    totals = {
        name: value for name, value in (await metrics(url)).items() if "cached" in name or "draft" in name
    }
    print("digest", hashlib.sha256("".join(first).encode()).hexdigest()[:16], totals)
    return passed


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tokens", type=int, default=64, help="tokens in each reply")
    parser.add_argument(
        "--crowd", type=int, default=0, metavar="N", help="send N pairs of each request at once"
    )
    args = parser.parse_args()
    with serve(args) as server:
        passed = asyncio.run(check(server.url, args))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
