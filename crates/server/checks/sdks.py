"""Drives every route with the official openai and anthropic packages, against a real model."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import anthropic
import openai
import pydantic
from serving import arguments, serve

KEY = "check"
QUESTION = "Name three rivers in Europe."
WEATHER = "What is the weather in Paris?"
FORECAST = "It is 23 degrees and sunny in Paris."
Place = pydantic.create_model("Place", city=Literal["Paris", "Oslo"])
SCHEMA = Place.model_json_schema() | {"additionalProperties": False}
FUNCTION = {"name": "weather", "description": "Gives the weather in a city."}
CHAT = {"model": "any", "temperature": 0, "max_completion_tokens": 48}
RESPONSE = {"model": "any", "temperature": 0, "max_output_tokens": 256}
MESSAGE = {"model": "any", "extra_body": {"temperature": 0}, "max_tokens": 48}


@dataclass
class Clients:
    openai: Any
    anthropic: Any

    @staticmethod
    def of(url: str, key: str) -> "Clients":
        # Strict validation holds each response and event to the SDK's own types.
        settings = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
        return Clients(
            openai.OpenAI(base_url=f"{url}/v1", **settings), anthropic.Anthropic(base_url=url, **settings)
        )

    def llama(self, path: str, **body: Any) -> Any:
        return self.anthropic.post(path, body=body, cast_to=object)


def user(text: str) -> list[Any]:
    return [{"role": "user", "content": text}]


def raises(kind: Any, call: Callable[[], Any]) -> Any:
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind}")


def models(api: Clients) -> None:
    for client in (api.openai, api.anthropic):
        (model,) = client.models.list()
        assert client.models.retrieve(model.id).id == model.id


def every_api_gives_the_same_greedy_text(api: Clients) -> None:
    messages = user(QUESTION)
    chat = api.openai.chat.completions.create(messages=messages, **CHAT)
    prompt = api.llama("/apply-template", messages=messages)["prompt"]
    ids = api.llama("/tokenize", content=prompt)["tokens"]
    raw = {"model": "any", "temperature": 0, "max_tokens": 48}
    response = RESPONSE | {"max_output_tokens": 48}
    # The SDK's type for a text completion forbids the null `finish_reason` of every chunk but the last.
    lenient = openai.OpenAI(base_url=api.openai.base_url, api_key=KEY)
    texts = [
        api.openai.completions.create(prompt=prompt, **raw).choices[0].text,
        "".join(
            chunk.choices[0].text for chunk in lenient.completions.create(prompt=ids, stream=True, **raw)
        ),
        api.openai.responses.create(input=QUESTION, **response).output_text,
        api.anthropic.messages.create(messages=messages, **MESSAGE).content[0].text,
        api.llama("/completion", prompt=prompt, n_predict=48, temperature=0)["content"],
    ]
    with api.openai.chat.completions.stream(messages=messages, **CHAT) as stream:
        texts.append("".join(event.delta for event in stream if event.type == "content.delta"))
    with api.openai.responses.stream(input=QUESTION, **response) as stream:
        texts.append("".join(event.delta for event in stream if event.type == "response.output_text.delta"))
    with api.anthropic.messages.stream(messages=messages, **MESSAGE) as stream:
        texts += ["".join(stream.text_stream), stream.get_final_text()]
    assert len(texts[0]) > 20 and set(texts) == {chat.choices[0].message.content}, texts
    assert api.llama("/detokenize", tokens=ids)["content"] == prompt
    counts = [
        chat.usage.prompt_tokens,
        api.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens,
        api.openai.responses.input_tokens.count(model="any", input=QUESTION).input_tokens,
    ]
    assert set(counts) == {len(ids)}, counts


def chat_tool_loop(api: Clients) -> None:
    messages, tools = user(WEATHER), [openai.pydantic_function_tool(Place, **FUNCTION)]
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    with api.openai.chat.completions.stream(messages=messages, tools=tools, **forced, **CHAT) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments.city) == ("tool_calls", "Paris")
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": FORECAST}]
    answer = api.openai.chat.completions.create(messages=messages, tools=tools, tool_choice="none", **CHAT)
    assert "23" in answer.choices[0].message.content, answer


def responses_tool_loop(api: Clients) -> None:
    items, tools = user(WEATHER), [{"type": "function", "parameters": SCHEMA, "strict": True, **FUNCTION}]
    forced = {"type": "function", "name": "weather"}
    with api.openai.responses.stream(input=items, tools=tools, tool_choice=forced, **RESPONSE) as stream:
        (call,) = stream.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Paris"}
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}]
    answer = api.openai.responses.create(input=items, tools=tools, tool_choice="none", **RESPONSE)
    assert "23" in answer.output_text, answer


def messages_tool_loop(api: Clients) -> None:
    messages, settings = user(WEATHER), MESSAGE | {"tools": [{"input_schema": SCHEMA, **FUNCTION}]}
    forced = {"type": "tool", "name": "weather"}
    with api.anthropic.messages.stream(messages=messages, tool_choice=forced, **settings) as stream:
        reply = stream.get_final_message()
    (call,) = reply.content
    assert (reply.stop_reason, call.input) == ("tool_use", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    answer = api.anthropic.messages.create(messages=messages, tool_choice={"type": "none"}, **settings)
    assert "23" in answer.content[0].text, answer


def parallel_calls(api: Clients) -> None:
    # A model this small makes two calls only after it has seen that done.
    functions = [{"name": "weather", "arguments": json.dumps({"city": city})} for city in ("Paris", "Oslo")]
    calls = [{"id": str(index), "type": "function", "function": each} for index, each in enumerate(functions)]
    asked = user("What is the weather in Paris and in Oslo?")
    messages = [*asked, {"role": "assistant", "tool_calls": calls}] * 2 + asked
    settings = CHAT | {
        "tools": [openai.pydantic_function_tool(Place, **FUNCTION)],
        "max_completion_tokens": 200,
    }
    with api.openai.chat.completions.stream(messages=messages, tool_choice="required", **settings) as stream:
        choice = stream.get_final_completion().choices[0]
    first, second = choice.message.tool_calls
    assert [call.function.parsed_arguments.city for call in (first, second)] == ["Paris", "Oslo"]
    assert first.id != second.id and choice.finish_reason == "tool_calls"


def reasoning(api: Clients) -> None:
    # The model does not reason by itself, so its turn is begun with the tag.
    begun = [*user(QUESTION), {"role": "assistant", "content": "<think>"}]
    thinking = {"type": "enabled", "budget_tokens": 8}
    with api.anthropic.messages.stream(messages=begun, thinking=thinking, **MESSAGE) as stream:
        thought = stream.get_final_message().content[0]
    settings = RESPONSE | {"max_output_tokens": 8, "extra_body": {"continue_final_message": True}}
    with api.openai.responses.stream(input=begun, **settings) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.reasoning_text.delta")
    assert thought.signature and text and thought.thinking == text, (thought, text)


def structured_output(api: Clients) -> None:
    asked = user("Is the capital of France Paris or Oslo?")
    places = [
        api.openai.chat.completions.parse(messages=asked, response_format=Place, **CHAT)
        .choices[0]
        .message.parsed,
        api.openai.responses.parse(input=asked, text_format=Place, **RESPONSE).output_parsed,
        api.anthropic.messages.parse(messages=asked, output_format=Place, **MESSAGE).parsed_output,
    ]
    assert [place.city for place in places] == ["Paris"] * 3


def several_replies_with_logprobs(api: Clients) -> None:
    settings = CHAT | {"n": 2, "seed": 1, "temperature": 1, "logprobs": True, "top_logprobs": 3}
    whole = api.openai.chat.completions.create(messages=user(QUESTION), **settings)
    with api.openai.chat.completions.stream(
        messages=user(QUESTION), stream_options={"include_usage": True}, **settings
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        spelled = bytes(byte for token in other.logprobs.content for byte in token.bytes).decode(
            errors="replace"
        )
        assert one.message.content == other.message.content == spelled


def endings(api: Clients) -> None:
    with api.openai.responses.stream(input=QUESTION, **RESPONSE | {"max_output_tokens": 3}) as stream:
        last = list(stream)[-1]
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    begun = [*user("Say the alphabet."), {"role": "assistant", "content": "A, B, C, D,"}]
    reply = api.anthropic.messages.create(messages=begun, stop_sequences=["G, H"], **MESSAGE)
    assert (reply.content[0].text, reply.stop_sequence) == (" E, F, ", "G, H"), reply


def cached_tokens(api: Clients) -> None:
    system = "You answer in few words. " * 50
    cold = api.openai.responses.create(
        instructions=system, input="Hello", **RESPONSE | {"max_output_tokens": 1}
    )
    chat = api.openai.chat.completions.create(
        messages=[{"role": "developer", "content": system}, *user("Hi")], **CHAT
    )
    with api.anthropic.messages.stream(
        system=[{"type": "text", "text": system}], messages=user("Hey"), **MESSAGE
    ) as stream:
        usage = stream.get_final_message().usage
    assert cold.usage.input_tokens_details.cached_tokens == 0
    assert (
        chat.usage.prompt_tokens_details.cached_tokens == usage.cache_read_input_tokens > usage.input_tokens
    )


def errors(api: Clients) -> None:
    long = user("word " * 3000)
    error = raises(
        openai.BadRequestError, lambda: api.openai.chat.completions.create(messages=long, stream=True, **CHAT)
    )
    assert error.code == "context_length_exceeded" and "2048" in error.message
    error = raises(anthropic.BadRequestError, lambda: api.anthropic.messages.create(messages=long, **MESSAGE))
    assert error.body["error"]["type"] == "invalid_request_error"
    huge = user("x" * (20 << 20))
    error = raises(openai.APIStatusError, lambda: api.openai.chat.completions.create(messages=huge, **CHAT))
    assert error.status_code == 413
    raises(openai.AuthenticationError, api.openai.with_options(api_key="wrong").models.list)
    raises(anthropic.AuthenticationError, api.anthropic.with_options(api_key="wrong").models.list)


CHECKS = [
    models,
    every_api_gives_the_same_greedy_text,
    chat_tool_loop,
    responses_tool_loop,
    messages_tool_loop,
    parallel_calls,
    reasoning,
    structured_output,
    several_replies_with_logprobs,
    endings,
    cached_tokens,
    errors,
]


def main() -> None:
    with serve(arguments(__doc__).parse_args(), "--api-key", KEY, "-c", "2048") as server:
        api = Clients.of(server.url, KEY)
        for check in CHECKS:
            check(api)
            print("passed:", check.__name__.replace("_", " "))
    print(f"with openai {openai.__version__} and anthropic {anthropic.__version__}")


if __name__ == "__main__":
    main()
