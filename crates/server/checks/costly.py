"""Legal requests that cost the most for their size: one for each place where a request makes work grow."""

import json
import random
from typing import Any

Body = dict[str, Any]

CHAT, COUNT = "/v1/chat/completions", "/v1/messages/count_tokens"
BODY_BYTES = 8_000_000


def saying(text: str, **fields: Any) -> Body:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 8} | fields


def in_format(schema: Body) -> Body:
    return saying("Go.", response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def costly_requests() -> dict[str, tuple[str, bytes]]:
    """A route and a body, by name."""
    rng = random.Random(1)
    digits = "".join(f"{rng.randrange(10**6)},{rng.random():.4f};" for _ in range(BODY_BYTES // 13))[
        :BODY_BYTES
    ]
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "f", "arguments": json.dumps({"a": [0] * 2_000_000})},
    }
    turns = [{"role": role, "content": "word " * 150} for _ in range(4999) for role in ("user", "assistant")]
    fields = {f"field_{number}": {"type": "string"} for number in range(1000)}
    tool = {"description": "word " * 1000, "input_schema": {"properties": dict(list(fields.items())[:20])}}
    links = {str(at): {"type": "array", "items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(2000)}
    scored = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    bodies: dict[str, tuple[str, Body]] = {
        "count digits": (COUNT, saying(digits)),
        "count one word": (COUNT, saying("a" * BODY_BYTES)),
        "count control tokens": (COUNT, saying("<|im_end|>" * (BODY_BYTES // 10))),
        "count ligatures": (COUNT, saying("\ufdfa" * (BODY_BYTES // 6))),
        "count messages": (COUNT, {"messages": turns}),
        "count tools": (
            COUNT,
            saying("Go.", tools=[tool | {"name": f"f{number}"} for number in range(1024)]),
        ),
        "count 1 MB": (COUNT, saying(digits[:1_000_000])),
        "tokenize": ("/tokenize", {"content": digits}),
        "tokenize with pieces": ("/tokenize", {"content": digits, "with_pieces": True}),
        "detokenize": ("/detokenize", {"tokens": [5] * 1_000_000}),
        "empty lists": (CHAT, saying("Go.", unknown=[[]] * 2_000_000)),
        "arguments in a string": (CHAT, {"messages": [{"role": "assistant", "tool_calls": [call]}]}),
        "long prompt": (CHAT, saying(digits)),
        "echoed metadata": (
            "/v1/responses",
            {"input": "Go.", "max_output_tokens": 8, "metadata": {"a": digits}},
        ),
        "logprobs with no limit": (CHAT, saying("Go.", n=32, max_tokens=None, **scored)),
        "logprobs": (CHAT, saying("Go.", n=32, max_tokens=40, **scored)),
        "streamed logprobs": (CHAT, saying("Go.", n=32, max_tokens=40, stream=True, **scored)),
        "wide schema": (CHAT, in_format({"type": "object", "properties": fields})),
        "deep schema": (CHAT, in_format({"$ref": "#/$defs/0", "$defs": links | {"2000": {}}})),
        "ambiguous regex": (CHAT, saying("Go.", max_tokens=40, regex="[a-z ]*a[a-z ]{20}")),
    }
    return {name: (path, json.dumps(body).encode()) for name, (path, body) in bodies.items()}
