"""Records what transformers does, for this crate's tests to compare against.

    pip install transformers sentencepiece protobuf
    python record_sentencepiece.py
"""

import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
from transformers import AutoTokenizer

HERE = Path(__file__).parent

PROSE = """The quick brown fox jumps over the lazy dog, and then the dog sleeps in the sun.
A tokenizer turns text into numbers; the model turns those numbers into other numbers.
    def hello(name):        return "hello " + name    # there, then, these, those
In 2024 the café sold 1,000 small cakes to the people who were waiting there."""
TEXTS = [
    "",
    "hello there",
    " the  dog   sleeps ",
    "\n\tthe café 社区 😀 1,000\n",
    "<s>the dog</s> then<s> these",
    "<|im_start|>user\nthe fox<|im_end|>\n<|im_start|> the <think>dog</think> sun",
    "a<sep>b <sep> the <ctl>dog",
    "\uff21 \ufb01ne ▁dog",
    PROSE,
]
# The SentencePiece model, config.json's model_type, and tokenizer_config.json.
SENTENCEPIECE: list[tuple[str, str, dict[str, Any]]] = [
    ("bpe", "llama", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}),
    ("bpe", "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_eos_token": True}),
    ("bpe", "llama", {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False}),
    ("bpe", "llama", {}),
    ("bpe", "llama", {"tokenizer_class": "LlamaTokenizer", "additional_special_tokens": None}),
    ("bpe", "llama", {"additional_special_tokens": None}),
    ("bpe", "gemma", {"additional_special_tokens": None}),
    ("bpe", "mistral", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}),
    ("bpe", "phi3", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
    ("bpe", "gemma", {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True}),
    ("bpe", "iquestloopcoder", {"tokenizer_class": "IQuestCoderTokenizer", "add_prefix_space": False}),
    ("bpe", "llama", {"tokenizer_class": "TokenizersBackend", "add_bos_token": True}),
    ("unprefixed", "iquestloopcoder", {"tokenizer_class": "IQuestCoderTokenizer"}),
    ("unigram", "llama", {"tokenizer_class": "TokenizersBackend"}),
    ("unigram", "llama", {"tokenizer_class": "TokenizersBackend", "legacy": False}),
]
SPECIAL = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "additional_special_tokens": ["<|im_start|>", "<|im_end|>"],
}


def write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def train(name: str, scratch: Path) -> int:
    """Writes NAME.model and returns its size."""
    rules = scratch / "rules.tsv"
    rules.write_text("FF21\t41\nFB01\t66 69\n")
    llama = {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True}
    llama |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options = {
        "bpe": llama,
        "unprefixed": llama | {"add_dummy_prefix": False},
        "unigram": {"model_type": "unigram", "vocab_size": 60, "normalization_rule_tsv": rules.name},
    }[name]
    model = io.BytesIO()
    with contextlib.chdir(scratch):
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.splitlines()),
            model_writer=model,
            user_defined_symbols=["<sep>"],
            control_symbols=["<ctl>"],
            allow_whitespace_only_pieces=True,
            minloglevel=2,
            **options,
        )
    (HERE / f"{name}.model").write_bytes(model.getvalue())
    return int(sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).vocab_size())


def record_sentencepiece(scratch: Path) -> None:
    sizes = {name: train(name, scratch) for name in ("bpe", "unprefixed", "unigram")}
    cases = []
    for name, model_type, config in SENTENCEPIECE:
        added = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
        files = {
            "config.json": {"model_type": model_type},
            "tokenizer_config.json": {k: v for k, v in (SPECIAL | config).items() if v is not None},
            "added_tokens.json": {token: sizes[name] + index for index, token in enumerate(added)},
        }
        for file, content in files.items():
            write(scratch / file, content)
        shutil.copy(HERE / f"{name}.model", scratch / "tokenizer.model")
        tokenizer = AutoTokenizer.from_pretrained(scratch)
        ids = [tokenizer.encode(text) for text in TEXTS]
        decoded = [tokenizer.decode(row, skip_special_tokens=True) for row in ids]
        cases.append({"model": f"{name}.model", "files": files, "ids": ids, "decoded": decoded})
    lines = ",\n".join(json.dumps(case, ensure_ascii=False) for case in cases)
    text = f'{{"texts": {json.dumps(TEXTS, ensure_ascii=False)},\n"cases": [\n{lines}]}}\n'
    (HERE / "sentencepiece.json").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record_sentencepiece(Path(folder))
