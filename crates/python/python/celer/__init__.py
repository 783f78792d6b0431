"""Runs open-weight language models on GPUs and CPUs.

import celer

model = celer.load("HuggingFaceTB/SmolLM2-360M-Instruct")
print(model.chat("Why is the sky blue?").text)
"""

import os as _os
import sys as _sys

from celer import _native
from celer._errors import BatchError, LoadError
from celer._model import Model, load
from celer._options import LoadOptions, Message, Prompt, ReplyOptions
from celer._results import Delta, Ranked, Reply, ToolCall, Usage
from celer._stream import Stream

__all__ = [
    "BatchError",
    "Delta",
    "LoadError",
    "LoadOptions",
    "Message",
    "Model",
    "Prompt",
    "Ranked",
    "Reply",
    "ReplyOptions",
    "Stream",
    "ToolCall",
    "Usage",
    "__version__",
    "load",
]

__version__: str = _native.__version__

_native.set_python_path([path for path in _sys.path if isinstance(path, str) and _os.path.isabs(path)])
