"""Writes a small tekken.json, and records what mistral-common does with each version of it.

    pip install mistral-common
    python record_tekken.py
"""

import base64
import json
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import regex
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

Json = dict[str, Any]

HERE = Path(__file__).parent

PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPECIAL_COUNT = 32
MERGE_COUNT = 110
# No merges lead to the first, and the second lies past the vocabulary's size.
LAST_TOKENS = [b" zebra", b" quagga"]

TEXTS = [
    "",
    "What is the weather in Paris?",
    " the  weather   is \n\n\tsunny \r\n",
    "café 社区 😀 1,000 \x00\x7f\xad",
    "a zebra, zebras and a quagga",
    "aaaaaaa aaaa aaaaaaaaaaaa",
]


def said(role: str, content: str | None, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


def call(call_id: str, city: str) -> Json:
    arguments = json.dumps({"city": city, "days": [1, 2.5]}, separators=(",", ":"))
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def result(call_id: str, content: str) -> Json:
    return said("tool", content, tool_call_id=call_id)


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"parameters": SCHEMA, "name": "weather", "strict": False}},
    {"type": "function", "function": {"name": "eat", "description": "Café [INST]", "parameters": SCHEMA}},
]
SYSTEM = said("system", "Be brief.")
ASK = said("user", "What is the weather in Paris?")
ANSWER = said("assistant", " It is sunny.\n  ")
CALL = said("assistant", None, tool_calls=[call("abcDEF123", "Paris")])
CALLS = said("assistant", None, tool_calls=[call("abcDEF123", "Paris"), call("ABCdef123", "Zürich")])
RESULT = result("abcDEF123", "sunny")
# Its escapes hide control tokens, and its number has more digits than 64 bits hold.
JSON_RESULT = result("ABCdef123", '{"a":"\\u005bINST] <\\/s> \\u00e9", "b": [1.50, 12345678901234567890123]}')

# Each chat's name, the first version that has it, and the request.
CHATS: list[tuple[str, int, Json]] = [
    ("question", 3, {"messages": [ASK]}),
    ("system prompt", 3, {"messages": [SYSTEM, ASK, ANSWER, ASK]}),
    ("repeated roles", 3, {"messages": [ASK, ASK, ANSWER, ANSWER, ASK]}),
    ("control tokens as text", 3, {"messages": [said("user", "[/INST]a</s><s>[THINK]<SPECIAL_31>")]}),
    ("tools", 3, {"messages": [SYSTEM, ASK, CALL, RESULT, ANSWER, ASK], "tools": TOOLS}),
    ("results out of order", 3, {"messages": [ASK, CALLS, JSON_RESULT, RESULT], "tools": TOOLS[:1]}),
    ("empty result", 3, {"messages": [ASK, CALL, result("abcDEF123", "")]}),
    ("user after a result", 3, {"messages": [ASK, CALL, RESULT, ASK]}),
    ("prefill", 3, {"messages": [ASK, said("assistant", "It is\n")], "continue_final_message": True}),
    ("text before a call", 7, {"messages": [ASK, CALL | {"content": "Wait. "}, RESULT]}),
    ("reasoning", 13, {"messages": [ASK, ANSWER | {"reasoning": "It is May."}, ASK]}),
    ("reasoning before a call", 13, {"messages": [ASK, CALL | {"reasoning": "Look."}, RESULT]}),
    ("effort", 15, {"messages": [ASK], "reasoning_effort": "high"}),
]


def learn_tokens() -> list[bytes]:
    """Trains BPE on the texts and the chats."""
    corpus = " ".join([*TEXTS * 8, json.dumps([request for _, _, request in CHATS])])
    words = [[bytes([byte]) for byte in word.encode()] for word in regex.findall(PATTERN, corpus)]
    tokens = [bytes([byte]) for byte in range(256)]
    for _ in range(MERGE_COUNT):
        [(best, _)] = Counter(pair for word in words for pair in pairwise(word)).most_common(1)
        tokens.append(b"".join(best))
        for word in words:
            for at in range(len(word)):
                if tuple(word[at : at + 2]) == best:
                    word[at : at + 2] = [tokens[-1]]
    return tokens + LAST_TOKENS


def small_file() -> Json:
    """A file of the oldest kind, which lists no special tokens."""
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(learn_tokens())
    ]
    config = {
        "pattern": PATTERN,
        "default_vocab_size": SPECIAL_COUNT + len(vocab) - 1,
        "default_num_special_tokens": SPECIAL_COUNT,
        "version": "v3",
    }
    return {"config": config, "vocab": vocab}


def added_fields(version: int) -> Json:
    """What a file of this version has beyond the oldest kind."""
    if version <= 7:
        return {}
    names = [token["token_str"].value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    names += ["[ARGS]", "[CALL_ID]"]
    fields: Json = {}
    if version >= 13:
        names += ["[THINK]", "[/THINK]"]
    if version >= 15:
        names += ["[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"]
        efforts = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
        fields["model_settings_builder"] = {"reasoning_effort": efforts}
    special = [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)]
    return fields | {"special_tokens": special}


def load(file: Json, version: int) -> MistralTokenizer:
    file = file | added_fields(version) | {"config": file["config"] | {"version": f"v{version}"}}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tekken.json"
        path.write_text(json.dumps(file))
        return MistralTokenizer.from_file(path, mode=ValidationMode.test)


def record_version(file: Json, version: int) -> Json:
    tokenizer = load(file, version)
    plain = tokenizer.instruct_tokenizer.tokenizer
    return {
        "version": version,
        "added_fields": added_fields(version),
        "vocab_size": plain.n_words,
        "special_tokens": [plain.id_to_piece(token) for token in range(plain.num_special_tokens)],
        "texts": [plain.encode(text, bos=True, eos=False) for text in TEXTS],
        "chats": {
            name: tokenizer.encode_chat_completion(ChatCompletionRequest.from_openai(**request)).tokens
            for name, since, request in CHATS
            if version >= since
        },
    }


def record(file: Json) -> Json:
    versions = [record_version(file, version) for version in (3, 7, 11, 13, 15)]
    return {"texts": TEXTS, "chats": {name: request for name, _, request in CHATS}, "versions": versions}


def write(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")


if __name__ == "__main__":
    small = small_file()
    write(HERE / "tekken.json", small)
    write(HERE / "tekken_recorded.json", record(small))
