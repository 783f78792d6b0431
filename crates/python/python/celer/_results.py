"""What a model's calls return."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from celer import _native


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A function that the model asks you to call."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Usage:
    """A reply's token counts."""

    prompt_tokens: int
    cached_tokens: int
    """Those of the prompt's tokens that the prefix cache supplied."""
    completion_tokens: int
    reasoning_tokens: int
    """Those of the completion's tokens that were reasoning."""


@dataclass(frozen=True, slots=True)
class Reply:
    """Everything that the model said in one turn. `str(reply)` is its text."""

    text: str
    reasoning: str
    """What the model thought before it answered, without the tags around it."""
    tool_calls: list[ToolCall]
    finish_reason: Literal["stop", "length", "tool_calls", "loop"]
    """It is "length" at `max_tokens` or a full context, and "loop" if the reply kept repeating itself."""
    usage: Usage
    message: dict[str, Any] = field(repr=False)
    """The turn as a message. Append it to the conversation to go on."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Delta:
    """The next part of a streamed reply. Only one of its fields has anything in it."""

    text: str
    reasoning: str
    tool_call: ToolCall | None


@dataclass(frozen=True, slots=True)
class Ranked:
    """How well one document answers a query."""

    index: int
    """Its place among the documents that were given."""
    document: str
    score: float
    """The sigmoid of the logit, from 0 to 1."""
    logit: float


def to_tool_call(call: tuple[str, str]) -> ToolCall:
    name, arguments = call
    return ToolCall(name, json.loads(arguments))


def to_reply(turn: _native.Turn) -> Reply:
    return Reply(
        text=turn["text"],
        reasoning=turn["reasoning"],
        tool_calls=[to_tool_call(call) for call in turn["tool_calls"]],
        finish_reason=turn["finish_reason"],
        usage=Usage(**turn["usage"]),
        message=json.loads(turn["message"]),
    )
