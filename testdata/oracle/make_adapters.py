"""Copies the tiny checkpoints, and gives each a LoRA adapter for every projection that its trainer can adapt.

    python make_adapters.py OUT_DIR [--only NAME...]
    celer doctor --oracle OUT_DIR --precision f32
"""

import argparse
import dataclasses
import re
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import peft
import torch
import transformers
from case import Case
from make_reference import auto_model, cases, error, load_hf, load_mlx, random_weight, save_mlx_adapter
from safetensors.numpy import save_file
from tokens import pick_tokens

TINY = Path(__file__).parent / "tiny"
# An adapter that moved the logits less than this could be ignored without failing.
MIN_EFFECT = 0.05
# The check is in float32, so routing needs only a narrow margin, and a few candidates are enough.
CANDIDATE_TOKENS = 4


def save_peft_adapter(case: Case, path: Path, rng: np.random.Generator) -> None:
    model = auto_model(case).from_pretrained(path, dtype=torch.float32)
    modules = [name for name, module in model.named_modules()
               if type(module) is torch.nn.Linear and ".layers." in name]
    if case.model_type == "nemotron_h":  # Mamba's fused kernel would bypass this module, so PEFT refuses it
        modules = [name for name in modules if not name.endswith("out_proj")]
    # Experts and most routers are no linear modules, so PEFT adapts their tensors.
    tensors = [name for name, _ in model.named_parameters()
               if re.search(r"experts\.\w+_proj$|\.(gate|router)\.weight$", name)
               and name.removesuffix(".weight") not in modules]
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules="|".join(modules), target_parameters=tensors,
                             alpha_pattern={r"experts\.down_proj": 3, r"gate\.weight": 1})
    model = peft.get_peft_model(model, config)
    for name, w in model.state_dict().items():
        if "lora_" in name:
            w.copy_(torch.from_numpy(random_weight(name, w.numpy(), case, rng)))
    model.save_pretrained(path / "adapter", save_embedding_layers=False)


def build(name: str, path: Path) -> None:
    plain = cases(0, name)[name]
    if plain.packing or "lora" in plain.extras:
        return
    case = dataclasses.replace(plain, extras=(*plain.extras, "lora"))
    save, load = (save_mlx_adapter, load_mlx) if case.quant else (save_peft_adapter, load_hf)
    shutil.rmtree(path, ignore_errors=True)
    shutil.copytree(TINY / name, path)
    rng = np.random.default_rng(0)
    save(case, path, rng)

    forward = load(case, path, "float32")
    ids = pick_tokens(forward, case, rng, CANDIDATE_TOKENS)
    logits = forward(ids)
    effect = error(logits, load(plain, path, "float32")(ids))["median"]
    print(f"{name}: the adapter moves the logits by {effect}", flush=True)
    assert effect >= MIN_EFFECT
    save_file({"tokens": ids[0], "logits": logits[0]}, path / "expected.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path, metavar="OUT_DIR")
    parser.add_argument("--only", nargs="+", choices=list(cases(0)), metavar="NAME")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    mx.disable_compile()  # pick_tokens reads values from inside compiled functions
    transformers.logging.disable_progress_bar()
    for name in args.only or cases(0):
        build(name, args.out_dir / name)


if __name__ == "__main__":
    main()
