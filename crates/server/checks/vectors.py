"""Checks that real embedders and rerankers give sentence-transformers' results, on ordinary and awkward text.

In float32 every value must be within 1e-4. By default an embedding must have a cosine of 0.999, and a score
must be within 0.01.
"""

import argparse
import asyncio
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from serving import arguments, fetch, serve

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
MAX_DIFFERENCE, MIN_COSINE, MAX_SCORE_DIFFERENCE = 1e-4, 0.999, 0.01
MANUAL = Path(__file__).parents[3] / "docs" / "server.md"
QUERIES = ["How do I require an API key?", "", "why " * 700]
AWKWARD = [
    "", " ", "a", "\n\t\r\n", "  spaces around  ", "UPPER and MiXeD", "café cafe\u0301 naïve İstanbul ẞ ﬁ",
    "你好、世界。日本語のテキスト", "한국어 문장", "مرحبا بالعالم", "שלום עולם", "नमस्ते दुनिया",
    "ΟΔΥΣΣΕΥΣ Привет", "🙂👩\u200d👧🇫🇷", "zero\u200bwidth\u00a0no\u00adbreak\ufeff", "nul\x00bell\x07\ufffd",
    "\uff26\uff35\uff2c\uff2c ① ㎏ ½", "[CLS] one [SEP] two [MASK] [PAD] [UNK]",
    "<s> one </s> two <mask> <pad> <unk>", "x" * 300, "!?" * 400, "https://example.com/a?b=c&d=%20e",
    "def f(x):\n\treturn {'a': x ** 2}", "3.14159 1,000,000 -2e-9",
    *("word " * count for count in [125, 126, 127, 253, 254, 255, 382, 383, 510, 511, 5000]),
]  # fmt: skip


def texts() -> list[str]:
    return AWKWARD + MANUAL.read_text().split("\n\n")[:60]


def post(url: str, path: str, body: dict[str, Any]) -> Any:
    return json.loads(asyncio.run(fetch(url, path, body | {"truncate": True})))


def embeddings(url: str) -> Any:
    return np.array([item["embedding"] for item in post(url, "/v1/embeddings", {"input": texts()})["data"]])


def scores(url: str, query: str) -> list[float]:
    results = post(url, "/v1/rerank", {"query": query, "documents": texts()})["results"]
    return [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]


def check_embedder(args: argparse.Namespace) -> bool:
    expected = SentenceTransformer(args.model, device="cpu").encode(texts())
    with serve(args, "--precision", "f32") as server:
        difference = abs(embeddings(server.url) - expected).max()
    with serve(args) as server:
        cosine = torch.cosine_similarity(torch.tensor(embeddings(server.url)), torch.tensor(expected)).min()
    print(f"{args.model}: within {difference:.1e} in f32; by default, a cosine of at least {cosine:.5f}")
    return bool(difference <= MAX_DIFFERENCE and cosine >= MIN_COSINE)


def check_reranker(args: argparse.Namespace) -> bool:
    reranker = CrossEncoder(args.model, device="cpu", activation_fn=torch.nn.Sigmoid())
    expected = np.array([reranker.predict([(query, text) for text in texts()]) for query in QUERIES])
    differences = []
    for precision in ["f32", "fast"]:
        with serve(args, "--precision", precision) as server:
            found = np.array([scores(server.url, query) for query in QUERIES])
        differences.append(abs(found - expected).max())
    print(f"{args.model}: scores within {differences[0]:.1e} in f32, and {differences[1]:.1e} by default")
    return bool(differences[0] <= MAX_DIFFERENCE and differences[1] <= MAX_SCORE_DIFFERENCE)


def main() -> None:
    parser = arguments(__doc__)
    parser.set_defaults(model=None)
    args = parser.parse_args()
    passed = True
    for model in [args.model] if args.model else MODELS:
        args.model = model
        is_reranker = "cross-encoder" in model or "rerank" in model.lower()
        passed &= check_reranker(args) if is_reranker else check_embedder(args)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
