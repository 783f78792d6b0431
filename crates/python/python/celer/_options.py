"""The types of prompts and options, and the forms in which the native half takes them."""

import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, runtime_checkable

Message: TypeAlias = Mapping[str, Any]
"""A turn in OpenAI's form, such as `{"role": "user", "content": "Hi"}`."""

Prompt: TypeAlias = str | Sequence[Message]
"""What a user says, or a whole conversation."""

StrPath: TypeAlias = str | os.PathLike[str]


@runtime_checkable
class PillowImage(Protocol):
    """As much of `PIL.Image.Image` as celer uses."""

    def convert(self, mode: str) -> "PillowImage": ...
    def save(self, fp: io.BytesIO, format: str) -> None: ...


class LoadOptions(TypedDict, total=False):
    """The options of `load`. Each does what the `celer` command's flag of that name does."""

    backend: Literal["auto", "cpu", "cuda", "rocm", "metal", "vulkan"] | None
    """Where to run. By default, the best GPU, or else the CPU."""
    task: Literal["generate", "embed", "rerank"] | None
    """What the model is for. By default, its files say."""
    quantize: int | Literal["fp8"] | None
    """Quantizes the weights as they load, to this many bits or to FP8."""
    ctx_size: int | None
    """Tokens in a prompt and its reply together. By default, the model's limit, or what memory allows."""
    parallel: int | None
    """Replies that run at once, which is 64 by default."""
    kv_memory: int | None
    """Bytes of KV cache for all replies together."""
    kv_cache: Literal["auto", "int8"] | None
    """How keys and values are held."""
    threads: int | None
    """Host threads. By default, all that the process may use."""
    precision: Literal["fast", "f32"] | None
    """How exact the arithmetic is."""
    deterministic: bool | None
    """Makes a reply bit-identical whatever runs beside it, which is slower on a GPU."""
    adapter: StrPath | None
    """A LoRA folder, which applies to every reply."""
    adapters: Mapping[str, StrPath] | None
    """LoRA folders by name, for each call to choose from."""
    chat_template: StrPath | None
    """A file with a Jinja template, in place of the model's own."""
    mmproj: StrPath | None
    """The file with a GGUF model's vision tower."""
    image_tokens: int | None
    """The most tokens that a picture may take. Zero leaves out the vision tower."""
    draft_model: StrPath | None
    """A smaller model or a draft head to take draft tokens from, or "mtp" for the checkpoint's own head."""
    prompt_lookup: bool | None
    """Takes draft tokens from earlier text."""
    no_draft: bool | None
    """Drafts no tokens, even if the checkpoint has a draft head."""
    synthetic: bool | None
    """Uses random weights, so that only a config is needed."""


class ReplyOptions(TypedDict, total=False):
    """The options of `chat`, `stream` and `generate`. Sampling defaults to what the model recommends."""

    system: str | None
    """A system message, which goes before the prompt."""
    images: Sequence[StrPath | bytes | PillowImage] | None
    """Pictures for the last message: paths, the bytes of files, or Pillow's images."""
    tools: Sequence[Mapping[str, Any]] | None
    """Functions that the model may call, in OpenAI's form."""
    tool_choice: str | None
    """One of "auto", "none" and "required", or the name of the tool to call."""
    json_schema: Mapping[str, Any] | None
    """A JSON Schema that the reply's text must fit."""
    think: bool | None
    """Whether the model reasons before it answers, if its template has a switch for that."""
    reasoning_budget: int | None
    """Ends the reasoning after this many tokens."""
    chat_template_kwargs: Mapping[str, Any] | None
    """More variables for the chat template, such as `reasoning_effort`."""
    adapter: str | None
    """The name of one of the `adapters` that the model was loaded with."""
    raw: bool | None
    """Continues the text as it is, with no chat template."""
    max_tokens: int | None
    """The most tokens in the reply. By default, it may fill the context."""
    min_tokens: int | None
    """The reply doesn't end within this many tokens."""
    stop: str | Sequence[str] | None
    """The reply ends just before any of these."""
    ignore_eos: bool | None
    """Goes on past an end token."""
    temperature: float | None
    """Zero takes the likeliest token."""
    top_k: int | None
    """Keeps this many of the likeliest tokens. Zero keeps all."""
    top_p: float | None
    """Keeps the fewest tokens whose probabilities add up to this."""
    min_p: float | None
    """Keeps the tokens that are at least this likely, relative to the likeliest."""
    repetition_penalty: float | None
    """Scales down the tokens of the prompt and the reply. One is off."""
    presence_penalty: float | None
    """Is subtracted from the logit of each token that is in the reply."""
    frequency_penalty: float | None
    """Is subtracted once for each time that a token is in the reply."""
    logit_bias: dict[int, float] | None
    """What to add to the logits of some tokens."""
    seed: int | None
    """Makes sampling repeatable."""


def for_native(options: ReplyOptions) -> dict[str, object]:
    """Brings each option to the one form that the native half reads."""
    native: dict[str, Any] = dict(options)
    for name in ("tools", "json_schema", "chat_template_kwargs"):
        if native.get(name) is not None:
            native[name] = to_json(name, native[name])
    if isinstance(native.get("stop"), str):
        native["stop"] = [native["stop"]]
    if native.get("images") is not None:
        native["images"] = [_path_or_bytes(image) for image in to_list("images", native["images"])]
    return native


def to_json(name: str, value: object) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)
        text.encode()  # A str may hold half of a surrogate pair, which is no text.
        return text
    except TypeError as error:
        raise TypeError(f"{name} is not valid: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid: {error}") from None


def to_list(name: str, items: object) -> list[Any]:
    """Refuses what can be iterated but was not meant to be, or has no order for the results to follow."""
    if isinstance(items, str | bytes | bytearray | Mapping | Set) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list, not {type(items).__name__}")
    return list(items)


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray | memoryview):
        return list(value)
    raise TypeError(f"{type(value).__name__} is neither a str, a number, a list nor a dict")


def _path_or_bytes(image: object) -> object:
    if not isinstance(image, PillowImage):
        return image
    file = io.BytesIO()
    image.convert("RGBA").save(file, format="PNG")
    return file.getvalue()
