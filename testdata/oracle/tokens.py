"""Chooses the tokens of a reference, so that rounding can't change what a router or an indexer chooses."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias
from unittest.mock import patch

import numpy as np
import torch
from case import LENGTH, Case

Array: TypeAlias = np.ndarray
Forward = Callable[[Array], Array]  # ids [batch, length] -> logits [batch, length, vocab]

MASKED = -1e30  # a score below this is not a candidate


def router_margins(forward: Forward, ids: Array) -> Array:
    """Per token, the smallest gap at any top-k cut, in standard deviations of the scores."""
    margins = [np.full(ids.size, np.inf)]

    def spy(real: Callable[..., Any], scores: Any, *args: Any, **kwargs: Any) -> Any:
        k = args[0] if args else kwargs["k" if "k" in kwargs else "kth"]
        if real.__name__ == "argpartition":  # it counts from either end of the rising order
            k = -k if k < 0 else scores.shape[-1] - k - 1
        s = np.sort(np.array(scores.tolist()).reshape(ids.size, -1, scores.shape[-1]))
        if 0 < k < s.shape[-1] and s.shape[1] == 1:  # a top-k inside a group only feeds a sum
            spread = np.ma.masked_less(s, MASKED).std(-1).data
            with np.errstate(invalid="ignore", divide="ignore"):
                gaps = (s[..., -k] - s[..., -k - 1]) / spread
            # An indexer has no choice to make while the first score that it leaves out is masked.
            margins.append(np.where(s[..., -k - 1] < MASKED, np.inf, np.nan_to_num(gaps))[:, 0])
        return real(scores, *args, **kwargs)

    method = torch.Tensor.topk
    with ExitStack() as spies:
        spies.enter_context(patch("torch.topk", partial(spy, torch.topk)))
        spies.enter_context(patch("torch.Tensor.topk", lambda *a, **k: spy(method, *a, **k)))
        if mx := sys.modules.get("mlx.core"):
            spies.enter_context(patch("mlx.core.argpartition", partial(spy, mx.argpartition)))
        forward(ids)
    return np.min(margins, axis=0).reshape(ids.shape)


def pick_tokens(forward: Forward, case: Case, rng: np.random.Generator, candidates: int = 24) -> Array:
    """Random ids [1, LENGTH]. With experts, each is the candidate farthest from a routing tie."""
    vocab = case.config["vocab_size"]
    ids = rng.integers(vocab, size=(1, LENGTH), dtype=np.int32)
    ids[0, 0] = vocab - 1  # the last embedding row is where size mistakes show
    if case.has_experts():
        for i in range(LENGTH):
            trials = ids[:, :i + 1].repeat(candidates, axis=0)
            trials[:, i] = rng.choice(vocab, len(trials), replace=False)
            ids[0, i] = trials[router_margins(forward, trials)[:, i].argmax(), i]
    return ids
