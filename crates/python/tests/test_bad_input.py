"""Each mistake raises the exception that a Python programmer expects, and the message names its place."""

import re

import celer
import pytest

from . import CPU, LLAMA

HI = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    ("model", "options", "error", "words"),
    [
        (LLAMA / "nowhere", {}, celer.LoadError, "nowhere"),
        (None, {}, TypeError, "model is not valid"),
        (LLAMA, {"n_ctx": 9}, TypeError, "ctx_size"),
        (LLAMA, {"backend": "abacus"}, ValueError, "abacus"),
        (LLAMA, {"threads": 0}, ValueError, "threads"),
        (LLAMA, {"quantize": 7}, ValueError, "quantize"),
        (LLAMA, {"task": "sing"}, ValueError, "rerank"),
        (LLAMA, {"no_draft": True, "prompt_lookup": True}, ValueError, "only one"),
    ],
)
def test_load(model, options, error, words):
    with pytest.raises(error, match=words):
        celer.load(model, **{**CPU, **options})


@pytest.mark.parametrize("call", ["chat", "stream"])
@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        (None, {}, TypeError, "prompt must be a str or a list"),
        (b"Hi", {}, TypeError, "bytes"),
        (HI, {}, TypeError, "prompt must be a str or a list"),
        (["Hi", "Ho"], {}, TypeError, "prompt[0] must be a message"),
        ([], {}, ValueError, "no messages"),
        ([HI, {"content": "Hi"}], {}, ValueError, "messages[1]"),
        ([{**HI, "images": ["cat.png"]}], {}, ValueError, "images="),
        ("\ud800", {}, ValueError, "prompt is not valid"),
        ("word " * 999, {}, ValueError, "context of 256"),
        ("Hi", {"max_new_tokens": 1}, TypeError, "max_tokens"),
        ("Hi", {"max_tokens": -1}, ValueError, "max_tokens"),
        ("Hi", {"seed": 1 << 70}, ValueError, "seed"),
        ("Hi", {"temperature": "hot"}, TypeError, "temperature"),
        ("Hi", {"temperature": float("nan")}, ValueError, "temperature"),
        ("Hi", {"logit_bias": {9999: 1}}, ValueError, "9999"),
        ("Hi", {"tools": [print]}, TypeError, "tools"),
        ("Hi", {"tool_choice": "weather"}, ValueError, "tool"),
        ("Hi", {"json_schema": {"type": "colour"}}, ValueError, "schema"),
        ("Hi", {"json_schema": "{}"}, TypeError, "json_schema"),
        ("Hi", {"images": "cat.png"}, TypeError, "images must be a list"),
        ("Hi", {"images": ["cat.png"]}, FileNotFoundError, "images[0]"),
        ("Hi", {"images": [b"GIF"]}, ValueError, "images[0]"),
        ("Hi", {"raw": True, "system": "Be brief."}, ValueError, "raw"),
    ],
)
def test_one_reply(llama, call, prompt, options, error, words):
    with pytest.raises(error, match=re.escape(words)):
        getattr(llama, call)(prompt, **options)


@pytest.mark.parametrize(
    ("bad", "error"),
    [(7, TypeError), (object(), TypeError), (HI, TypeError), ([], ValueError), ("word " * 999, ValueError)],
)
def test_a_bad_prompt_among_many(llama, bad, error):
    with pytest.raises(error, match=re.escape("prompts[2]")):
        llama.generate(["a", "b", bad, "d"])


@pytest.mark.parametrize(
    ("texts", "error", "words"),
    [
        (["a", None], TypeError, "texts[1]"),
        (["a", "\ud800"], ValueError, "texts[1]"),
        (["a", "word " * 5000], ValueError, "input 1"),
        ({"a", "b"}, TypeError, "texts must be a list"),
    ],
)
def test_a_bad_text(embedder, texts, error, words):
    with pytest.raises(error, match=re.escape(words)):
        embedder.embed(texts)


def test_one_str_is_not_a_list_of_documents(reranker):
    with pytest.raises(TypeError, match="documents must be a list"):
        reranker.rerank("sky", "blue")


def test_a_model_says_what_it_can_do(llama, embedder):
    with pytest.raises(ValueError, match="can't embed"):
        llama.embed([])
    for call in [embedder.chat, embedder.stream, lambda prompt: embedder.generate([prompt])]:
        with pytest.raises(ValueError, match="can't generate"):
            call("Hi")
