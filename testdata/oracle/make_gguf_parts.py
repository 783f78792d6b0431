"""Writes what llama.cpp makes of each type's blocks, and of awkward texts with each kind of tokenizer.

    PYTHONPATH=LLAMA_CPP/gguf-py python make_gguf_parts.py PATH_TO_LLAMA_TOKENIZE
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import sentencepiece
import tokenizers
from gguf import TokenType

HERE = Path(__file__).parent
OUT = HERE / "converted"
SENTENCEPIECE = HERE / "../../crates/tokenizer/tests/data/bpe.model"
TYPES = ["F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K",
    "IQ4_NL", "IQ4_XS", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "MXFP4"]
ROWS, COLS = 2, 512
PRE_TOKENIZERS = ["gpt-2", "granite-docling", "modern-bert", "olmo", "phi-2", "roberta-bpe", "refact",
    "smollm", "starcoder", "chatglm-bpe", "dbrx", "smaug-bpe", "glm4", "glm5", "falcon3", "lfm2", "llama-bpe",
    "llama-v3", "llama3", "deepseek-r1-qwen", "megrez", "qwen2", "qwen35", "gpt-4o", "llama4", "minimax-m2",
    "pixtral", "tekken", "deepseek-llm", "deepseek-coder", "deepseek-v3", "minicpm5"]
TEXTS = [
    "I'M sure they'll say it's camelCase, HTTPServer or don'T.",
    " two  spaces\t\ttabs \n\n  lines\r\n end  ",
    "1234567 3.14159 x2y ١٢٣٤ ½ ²³",
    "path/to//file.rs:\n/// $ref = a+b; <tag> \"quoted\"...\n",
    "你好\uff0c世界\uff01こんにちは 한국어 Привет ภาษาไทย हिन्दी cafe\u0301 🙂🙂",
    "<s>a<added> b</s>  c <s",
]
ADDED = {"<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL, "<added>": TokenType.USER_DEFINED}


def write(path: Path, fill: Callable[[Any], None]) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def blocks(writer: Any) -> None:
    """Random bytes are a valid block, as long as its scales are of a sane size."""
    rng = np.random.default_rng(0)
    for name in TYPES:
        kind = gguf.GGMLQuantizationType[name]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        drawn: list[Any] = []
        while len(drawn) < ROWS * COLS // values:
            block = rng.integers(256, size=size, dtype=np.uint8)
            with np.errstate(all="ignore"):
                if 1e-3 < np.abs(gguf.dequantize(block, kind)).max() < 1e3:
                    drawn.append(block)
        data = np.concatenate(drawn).reshape(ROWS, -1)
        writer.add_tensor(name, data, raw_dtype=kind)
        writer.add_tensor(f"{name}.values", gguf.dequantize(data, kind))


def add_tokens(writer: Any, model: str, tokens: dict[str, Any]) -> None:
    tokens = tokens | ADDED
    writer.add_tokenizer_model(model)
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_bos_token_id(list(tokens).index("<s>"))
    writer.add_eos_token_id(list(tokens).index("</s>"))


def add_learned(writer: Any, model: str, texts: list[str], alphabet: list[str],
                tokens: dict[str, Any]) -> None:
    """It learns from texts that are not split, so that its merges show where a pre-tokenizer splits them."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    starts = [text[start:start + 6] for text in texts for start in range(len(text))]
    bpe.train_from_iterator(starts, tokenizers.trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=alphabet, show_progress=False))
    learned = json.loads(bpe.to_str())["model"]
    add_tokens(writer, model, tokens | dict.fromkeys(sorted(learned["vocab"]), TokenType.NORMAL))
    writer.add_token_merges([" ".join(pair) for pair in learned["merges"]])


def byte_level(pre: str) -> Callable[[Any], None]:
    def fill(writer: Any) -> None:
        spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        texts = [spell.pre_tokenize_str(text)[0][0] for text in TEXTS[:-1]]
        add_learned(writer, "gpt2", texts, spell.alphabet(), {})
        writer.add_tokenizer_pre(pre)
    return fill


def gemma4(writer: Any) -> None:
    fallback = {"<unk>": TokenType.UNKNOWN} | {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    lines = [line.replace(" ", "▁") for text in TEXTS[:3] for line in text.split("\n")]
    add_learned(writer, "gemma4", lines, ["\n"], fallback)
    writer.add_add_bos_token(True)


def scored_pieces(writer: Any) -> None:
    model = sentencepiece.SentencePieceProcessor(str(SENTENCEPIECE))
    ids = range(model.vocab_size())
    tests = {TokenType.UNKNOWN: model.IsUnknown, TokenType.CONTROL: model.IsControl,
             TokenType.BYTE: model.IsByte}
    kinds = [next((kind for kind, test in tests.items() if test(index)), TokenType.NORMAL) for index in ids]
    add_tokens(writer, "llama", dict(zip(map(model.IdToPiece, ids), kinds, strict=True)))
    writer.add_token_scores([*map(model.GetScore, ids), 0.0])


def token_ids(tool: str, fill: Callable[[Any], None]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch, "vocabulary.gguf"), fill)
        command = [tool, "-m", f"{scratch}/vocabulary.gguf", "--stdin", "--ids", "--no-escape"]
        runs = [subprocess.run(command, input=text.encode(), capture_output=True, check=True)
                for text in TEXTS]
    return json.dumps([json.loads(run.stdout) for run in runs], separators=(",", ":"))


def main() -> None:
    tool = sys.argv[1]
    write(OUT / "blocks.gguf", blocks)
    cases = []
    for name, fill in dict(gemma4=gemma4, llama=scored_pieces).items():
        write(OUT / f"{name}.gguf", fill)
        cases.append(f'{{"file": "{name}.gguf", "pre": ["default"], "ids": {token_ids(tool, fill)}}}')
    write(OUT / "gpt2.gguf", byte_level("gpt-2"))
    alike: dict[str, list[str]] = {}
    for pre in PRE_TOKENIZERS:
        alike.setdefault(token_ids(tool, byte_level(pre)), []).append(pre)
    cases += [f'{{"file": "gpt2.gguf", "pre": {json.dumps(names)}, "ids": {ids}}}'
              for ids, names in alike.items()]
    lines = ",\n".join(cases)
    (OUT / "token_ids.json").write_text(f'{{"texts": {json.dumps(TEXTS)},\n"cases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
