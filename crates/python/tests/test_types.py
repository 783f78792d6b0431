"""The type annotations say what the module does."""

import subprocess
import sys

import celer
import pytest

from . import LLAMA


def test_the_stub_matches_the_native_half(tmp_path):
    subprocess.run([sys.executable, "-m", "mypy.stubtest", "celer._native"], cwd=tmp_path, check=True)


def test_the_declared_options_are_those_that_are_read(llama):
    for declared, call, argument in [
        (celer.LoadOptions, celer.load, LLAMA),
        (celer.ReplyOptions, llama.chat, "Hi"),
    ]:
        with pytest.raises(TypeError) as caught:
            call(argument, unknown=1)
        assert (
            set(str(caught.value).partition("the options are: ")[2].split(", ")) == declared.__optional_keys__
        )
