"""Loading a model, and the calls that it answers."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, overload

from celer import _jobs, _native
from celer._errors import BatchError, LoadError
from celer._options import LoadOptions, Prompt, ReplyOptions, StrPath, for_native, to_json, to_list
from celer._results import Ranked, Reply, to_reply
from celer._stream import Stream

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack


def load(model: StrPath, **options: Unpack[LoadOptions]) -> Model:
    """Loads a model on the best GPU, or else on the CPU, and downloads it first if need be.

    Args:
        model: A Hugging Face name such as "owner/name", a folder, a GGUF file or "ollama:NAME".
        **options: Such as `backend`, `quantize`, `ctx_size` and `parallel`. `LoadOptions` has them all.

    Raises:
        LoadError: The model can't be found, downloaded or run.
    """
    job = _native.load(model, dict(options))
    try:
        return Model(_jobs.result(job), os.fspath(model))
    except ValueError as error:
        raise LoadError(str(error)) from None


class Model:
    """A loaded model, from `load`. Threads can share it, and their calls then run as one batch.

    Every call releases the GIL while it works, and Ctrl-C cancels it. Input that can't be used raises a
    TypeError or a ValueError, and a failure after the work has started raises a RuntimeError.
    """

    def __init__(self, native: _native.Model, name: str) -> None:
        self._native = native
        self._name = name

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply together, or in a text to embed or rerank."""
        return self._native.context()

    @property
    def dimensions(self) -> int | None:
        """The values in an embedding, or None if the model gives no embeddings."""
        return self._native.dimensions()

    def chat(self, prompt: Prompt, **options: Unpack[ReplyOptions]) -> Reply:
        """Returns the model's next turn. It remembers nothing of earlier calls.

        Args:
            prompt: What a user says, or a list of messages such as `{"role": "user", "content": "Hi"}`.
            **options: Such as `system`, `max_tokens`, `temperature`, `tools`, `json_schema` and `images`.
                `ReplyOptions` has them all.
        """
        return to_reply(_jobs.result(self._native.chat(to_json("prompt", prompt), for_native(options))))

    def stream(self, prompt: Prompt, **options: Unpack[ReplyOptions]) -> Stream:
        """Like `chat`, but returns an iterator over the reply's text as it is generated."""
        return Stream(self._native.stream(to_json("prompt", prompt), for_native(options)))

    # A str is an iterable of str too, which is the mistake that these overloads are here to prevent.
    @overload
    def generate(self, prompts: str, **options: Unpack[ReplyOptions]) -> Reply: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompts: Iterable[Prompt], **options: Unpack[ReplyOptions]) -> list[Reply]: ...
    def generate(self, prompts: Iterable[Prompt], **options: Unpack[ReplyOptions]) -> Reply | list[Reply]:
        """Returns a reply to each prompt, in order, and runs as many at once as the model can.

        Every prompt is checked before any is answered. One str gives one reply, not a list.

        Args:
            prompts: Each is what `chat` takes. With `raw=True`, each is a text to continue.
            **options: Those of `chat`, which apply to every prompt.

        Raises:
            BatchError: Some replies failed after they had started. It holds the others.
        """
        if isinstance(prompts, str):
            return self.chat(prompts, **options)
        listed = enumerate(to_list("prompts", prompts))
        as_json = [to_json(f"prompts[{index}]", prompt) for index, prompt in listed]
        outcomes = _jobs.result(self._native.generate(as_json, for_native(options)))
        failures = {index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, str)}
        replies = [None if isinstance(outcome, str) else to_reply(outcome) for outcome in outcomes]
        if failures:
            raise BatchError(replies, failures)
        return [reply for reply in replies if reply is not None]

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """Returns an array with a row for each text. One str gives one vector.

        Args:
            texts: What to embed.
            prompt_name: One of the model's own prompts, such as "query", to put before each text.
            dimensions: Keeps only this many of each embedding's first values, scaled to length one.
            normalize: Whether each embedding is scaled to length one. By default, the model's files say.
            truncate: Cuts a text that is past the model's limit, which is otherwise a ValueError.
        """
        # Importing it takes longer than the `celer` command takes to start.
        import numpy as np

        listed = [texts] if isinstance(texts, str) else to_list("texts", texts)
        options = dict(prompt_name=prompt_name, dimensions=dimensions, normalize=normalize, truncate=truncate)
        width = dimensions or self.dimensions or 0
        values = np.frombuffer(_jobs.result(self._native.embed(listed, options)), dtype=np.float32)
        return values if isinstance(texts, str) else values.reshape(len(listed), width)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        prompt_name: str | None = None,
        instruction: str | None = None,
        truncate: bool = False,
    ) -> list[Ranked]:
        """Returns how well each document answers the query, best first.

        Args:
            query: What is looked for.
            documents: The texts to rank.
            prompt_name: One of the model's own prompts.
            instruction: A prompt of your own, for a reranker that follows instructions.
            truncate: Cuts a pair that is past the model's limit, which is otherwise a ValueError.
        """
        listed = to_list("documents", documents)
        options = dict(prompt_name=prompt_name, instruction=instruction, truncate=truncate)
        ranked = _jobs.result(self._native.rerank(query, listed, options))
        return [Ranked(index, listed[index], score, logit) for index, score, logit in ranked]

    def close(self) -> None:
        """Frees the model's memory. Calls and streams that are still running raise a ValueError."""
        self._native.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<celer.Model {self._name!r}>"
