"""`embed` and `rerank`."""

import json
import subprocess

import numpy as np

from . import COMMAND, ORACLE

TEXTS = ["the sky is blue", "bread", "a much longer text than the others are"]


def test_embeddings_are_the_commands_in_an_array(embedder):
    command = [*COMMAND, "embed", "-m", ORACLE / "pooled/bert", "--backend", "cpu", "--precision", "f32"]
    printed = subprocess.run(command, input="\n".join(TEXTS), capture_output=True, text=True, check=True)
    expected = np.float32([json.loads(line)["embedding"] for line in printed.stdout.splitlines()])
    vectors = embedder.embed(np.array(TEXTS))
    assert (vectors.dtype, vectors.flags.writeable, vectors.flags.aligned) == (np.float32, True, True)
    np.testing.assert_array_equal(vectors, expected)


def test_the_shape_follows_the_input(embedder):
    assert embedder.embed([]).shape == (0, embedder.dimensions)
    assert embedder.embed(TEXTS, dimensions=4).shape == (3, 4)
    np.testing.assert_array_equal(embedder.embed(TEXTS[1]), embedder.embed(TEXTS)[1])
    assert embedder.embed(["word " * 5000], truncate=True).shape == (1, embedder.dimensions)


def test_documents_are_ranked_best_first(reranker):
    ranked = reranker.rerank("sky", iter(TEXTS))
    assert sorted((one.index, one.document) for one in ranked) == list(enumerate(TEXTS))
    assert ranked[0].score > ranked[1].score > ranked[2].score
    assert [reranker.rerank("sky", [one.document])[0].logit for one in ranked] == [
        one.logit for one in ranked
    ]
    assert reranker.rerank("sky", []) == []
