"""Converts reference checkpoints with llama.cpp's converter.

    PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py python make_gguf.py OUT_DIR [--only KIND/NAME...]

OUT_DIR becomes an oracle for `celer doctor`. `converted/` gets the same files, each stored as zstd's
difference from its case's safetensors.
"""

import argparse
import copy
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gguf
import numpy as np
import torch
import transformers
import zstandard
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class
from conversion.base import TextModel
from conversion.bert import BertModel
from conversion.deepseek import DeepseekV4Model
from safetensors.torch import load_file, save_file

from case import Json
from gguf_cases import CASES, Conversion

HERE = Path(__file__).parent
EXPECTED_FILES = ["expected.*", "draft_*", "seen.*", "conversations.json"]
VOCABULARIES = dict(BPE=TextModel._set_vocab_gpt2, WordPiece=BertModel.set_vocab,
                    Unigram=BertModel._xlmroberta_set_vocab)
ZSTD_LEVEL, ZSTD_WINDOW_LOG = 19, 23


def read_json(path: Path) -> Json:
    return dict(json.loads(path.read_text()))


def edit(folder: Path, settings: Json, change_tensors: Any) -> None:
    config = read_json(folder / "config.json")
    config.get("text_config", config).update(settings)
    (folder / "config.json").write_text(json.dumps(config))
    if change_tensors:
        weights = folder / "model.safetensors"
        tensors = {name: w.clone() for name, w in load_file(weights).items()}
        save_file(change_tensors(tensors), weights, metadata={"format": "pt"})


def write_logits(folder: Path, out: Path) -> None:
    sees = "vision_config" in read_json(folder / "config.json")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True,
                                         attn_implementation="eager", experts_implementation="eager")
    assert not any(report.values()), report
    tokens = load_file(folder / "expected.safetensors")["tokens"]
    logits = model(tokens[None].long(), use_cache=False).logits[0]
    save_file(dict(tokens=tokens, logits=logits.contiguous()), out / "expected.safetensors")


def write_vectors(folder: Path, out: Path) -> None:
    """A GGUF file has no prompts, no limit on length but its context, and no position for RoBERTa's
    padding. Its vectors have length one."""
    expected = read_json(folder / "expected.json")
    kept = [index for index, text in enumerate(expected["texts"][:-1]) if "<pad>" not in text]
    expected["texts"] = [expected["texts"][index] for index in kept]
    vectors = np.array(expected["vectors"])[kept]
    if name := expected.pop("prompt_name", None):
        prompt = read_json(folder / "config_sentence_transformers.json")["prompts"][name]
        expected["texts"] = [prompt + text for text in expected["texts"]]
    if "query" not in expected:
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    expected["vectors"] = [[float(f"{x:.7g}") for x in row] for row in vectors]
    (out / "expected.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n")


def write_dense_experts(model: Any, layer: int, projection: str, key: Any) -> list[str]:
    """DeepSeek V4's converter takes only MXFP4 experts, and the tiny ones are narrower than a block."""
    experts = range(model.hparams["n_routed_experts"])
    names = [f"layers.{layer}.ffn.experts.{expert}.{projection}.weight" for expert in experts]
    stack = torch.stack([model.model_tensors[name]() for name in names])
    model.gguf_writer.add_tensor(model.format_tensor_name(key, layer), stack.float().numpy())
    return names


def spell_for_converter(folder: Path, spellings: Json) -> Json:
    """Fills in what the converter wants of a published checkpoint, and returns the config for it to read."""
    config, tokenizer = ModelBase.load_hparams(folder, False), read_json(folder / "tokenizer.json")
    # transformers respells these as it reads them.
    kept = {key: spellings[key] for key in ["global_head_dim", "layer_types"] if key in spellings}
    config.get("text_config", config).update(kept)
    if config["model_type"] == "gemma4_unified":
        config["audio_config"] = dict(audio_embed_dim=8, rms_norm_eps=1e-6)
    if tokenizer["model"]["type"] == "Unigram":
        tokenizer["normalizer"] = dict(type="Sequence", normalizers=[], precompiled_charsmap="")
    # Gemma's converters cut off the rows that have no token.
    if config["model_type"].startswith("gemma") and "vision_config" in config:
        added = tokenizer["added_tokens"]
        first = max(len(tokenizer["model"]["vocab"]), added[-1]["id"] + 1)
        added += [added[-1] | dict(id=index, content=f"<unused{index}>")
                  for index in range(first, config["text_config"]["vocab_size"])]
    if "CausalLM" in config["architectures"][0] and (folder / "expected.json").exists():
        (folder / "README.md").write_text("# Qwen3-Reranker\n")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return dict(config)


