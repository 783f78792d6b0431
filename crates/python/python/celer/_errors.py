"""The exceptions that Python has no name of its own for."""

from collections.abc import Mapping, Sequence

from celer._results import Reply


class LoadError(OSError, ValueError):
    """The model can't be found, downloaded or run with the options that were given."""


class BatchError(RuntimeError):
    """Some replies of a `Model.generate` failed after they had started. The others are kept here."""

    replies: list[Reply | None]
    """The reply to each prompt, or None where it failed."""
    failures: dict[int, str]
    """What went wrong, by the index of the prompt."""

    def __init__(self, replies: Sequence[Reply | None], failures: Mapping[int, str]) -> None:
        super().__init__(replies, failures)
        self.replies = list(replies)
        self.failures = dict(failures)

    def __str__(self) -> str:
        index, reason = next(iter(self.failures.items()))
        return (
            f"{len(self.failures)} of {len(self.replies)} replies failed, and the error's `replies` has the "
            f"rest; the first is that to prompts[{index}]: {reason}"
        )
