"""The Python module and its command, on the tiny reference checkpoints."""

import subprocess
import sys
from pathlib import Path

ORACLE = Path(__file__).parents[3] / "testdata/oracle"
LLAMA = ORACLE / "tiny/llama"
CPU = {"backend": "cpu", "threads": 1}

# A reply with these options would outlast any test, in a model with this context.
ENDLESS = {"ignore_eos": True, "temperature": 5, "seed": 1}
LONG_CONTEXT = 1 << 18

COMMAND = [sys.executable, "-m", "celer"]


def run_script(text):
    """Runs a program that has `model`, which is loaded with a long context."""
    load = f"import celer\nmodel = celer.load({str(LLAMA)!r}, ctx_size={LONG_CONTEXT}, **{CPU})\n"
    quiet = "import logging\nlogging.disable(logging.WARNING)\n"
    return subprocess.run([sys.executable, "-c", quiet + load + text], capture_output=True, text=True)