def add_keys(writer: Any, keys: Json) -> None:
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32,
              list: writer.add_array}
    for key, value in keys.items():
        whole = key if key.startswith("tokenizer.") else f"{writer.arch}.{key}"
        writer.kv_data[0].pop(whole, None)
        adders[type(value)](whole, value)


def convert(folder: Path, config: Json, file: Path, keys: Json, has_head: bool = False) -> None:
    is_tower = file.name == "mmproj.gguf"
    architecture = get_model_architecture(config, ModelType.MMPROJ if is_tower else ModelType.TEXT)
    converter = get_model_class(architecture, mmproj=is_tower)
    converter.no_mtp = not has_head and converter.supports_mtp_export
    kind = gguf.LlamaFileType["MOSTLY_F16" if config.get("dtype") == "float16" else "MOSTLY_BF16"]
    with patch.object(ModelBase, "load_hparams", staticmethod(lambda *_, **__: copy.deepcopy(config))):
        model = converter(folder, kind, file, eager=True, model_name=file.parent.name,
                          sentence_transformers_dense_modules=True)
        # Mistral 3's converter hands the work to another.
        model = getattr(model, "impl", model)
        if not is_tower:
            set_vocab = VOCABULARIES[read_json(folder / "tokenizer.json")["model"]["type"]]
            model.set_vocab = lambda: set_vocab(model)
        # Pixtral's projector numbers its matrices as if they were layers, of which a tiny tower has too few.
        model.tensor_map = gguf.get_tensor_name_map(model.model_arch, max(model.block_count, 3))
        model.prepare_tensors()
        model.prepare_metadata(vocab_only=False)
    writer = model.gguf_writer
    add_keys(writer, keys)
    writer.write_header_to_file(path=file)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make(name: str, case: Conversion, out: Path) -> None:
    """Writes the case's GGUF files, and its expected results if those differ from the checkpoint's."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(HERE / name, Path(scratch, out.name))
        if case.changed_config:
            edit(folder, case.changed_config, case.changed_tensors)
            write_logits(folder, out)
        if name.startswith("pooled/"):
            write_vectors(folder, out)
        edit(folder, case.config, case.tensors)
        config = spell_for_converter(folder, case.config)
        convert(folder, config, out / "model.gguf", case.keys, name.startswith("heads/"))
        if name.startswith("vision/"):
            convert(folder, config, out / "mmproj.gguf", case.tower_keys)


def store(name: str, out: Path) -> None:
    stored = HERE / "converted" / name
    shutil.rmtree(stored, ignore_errors=True)
    shutil.copytree(out, stored, ignore=shutil.ignore_patterns("*.gguf"))
    weights = b"".join(path.read_bytes() for path in sorted((HERE / name).glob("model*.safetensors")))
    compressor = zstandard.ZstdCompressor(
        dict_data=zstandard.ZstdCompressionDict(weights, dict_type=zstandard.DICT_TYPE_RAWCONTENT),
        compression_params=zstandard.ZstdCompressionParameters.from_level(
            ZSTD_LEVEL, window_log=ZSTD_WINDOW_LOG, write_checksum=True))
    for file in out.glob("*.gguf"):
        (stored / f"{file.name}.zst").write_bytes(compressor.compress(file.read_bytes()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", metavar="KIND/NAME")
    args = parser.parse_args()
    # The converter knows a pre-tokenizer by the ids that a published vocabulary gives.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    DeepseekV4Model._write_mxfp4_expert_tensor = write_dense_experts
    for name in args.only or CASES:
        out = args.out / name
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True)
        with torch.inference_mode():
            make(name, CASES[name], out)
        store(name, out)
        for file in (file for pattern in EXPECTED_FILES for file in (HERE / name).glob(pattern)):
            if not (out / file.name).exists():
                shutil.copy(file, out)
    shutil.copytree(HERE / "vision" / "pictures", args.out / "vision" / "pictures", dirs_exist_ok=True)


if __name__ == "__main__":
    main()
