"""The command behaves under Python as its own binary does."""

import os
import signal
import subprocess
import sys

import celer
import pytest

from . import COMMAND, LLAMA, LONG_CONTEXT

GENERATE = [*COMMAND, "generate", "-m", LLAMA, "--backend", "cpu", "--threads", "1", "-p", "Hi"]
ENDLESS = [*GENERATE, "--ignore-eos", "--temp", "1", "--ctx-size", str(LONG_CONTEXT)]


def run(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)


def test_it_has_the_binarys_name_and_exit_statuses():
    assert run("--version").stdout == f"celer {celer.__version__}\n"
    assert "Usage: celer " in run("--help").stdout
    assert run("no-such-command").returncode == 2
    assert run("inspect", "-m", LLAMA / "nowhere").returncode == 1


@pytest.mark.skipif(sys.platform == "darwin", reason="APFS refuses such names")
def test_an_argument_need_not_be_utf8(tmp_path):
    link = os.fsencode(tmp_path) + b"/caf\xe9"
    os.symlink(LLAMA, link)
    assert "llama" in run("inspect", "-m", link).stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it(number):
    with subprocess.Popen(ENDLESS, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.read(1)
        child.send_signal(number)
        assert b"Traceback" not in child.communicate()[1]
    assert child.returncode == -number


def test_a_closed_pipe_is_no_failure():
    with subprocess.Popen(ENDLESS, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        child.stdout.read(1)
        child.stdout.close()
    assert child.returncode == 0


def test_it_does_not_import_numpy():
    script = "import sys, celer.__main__; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
