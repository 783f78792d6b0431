"""Drives the real Codex, Claude Code and opencode through a task, against a scripted checkpoint.

Each reads a file, edits it, gets an image from a tool, and then fills the context until it has to shorten its
history. A proxy on loopback notes every request. The programs come from npm, and run in a home folder of
their own with their telemetry and updates off.
"""

import argparse
import base64
import contextlib
import http.client
import json
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import scripted
from scripted import Call
from serving import arguments, serve

PACKAGES = ["@openai/codex@0.177.3", "@anthropic-ai/claude-code@2.1.358", "opencode-ai@1.19.5"]
TASK = "Mend the note."
# The new text holds a tag of the model's own syntax, and starts with white space.
OLD_LINE, NEW_LINE = "old words", "  <parameter>new</parameter> words"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
MIN_CACHED = 0.9
PATIENCE = 300


@dataclass
class Agent:
    """`calls` are those that read, edit and look, and then two that fill the context."""

    context: int
    calls: Callable[[Path], list[Call]]
    # Writes the program's settings into its home, and gives its command line and its variables.
    setup: Callable[[Path, str], tuple[list[str], dict[str, str]]]
    # Whether it meets the server's limit, and what it prints in the end.
    overflows: bool = True
    last_words: str = scripted.LAST_WORDS


def codex_calls(work: Path) -> list[Call]:
    patch = f"*** Begin Patch\n*** Update File: note.txt\n@@\n-{OLD_LINE}\n+{NEW_LINE}\n*** End Patch"
    return [
        Call("exec_command", {"cmd": "cat note.txt"}),
        Call("exec_command", {"cmd": f"apply_patch <<'END'\n{patch}\nEND"}),
        Call("view_image", {"path": str(work / "pixel.png")}),
        *(Call("exec_command", {"cmd": f"cat {name}.txt"}) for name in "ab"),
    ]


