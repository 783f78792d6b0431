"""The types of the native half, whose source is in `crates/python/src`."""

import os
from collections.abc import Mapping
from typing import Generic, Literal, TypedDict, TypeVar, final, type_check_only

__all__ = ["Job", "Model", "__version__", "load", "main", "set_python_path", "take_notes"]

__version__: str

_T = TypeVar("_T")

@type_check_only
class Usage(TypedDict):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int

@type_check_only
class Turn(TypedDict):
    text: str
    reasoning: str
    tool_calls: list[tuple[str, str]]
    finish_reason: Literal["stop", "length", "tool_calls", "loop"]
    usage: Usage
    message: str

@type_check_only
class Piece(TypedDict):
    text: str
    reasoning: str
    tool_call: tuple[str, str] | None
    turn: Turn | None

@final
class Job(Generic[_T]):
    def take(self) -> _T | None: ...
    def is_done(self) -> bool: ...
    def cancel(self) -> None: ...

@final
class Model:
    def context(self) -> int: ...
    def dimensions(self) -> int | None: ...
    def chat(self, prompt: str, options: Mapping[str, object]) -> Job[Turn]: ...
    def stream(self, prompt: str, options: Mapping[str, object]) -> Job[Piece]: ...
    def generate(self, prompts: list[str], options: Mapping[str, object]) -> Job[list[Turn | str]]: ...
    def embed(self, texts: list[str], options: Mapping[str, object]) -> Job[bytearray]: ...
    def rerank(
        self, query: str, documents: list[str], options: Mapping[str, object]
    ) -> Job[list[tuple[int, float, float]]]: ...
    def close(self) -> None: ...

def load(model: str | os.PathLike[str], options: Mapping[str, object]) -> Job[Model]: ...
def main(arguments: list[str]) -> int: ...
def set_python_path(folders: list[str]) -> None: ...
def take_notes() -> list[tuple[int, str]]: ...
