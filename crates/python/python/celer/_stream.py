"""A reply that is read as it is generated."""

from __future__ import annotations

from collections.abc import Iterator

from celer import _jobs, _native
from celer._results import Delta, Reply, to_reply, to_tool_call


class Stream(Iterator[str]):
    """The text of a reply, piece by piece. `Model.stream` makes one.

    The model does not wait for the reader. To stop it early, call `close`, leave the stream's `with` block,
    or drop the last reference to the stream, as a `break` out of `for text in model.stream(...)` does.
    """

    def __init__(self, job: _native.Job[_native.Piece]) -> None:
        self._job = job
        self._pieces = _jobs.outputs(job)
        self._reply: Reply | None = None
        # The first piece only says that the prompt was accepted, so a bad one is refused by this call.
        next(self._pieces)

    def __next__(self) -> str:
        for delta in self.deltas():
            if delta.text:
                return delta.text
        raise StopIteration

    def deltas(self) -> Iterator[Delta]:
        """Yields the reasoning and the tool calls as well as the text."""
        for piece in self._pieces:
            call = piece["tool_call"]
            if piece["turn"] is not None:
                self._reply = to_reply(piece["turn"])
            elif piece["text"] or piece["reasoning"] or call:
                yield Delta(piece["text"], piece["reasoning"], to_tool_call(call) if call else None)

    def reply(self) -> Reply:
        """Waits for the end, and returns the whole reply, with what has been read already."""
        for _ in self.deltas():
            pass
        if self._reply is None:
            raise ValueError("the stream was stopped before its reply ended")
        return self._reply

    def close(self) -> None:
        """Stops generating, and ends the iteration. Any thread may call it."""
        self._job.cancel()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
