"""Measures embeddings a second over HTTP, beside peers, on texts of 8 to 200 tokens in batches of 32.

The contestants take turns, and each figure is the median of their rounds. A library runs in this process,
tokenizing included. It is timed with the same batches, and again with all the texts sorted by length, which
spares it most of its padding.
"""

import argparse
import http.client
import json
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from serving import arguments, serve
from transformers import AutoConfig, AutoModel, AutoTokenizer

BATCH, SHORTEST, LONGEST = 32, 8, 200
MANUAL = Path(__file__).parents[3] / "docs" / "server.md"

Batch = list[str]
Contestant = Callable[[list[Batch]], object]


def draw_texts(tokenizer: Any, count: int) -> list[str]:
    """Runs of the manual's words, whose lengths in tokens are spread evenly."""
    words = [word for word in MANUAL.read_text().split() if word.strip(",.").isalpha()]
    lengths = [len(ids) for ids in tokenizer(words, add_special_tokens=False).input_ids]
    generator, texts = random.Random(0), []
    for _ in range(count):
        room = generator.randint(SHORTEST, LONGEST) - tokenizer.num_special_tokens_to_add()
        start = end = generator.randrange(len(words) - LONGEST)
        while lengths[end] <= room:
            room -= lengths[end]
            end += 1
        texts.append(" ".join(words[start:end]))
    return texts


def over_http(url: str, clients: int, encoding: str) -> Contestant:
    def client(batches: list[Batch]) -> None:
        connection = http.client.HTTPConnection(urlsplit(url).netloc)
        for batch in batches:
            body = json.dumps({"input": batch, "encoding_format": encoding}).encode()
            connection.request("POST", "/v1/embeddings", body, {"content-type": "application/json"})
            assert len(json.load(connection.getresponse())["data"]) == len(batch)
        connection.close()

    def run(batches: list[Batch]) -> None:
        with ThreadPoolExecutor(clients) as threads:
            list(threads.map(client, [batches[first::clients] for first in range(clients)]))

    return run


def sentence_transformers(args: argparse.Namespace, _tokenizer: Any) -> Contestant:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(args.model, device="cpu")
    return lambda batches: [model.encode(batch) for batch in batches]


def transformers_bf16(args: argparse.Namespace, tokenizer: Any) -> Contestant:
    """On a CUDA GPU, with random weights."""
    import torch

    model = AutoModel.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.bfloat16).cuda().eval()

    def embed(batch: Batch) -> Any:
        inputs = tokenizer(batch, padding=True, return_tensors="pt").to("cuda")
        with torch.inference_mode():
            mask = inputs.attention_mask[..., None]
            return ((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)).float().cpu()

    return lambda batches: [embed(batch) for batch in batches]


def onnx_runtime(args: argparse.Namespace, tokenizer: Any) -> Contestant:
    import onnxruntime

    session = onnxruntime.InferenceSession(args.onnx)

    def embed(batch: Batch) -> Any:
        inputs = dict(tokenizer(batch, padding=True, return_tensors="np", return_token_type_ids=True))
        mask = inputs["attention_mask"][..., None].astype("float32")
        return (session.run(None, inputs)[0] * mask).sum(1) / mask.sum(1)

    return lambda batches: [embed(batch) for batch in batches]


LIBRARIES = {"sentence-transformers": sentence_transformers, "transformers": transformers_bf16}


def in_batches(texts: list[str]) -> list[Batch]:
    return [texts[first : first + BATCH] for first in range(0, len(texts), BATCH)]


def race(entries: dict[str, tuple[Contestant, list[Batch]]], rounds: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in entries}
    for contestant, batches in entries.values():
        contestant(batches)
    for _ in range(rounds):
        for name, (contestant, batches) in entries.items():
            # The last contestant's threads may still be spinning.
            time.sleep(0.3)
            start = time.perf_counter()
            contestant(batches)
            rates[name].append(BATCH * len(batches) / (time.perf_counter() - start))
    for name, found in rates.items():
        print(f"{name:40} {statistics.median(found):8.1f} texts/s ({min(found):.1f} to {max(found):.1f})")


def main() -> None:
    parser = arguments(__doc__)
    parser.set_defaults(model="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--library", choices=[*LIBRARIES, "none"], default="sentence-transformers")
    parser.add_argument("--onnx", metavar="FILE", help="the same model, for ONNX Runtime")
    parser.add_argument("--peer", metavar="URL", help="another server with the same model")
    parser.add_argument("--clients", type=int, nargs="+", default=[1])
    parser.add_argument("--encoding", choices=["base64", "float"], default="base64")
    parser.add_argument("--batches", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = draw_texts(tokenizer, BATCH * args.batches)
    as_drawn, by_length = in_batches(texts), in_batches(sorted(texts, key=len))
    print(f"{statistics.mean(map(len, tokenizer(texts).input_ids)):.1f} tokens a text")
    libraries = {name: load(args, tokenizer) for name, load in LIBRARIES.items() if name == args.library}
    if args.onnx:
        libraries["ONNX Runtime"] = onnx_runtime(args, tokenizer)
    with serve(args) as server:
        servers = {"celer": server.url} | ({"the peer": args.peer} if args.peer else {})
        entries = {
            f"{name}, {clients} at a time": (over_http(url, clients, args.encoding), as_drawn)
            for name, url in servers.items()
            for clients in args.clients
        }
        for name, library in libraries.items():
            entries |= {name: (library, as_drawn), f"{name}, sorted": (library, by_length)}
        race(entries, args.rounds)


if __name__ == "__main__":
    main()