def codex_setup(window: int, home: Path, url: str) -> tuple[list[str], dict[str, str]]:
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""\
model = "any"
model_provider = "celer"
web_search = "disabled"
model_context_window = {window}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.celer]
name = "celer"
base_url = "{url}/v1"
wire_api = "responses"
""")
    return ["codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"], {}


def claude_calls(work: Path) -> list[Call]:
    note = str(work / "note.txt")
    return [
        Call("Read", {"file_path": note}),
        Call("Edit", {"file_path": note, "old_string": OLD_LINE, "new_string": NEW_LINE}),
        Call("Read", {"file_path": str(work / "pixel.png")}),
        *(Call("Bash", {"command": f"cat {name}.txt"}) for name in "ab"),
    ]


def claude_setup(_: Path, url: str) -> tuple[list[str], dict[str, str]]:
    variables = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return ["claude", "--allowedTools", "Bash(cat *)", "--permission-mode", "acceptEdits", "-p"], variables


def opencode_calls(work: Path) -> list[Call]:
    note = str(work / "note.txt")
    return [
        Call("read", {"filePath": note}),
        Call("edit", {"filePath": note, "oldString": OLD_LINE, "newString": NEW_LINE}),
        Call("read", {"filePath": str(work / "pixel.png")}),
        *(Call("bash", {"command": f"cat {name}.txt", "description": "Reads."}) for name in "ab"),
    ]


def opencode_setup(home: Path, url: str) -> tuple[list[str], dict[str, str]]:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {"any": {}},
    }
    config = {"model": "celer/any", "provider": {"celer": provider}, "autoupdate": False, "share": "disabled"}
    (home / ".config/opencode").mkdir(parents=True)
    (home / ".config/opencode/opencode.json").write_text(json.dumps(config))
    switches = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]
    return ["opencode", "run", "--pure"], {f"OPENCODE_DISABLE_{name}": "1" for name in switches}


AGENTS = {
    # Codex shortens its history ahead of the window that it is told of. At the server's, it ends the turn.
    "codex": Agent(42_000, codex_calls, partial(codex_setup, 42_000), overflows=False),
    "codex-overflow": Agent(42_000, codex_calls, partial(codex_setup, 99_000), last_words="ran out of room"),
    "claude": Agent(48_000, claude_calls, claude_setup),
    "opencode": Agent(32_000, opencode_calls, opencode_setup),
}


@dataclass
class Exchange:
    request: dict[str, Any]
    status: int
    response: str

    def count(self, name: str) -> int:
        return int(([0, *re.findall(rf'"{name}":(\d+)', self.response)])[-1])

    @property
    def cached(self) -> int:
        return self.count("cached_tokens") + self.count("cache_read_input_tokens")

    @property
    def prompt(self) -> int:
        return (
            self.count("prompt_tokens") + self.count("input_tokens") + self.count("cache_read_input_tokens")
        )

    @property
    def overflowed(self) -> bool:
        return "prompt is too long" in self.response


@dataclass
class Proxy:
    url: str
    exchanges: list[Exchange] = field(default_factory=list)


@contextlib.contextmanager
def recording(url: str) -> Iterator[Proxy]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            with contextlib.closing(
                http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)
            ) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                response = server.getresponse()
                self.send_response(response.status)
                self.send_header("content-type", response.headers["content-type"])
                self.end_headers()
                lines = []
                for line in response:
                    lines.append(line)
                    with contextlib.suppress(ConnectionError):
                        self.wfile.write(line)
            text = b"".join(lines).decode()
            proxy.exchanges.append(Exchange(json.loads(body), response.status, text))

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        proxy = Proxy(f"http://127.0.0.1:{listener.server_port}")
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield proxy
        listener.shutdown()


def check(name: str, agent: Agent, args: argparse.Namespace, folder: Path) -> None:
    home, work = folder / "home", folder / "work"
    home.mkdir()
    work.mkdir()
    (work / "note.txt").write_text(f"first line\n{OLD_LINE}\nlast line\n")
    (work / "pixel.png").write_bytes(base64.b64decode(PIXEL))
    for letter in "ab":
        (work / f"{letter}.txt").write_text(f"{letter} line of filler\n" * 100)
    args.model = str(folder / "model")
    scripted.write(Path(args.model), agent.calls(work))

    with (
        serve(args, "--backend", "cpu", "--ctx-size", str(agent.context)) as server,
        recording(server.url) as proxy,
    ):
        command, variables = agent.setup(home, proxy.url)
        programs = args.programs.resolve() / "node_modules/.bin"
        environment = {"HOME": str(home), "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"} | variables
        done = subprocess.run(
            [*command, TASK],
            cwd=work,
            env=environment,
            input="",
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
    if args.requests:
        saved = json.dumps([vars(exchange) for exchange in proxy.exchanges])
        args.requests.with_suffix(f".{name}.json").write_text(saved)
    assert (work / "note.txt").read_text() == f"first line\n{NEW_LINE}\nlast line\n", done.stderr[-2000:]
    assert agent.last_words in done.stdout + done.stderr, done.stderr[-2000:]
    print(f"{name}: {verdict(agent, proxy.exchanges)}")


def verdict(agent: Agent, exchanges: list[Exchange]) -> str:
    refused = [
        exchange.response for exchange in exchanges if exchange.status != 200 and not exchange.overflowed
    ]
    assert not refused, refused
    assert any(exchange.overflowed for exchange in exchanges) == agent.overflows
    # A request with no tools is on the side, such as one for a title.
    with_tools = (exchange for exchange in exchanges if exchange.request.get("tools"))
    steps = list(takewhile(lambda exchange: "Remark" in exchange.response, with_tools))
    assert len(steps) >= 5, len(steps)
    assert "first line" in json.dumps(steps[1].request), "the file was not read"
    assert re.search(f"{PIXEL[:40]}|Image read", json.dumps(steps[3].request)), "no image came"
    least = min(step.cached / step.prompt for step in steps[1:])
    assert least >= MIN_CACHED, [(step.cached, step.prompt) for step in steps]
    sizes = f"{len(steps)} steps from {steps[0].prompt:,} to {steps[-1].prompt:,} tokens"
    return f"{sizes}, at least {least:.1%} of each from the cache after the first; then {agent.last_words!r}"


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument(
        "--programs", type=Path, default=Path("target/agents"), help="where npm installs them"
    )
    parser.add_argument("--only", choices=AGENTS)
    parser.add_argument(
        "--requests", type=Path, help="saves each agent's requests and replies beside this path"
    )
    args = parser.parse_args()
    subprocess.run(["npm", "install", "--silent", "--prefix", args.programs, *PACKAGES], check=True)
    for name in [args.only] if args.only else AGENTS:
        with tempfile.TemporaryDirectory() as folder:
            check(name, AGENTS[name], args, Path(folder).resolve())


if __name__ == "__main__":
    main()
