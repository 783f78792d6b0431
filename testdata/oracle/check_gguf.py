"""Checks real models, converted and quantized by llama.cpp, against transformers and `llama-perplexity`.

    PYTHONPATH=LLAMA_CPP/gguf-py python check_gguf.py CELER LLAMA_CPP_BIN ORIGINAL_DIR FILE.gguf...

The original is a Llama or a Granite with experts.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

TEXT = Path(__file__).parent / "../../docs/architecture.md"
QUESTION = "Why  is the sky blue?\r\nCafé, 你好 🙂 ½\n\n  1234567"
CONTEXT, CHUNKS, COMPARED_TOKENS = 512, 8, 128
MAX_LOGIT_ERROR, MAX_PERPLEXITY_ERROR = 1e-3, 0.01


def run(*command: Any) -> Any:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)


def dequantized(original: Path, file: Path) -> Any:
    """The original model, with the values that the file has."""
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)

    def take(name: str) -> Any:
        tensor = stored.pop(name)
        return torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type).copy())

    for name, weight in model.named_parameters():
        layer = "blk.{}.".format(*re.findall(r"\d+", name) or [""])
        if re.search("input_linear|gate_up_proj", name):
            values = torch.cat([take(f"{layer}ffn_{half}_exps.weight") for half in ["gate", "up"]], dim=1)
        elif "block_sparse_moe" in name:
            values = take(layer + ("ffn_gate_inp.weight" if "router" in name else "ffn_down_exps.weight"))
        else:
            values = take(names.get_name(name, try_suffixes=[".weight"]))
        if re.search("[qk]_proj", name):
            pairs = model.config.hidden_size // model.config.num_attention_heads // 2
            values = values.unflatten(0, (-1, pairs, 2)).transpose(1, 2).flatten(0, 2)
        weight.data = values.view_as(weight)
    assert not stored, list(stored)
    return model


def celer_logits(celer: str, file: Path, ids: list[int], precision: str) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        run(celer, "logit-trace", "-m", file, "--ids", ",".join(map(str, ids)), "--precision", precision,
            "--dump", f"{scratch}/logits")
        return load_file(f"{scratch}/logits")["logits"].clone()


def perplexity(ids: list[int], logits_of: Callable[[list[int]], Any]) -> float:
    """As llama.cpp's, it scores the second half of each chunk."""
    loss = 0.0
    for chunk in (ids[start:start + CONTEXT] for start in range(0, CHUNKS * CONTEXT, CONTEXT)):
        targets = torch.tensor(chunk[CONTEXT // 2 + 1:])
        loss += torch.nn.functional.cross_entropy(logits_of(chunk)[CONTEXT // 2:-1], targets).item()
    return math.exp(loss / CHUNKS)


def check(celer: str, tools: Path, original: Path, file: Path) -> bool:
    # AutoTokenizer would drop a step of SmolLM2's tokenizer.json.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(original)
    prompt = tokenizer.apply_chat_template([dict(role="user", content=QUESTION)], add_generation_prompt=True)
    reply = json.loads(run(celer, "generate", "-m", file, "-p", QUESTION, "-n", 1, "--json").stdout)
    has_same_ids = reply["prompt_ids"] == prompt["input_ids"]

    # llama.cpp's ids for Granite are not quite the original's, and all must score the same ones.
    text = ["-m", file, "-f", TEXT, "--no-escape"]
    ids = json.loads(run(tools / "llama-tokenize", *text, "--ids", "--no-parse-special").stdout)
    model, start = dequantized(original, file), ids[:COMPARED_TOKENS]
    expected = model(torch.tensor([start])).logits[0]
    error = (celer_logits(celer, file, start, "f32") - expected).abs().max().item()

    # On the CPU, llama.cpp's flash attention can take it 1% further from the exact figure.
    log = run(tools / "llama-perplexity", *text, "-c", CONTEXT, "--chunks", CHUNKS, "-fa", "off")
    theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", log.stderr + log.stdout)[0])
    ours = perplexity(ids, lambda chunk: celer_logits(celer, file, chunk, "fast"))
    exact = perplexity(ids, lambda chunk: model(torch.tensor([chunk])).logits[0])
    print(f"{file.name}: the same prompt ids: {has_same_ids}; the worst logit is off by {error:.1e}; "
          f"perplexity {ours:.3f}, llama.cpp's {theirs:.3f} and transformers' {exact:.3f}", flush=True)
    is_close = error <= MAX_LOGIT_ERROR and abs(ours / theirs - 1) <= MAX_PERPLEXITY_ERROR
    return bool(has_same_ids and is_close)


if __name__ == "__main__":
    celer, tools, original, *files = sys.argv[1:]
    with torch.inference_mode():
        sys.exit(not all([check(celer, Path(tools), Path(original), Path(file)) for file in files]))
