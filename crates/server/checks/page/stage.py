"""What the tests share: the checkpoints, a server that has them all, and the browsers."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scripted import TINY
from serving import Server, serve

from . import script
from .browser import BROWSERS
from .relay import relay_to
from .tab import Tab

ORACLE = TINY.parents[1]
SEEING = ORACLE / "vision/gemma3"
EMBEDDER = ORACLE / "pooled/bert"
CRAMPED_CONTEXT = 256


class Stage:
    def __init__(self, celer: str, browser: str, folder: Path, stack: contextlib.ExitStack) -> None:
        self.celer, self.browser, self.folder, self.stack = celer, browser, folder, stack
        self.drivers: dict[bool, Any] = {}
        script.write(folder / "roomy", 1 << 16)
        script.write(folder / "cramped", CRAMPED_CONTEXT)
        others = [word for model in [folder / "cramped", SEEING, EMBEDDER] for word in ["-m", str(model)]]
        self.server = stack.enter_context(self.serve(*others))

    def serve(self, *flags: str) -> contextlib.AbstractContextManager[Server]:
        """Starts a server whose first model is the roomy one."""
        args = argparse.Namespace(celer=self.celer, model=str(self.folder / "roomy"), flags=[])
        return serve(args, "--backend", "cpu", "--threads", "1", *flags)

    @contextlib.contextmanager
    def visit(self, is_phone: bool) -> Iterator[Tab]:
        """A tab with an empty storage, in which the test opens the page."""
        if is_phone not in self.drivers:
            self.drivers[is_phone] = self.stack.enter_context(BROWSERS[self.browser](is_phone))
        with relay_to(self.server.url) as relay:
            yield Tab(self.drivers[is_phone], relay, self.serve)
