"""`chat`, `stream` and `generate`. The weights are random, so any structure comes from the constraints."""

import json
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import celer
import pytest

from . import COMMAND, CPU, LLAMA, ORACLE

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}
# Greedy replies are one token over and over, whatever the prompt.
SEEDED = {"temperature": 2, "seed": 1}


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("raw", [False, True])
def test_a_reply_is_the_commands(llama, raw):
    flags = ["-m", LLAMA, "--backend", "cpu", "-p", "Hello", "-n", "12", "--temp", "2", "--seed", "1"]
    flags += ["--raw"] if raw else []
    printed = subprocess.run([*COMMAND, "generate", *flags], capture_output=True, check=True).stdout
    reply = llama.chat("Hello", max_tokens=12, raw=raw, **SEEDED)
    assert reply.text.strip() == printed.decode().strip() != ""
    assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", 12)
    assert pickle.loads(pickle.dumps(reply)) == reply


def test_a_text_and_a_system_prompt_are_messages(llama):
    messages = ({"role": "system", "content": "Be brief."}, user("Hi"))
    reply = llama.chat("Hi", system="Be brief.", max_tokens=8, **SEEDED)
    assert reply.text == llama.chat(messages, max_tokens=8, **SEEDED).text == str(reply)
    assert reply.usage.prompt_tokens > llama.chat("Hi", max_tokens=1).usage.prompt_tokens


def test_sampling_follows_its_seed_and_a_stop_string_ends_a_reply(llama):
    def sample(**options):
        return llama.chat("Hi", temperature=5, max_tokens=30, **options)

    text = sample(seed=1).text
    assert sample(seed=1).text == text != sample(seed=2).text
    stop = next(letter for letter in text[3:] if letter.isascii())
    stopped = sample(seed=1, stop=stop)
    assert (stopped.text, stopped.finish_reason) == (text.partition(stop)[0], "stop")


def test_a_loop_is_ended_unless_the_caller_gives_a_temperature_or_a_limit():
    with celer.load(LLAMA, ctx_size=1500, **CPU) as model:
        ends = [
            model.chat("Hi", **given).finish_reason
            for given in [{}, {"temperature": 0}, {"max_tokens": 9999}]
        ]
    assert ends == ["loop", "length", "length"]


def test_a_stream_gives_the_reply_in_pieces(llama):
    stream = llama.stream("Hi", max_tokens=20, **SEEDED)
    pieces = list(stream)
    assert len(pieces) > 1 and all(pieces)
    assert "".join(pieces) == stream.reply().text == llama.chat("Hi", max_tokens=20, **SEEDED).text


def test_a_stream_outlives_the_last_reference_to_its_model():
    assert celer.load(LLAMA, **CPU).stream("Hi", max_tokens=9).reply().usage.completion_tokens == 9


def test_reasoning_is_kept_apart_from_an_answer_that_fits_its_schema(reasoner):
    stream = reasoner.stream("Where?", think=True, reasoning_budget=6, json_schema=CITY)
    deltas = list(stream.deltas())
    reply = stream.reply()
    assert json.loads(reply.text)["city"] in ["Oslo", "Rome"]
    assert "".join(delta.reasoning for delta in deltas) == reply.reasoning != ""
    assert reply.usage.reasoning_tokens > 0


def test_a_conversation_goes_on_from_a_tool_call(reasoner):
    messages = [user("Weather?")]
    stream = reasoner.stream(messages, tools=[WEATHER], tool_choice="weather")
    [call] = [delta.tool_call for delta in stream.deltas() if delta.tool_call]
    reply = stream.reply()
    assert (reply.tool_calls, reply.finish_reason) == ([call], "tool_calls")
    assert call.name == "weather" and call.arguments["city"] in ["Oslo", "Rome"]

    messages += [reply.message, {"role": "tool", "content": "Rain."}]
    after = reasoner.chat(messages, tools=[WEATHER], max_tokens=1)
    assert after.usage.prompt_tokens > reply.usage.prompt_tokens


def test_a_picture_is_a_path_or_bytes():
    picture = ORACLE / "vision/pictures/small.png"
    with celer.load(ORACLE / "vision/smolvlm", **CPU) as model:
        by_path = model.chat("What?", images=[picture], max_tokens=4, **SEEDED)
        assert (
            model.chat([user("What?")], images=[picture.read_bytes()], max_tokens=4, **SEEDED).text
            == by_path.text
        )
        assert by_path.usage.prompt_tokens > model.chat("What?", max_tokens=1).usage.prompt_tokens


def test_more_prompts_than_are_queued_at_once_come_back_in_order(llama):
    distinct = ["a", "b" * 9, [user("c" * 20)], "What is it?", "e f g h i j k l m n o p"]
    alone = [llama.chat(prompt, max_tokens=3, **SEEDED) for prompt in distinct]
    replies = llama.generate((distinct[index % 5] for index in range(100)), max_tokens=3, **SEEDED)
    assert [(reply.text, reply.usage.prompt_tokens) for reply in replies] == [
        (reply.text, reply.usage.prompt_tokens) for reply in alone * 20
    ]
    assert llama.generate([]) == []
    assert llama.generate("a", max_tokens=3, **SEEDED).text == alone[0].text


def test_a_failed_reply_loses_none_of_the_others(llama):
    # No grammar enforces `not`, so an answer that breaks it fails once it is complete.
    either = {"enum": list("abcdefgh")}
    prompts = [f"{index} " * index for index in range(1, 13)]
    answers = [json.loads(reply.text) for reply in llama.generate(prompts, json_schema=either)]
    with pytest.raises(celer.BatchError, match=r"prompts\[0\]") as caught:
        llama.generate(prompts, json_schema={**either, "not": {"pattern": answers[0]}})
    kept = [reply and json.loads(reply.text) for reply in caught.value.replies]
    assert kept == [None if answer == answers[0] else answer for answer in answers]
    assert any(kept)


def test_each_call_chooses_its_adapter():
    base = ORACLE / "tiny/llama_lora"
    options = {"max_tokens": 40, **SEEDED}
    with celer.load(base, adapter=base / "adapter", precision="f32", **CPU) as model:
        tuned = model.chat("Hi", **options).text
    with celer.load(base, adapters={"tuned": base / "adapter"}, precision="f32", **CPU) as model:
        assert model.chat("Hi", adapter="tuned", **options).text == tuned != model.chat("Hi", **options).text
        assert model.generate(["Hi"], adapter="tuned", **options)[0].text == tuned
        with pytest.raises(ValueError, match="loaded with `tuned`"):
            model.chat("Hi", adapter="other")


def test_threads_share_a_model(llama):
    def answer(prompt):
        return llama.chat(prompt, max_tokens=5, **SEEDED).text

    prompts = [str(number) * number for number in range(1, 9)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, prompts)) == list(map(answer, prompts))
