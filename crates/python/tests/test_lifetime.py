"""Interrupting, abandoning and closing work, and the process around it."""

import logging
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import celer
import pytest

from . import CPU, ENDLESS, LLAMA, ORACLE, run_script


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def interrupt(call):
    """The timer's thread can run only if the call releases the GIL."""
    timer = threading.Timer(0.1, press_ctrl_c)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            call()
    finally:
        timer.cancel()


def assert_is_free(model):
    assert model.chat("Hi", max_tokens=2).usage.completion_tokens == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.chat("Hi", **ENDLESS),
        lambda model: model.stream("Hi", **ENDLESS).reply(),
        lambda model: model.generate(["Hi"] * 3, **ENDLESS),
        lambda model: model.generate(["Hi"] * 100_000, **ENDLESS),
    ],
)
def test_ctrl_c_cancels_replies(one_at_a_time, call):
    interrupt(lambda: call(one_at_a_time))
    assert_is_free(one_at_a_time)


def test_ctrl_c_cancels_embedding(embedder):
    interrupt(lambda: embedder.embed(["word " * 20] * 500_000, truncate=True))
    assert embedder.embed("word").any()


def test_ctrl_c_interrupts_a_hub_that_does_not_answer(monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.getsockname()[1]}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        interrupt(lambda: celer.load("owner/name"))


def test_leaving_a_stream_cancels_it(one_at_a_time):
    for _ in one_at_a_time.stream("Hi", **ENDLESS):
        break
    with one_at_a_time.stream("Hi", **ENDLESS) as stream:
        next(stream)
    assert_is_free(one_at_a_time)
    assert list(stream) == []
    with pytest.raises(ValueError, match="stopped"):
        stream.reply()


def test_closing_a_model_ends_its_work_with_an_error(one_at_a_time):
    stream = one_at_a_time.stream("Hi", **ENDLESS)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(one_at_a_time.chat, "Hi", **ENDLESS)
        one_at_a_time.close()
        for call in [waiting.result, stream.reply, lambda: one_at_a_time.chat("Hi")]:
            with pytest.raises(ValueError, match="closed"):
                call()


def test_the_interpreter_exits_quietly_while_replies_run():
    done = run_script(f"""
import atexit, threading
stream = model.stream("Hi", **{ENDLESS})
threading.Thread(target=lambda: model.chat("Hi", **{ENDLESS}), daemon=True).start()
threading.Thread(target=model.stream("Hi", **{ENDLESS}).reply, daemon=True).start()
atexit.register(lambda: print(model.chat("Hi", max_tokens=3).usage.completion_tokens))
raise SystemExit(7)
""")
    assert (done.returncode, done.stdout, done.stderr) == (7, "3\n", "")


def test_a_forked_child_is_told_to_load_its_own_model():
    done = run_script(f"""
import os
stream = model.stream("Hi", **{ENDLESS})
if os.fork():
    assert os.wait()[1] == 0
else:
    for call in [stream.reply, lambda: model.chat("Hi")]:
        try:
            call()
        except RuntimeError as error:
            print("forked" in str(error))
    model.close()
    model = celer.load({str(LLAMA)!r}, **{CPU})
print(model.chat("Hi", max_tokens=3).usage.completion_tokens)
""")
    assert (done.returncode, done.stdout.split()) == (0, ["True", "True", "3", "3"]), done.stderr


def test_a_forked_child_can_embed_after_its_parent_has():
    done = run_script(f"""
import os
def embed():
    return celer.load({str(ORACLE / "pooled/bert")!r}, **{CPU}).embed(["a b c"] * 99)
before = embed()
if os.fork():
    assert os.wait()[1] == 0
else:
    print((embed() == before).all())
""")
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr


def test_notes_reach_logging(caplog):
    with caplog.at_level(logging.INFO, logger="celer"):
        celer.load(LLAMA, ctx_size=999, **CPU).close()
    [warning] = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "not 999" in warning
    assert "using cpu" in caplog.text
