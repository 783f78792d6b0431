"""Ten times the input may cost no more than ten times the CPU time and memory, within a margin. Needs Linux.

The default model is a tiny one with a sliding window, so that the model's own work is linear too.
"""

import argparse
import asyncio
import json
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving import Server, arguments, fetch, serve

TINY = Path(__file__).parents[3] / "testdata/oracle/tiny/mistral"
CONTEXT = 1 << 18
SCALE, MARGIN = 10, 1.5
MEMORY_CAP, SECONDS_CAP = 4 << 30, 300
# Less than this is lost in the allocator's own steps.
MEMORY_FLOOR_MIB = 2
CHAT, COUNT = "/v1/chat/completions", "/v1/responses/input_tokens"
SENTENCE = "The river runs north past the old mill, café and <|im_end|> sign. "

Json = dict[str, Any]


def text(size: int) -> str:
    return (SENTENCE * (size // len(SENTENCE) + 1))[:size]


def asking(content: str, tokens: int = 1) -> Json:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": tokens}


def streaming(tokens: int, opening: str = "") -> Json:
    sampling = {"temperature": 1, "seed": 1, "repetition_penalty": 1.1, "frequency_penalty": 0.1}
    return (
        asking(opening + text(200), tokens)
        | sampling
        | {"stream": True, "ignore_eos": True, "stop": ["never said"]}
    )


def functions(count: int) -> list[Json]:
    fields = {"path": {"type": "string", "description": text(60)}, "limit": {"type": "integer", "minimum": 1}}
    schema = {"type": "object", "properties": fields, "required": ["path"]}
    return [
        {"name": f"tool_{index}", "description": text(120), "parameters": schema} for index in range(count)
    ]


def tool_choice(count: int) -> Json:
    tools = [{"type": "function", "function": function} for function in functions(count)]
    return asking("Go.", 32) | {"tools": tools, "tool_choice": "required"}


def conversation(count: int) -> Json:
    call = {"id": "a", "function": {"name": "read", "arguments": '{"path": "a.txt"}'}}
    turns = [
        {"role": "user", "content": text(200)},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": text(400)},
        {"role": "assistant", "content": text(200)},
    ]
    return {"messages": turns * (count // len(turns)), "max_tokens": 1}


def calls(count: int) -> Json:
    """One turn of many calls, which are answered last to first."""
    made = [
        {"type": "function_call", "call_id": str(n), "name": "read", "arguments": "{}"} for n in range(count)
    ]
    results = [{"type": "function_call_output", "call_id": str(n), "output": "Done."} for n in range(count)]
    return {"input": made + results[::-1]}


@dataclass
class Case:
    name: str
    usual: int
    path: str
    bodies: Callable[[int], list[Json]]


CASES = [
    Case("prompt bytes", 8000, CHAT, lambda size: [asking(text(size))]),
    Case("reply tokens", 500, CHAT, lambda size: [streaming(size)]),
    Case("messages", 40, CHAT, lambda size: [conversation(size)]),
    Case("tools, with a forced call", 20, CHAT, lambda size: [tool_choice(size)]),
    Case("clients", 32, CHAT, lambda size: [streaming(32, str(client)) for client in range(size)]),
    # Up to the limits of a request. The model does not run, so its cost hides nothing.
    Case("counted: prompt bytes", 700_000, COUNT, lambda size: [{"input": text(size)}]),
    Case(
        "counted: messages",
        1000,
        COUNT,
        lambda size: [{"input": [{"role": "user", "content": text(200)}] * size}],
    ),
    Case("counted: calls in a turn", 500, COUNT, lambda size: [calls(size)]),
    Case(
        "counted: tools",
        100,
        COUNT,
        lambda size: [{"input": "Go.", "tools": [{"type": "function"} | tool for tool in functions(size)]}],
    ),
]


def cpu_seconds(pid: int) -> float:
    """Of all the process's threads, from the clock that `clock_getcpuclockid` would name."""
    return time.clock_gettime(~pid << 3 | 2)


def memory_mib(pid: int, field: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


async def measure(server: Server, case: Case, size: int) -> tuple[float, float]:
    """The least CPU time of three rounds, and the most memory that the first adds to a warm server's."""

    async def send(bodies: list[Json]) -> float:
        start = cpu_seconds(server.pid)
        await asyncio.gather(
            *(fetch(server.url, case.path, body | {"cache_prompt": False}) for body in bodies)
        )
        return cpu_seconds(server.pid) - start

    await send(case.bodies(4))
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")
    before, bodies = memory_mib(server.pid, "VmRSS"), case.bodies(size)
    seconds = [await send(bodies)]
    added = memory_mib(server.pid, "VmHWM") - before
    return min(seconds + [await send(bodies) for _ in range(2)]), added


def run(args: argparse.Namespace, case: Case, size: int) -> tuple[float, float]:
    # A second thread would count the time that it spins.
    with serve(args, "--backend", "cpu", "--threads", "1", "-c", str(CONTEXT)) as server:
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        return asyncio.run(asyncio.wait_for(measure(server, case, size), SECONDS_CAP))


def main() -> None:
    parser = arguments(__doc__)
    parser.set_defaults(model=None)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    args = parser.parse_args()
    rows, failed = [], []
    with tempfile.TemporaryDirectory() as scratch:
        if not args.model:
            args.model = shutil.copytree(TINY, f"{scratch}/model")
            config = json.loads((TINY / "config.json").read_text()) | {"max_position_embeddings": CONTEXT}
            Path(args.model, "config.json").write_text(json.dumps(config))
        for case in (case for case in CASES if args.only in case.name):
            (seconds, memory), (more_seconds, more_memory) = (
                run(args, case, case.usual * n) for n in (1, SCALE)
            )
            rows.append(
                f"{case.name:26} {case.usual:7} {1000 * seconds:8.1f} {1000 * more_seconds:8.1f} "
                f"{more_seconds / seconds:6.1f} {memory:7.1f} {more_memory:7.1f}"
            )
            if max(more_seconds / seconds, more_memory / max(memory, MEMORY_FLOOR_MIB)) > SCALE * MARGIN:
                failed.append(case.name)
    print(
        f"{'':26} {'usual':>7} {'CPU ms':>8} {'at 10x':>8} {'ratio':>6} {'MiB':>7} {'at 10x':>7}",
        *rows,
        sep="\n",
    )
    if failed or not rows:
        sys.exit(
            f"cost grew faster than the work: {', '.join(failed)}" if failed else "no case has that name"
        )
    print("passed")


if __name__ == "__main__":
    main()
