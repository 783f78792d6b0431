"""Writes LoRA adapters with random factors for a Llama config, and prints the flags that serve them."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file


def projections(config: dict[str, int]) -> dict[str, tuple[int, int]]:
    """The rows and the columns of each of a layer's matrices."""
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    cached = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    return {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (cached, hidden),
        "self_attn.v_proj": (cached, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
    }


def write_adapter(folder: Path, config: dict[str, int], rank: int, targets: list[str]) -> None:
    factors = {}
    for name, (rows, cols) in projections(config).items():
        if not any(target in name for target in targets):
            continue
        for layer in range(config["num_hidden_layers"]):
            module = f"base_model.model.model.layers.{layer}.{name}"
            factors[f"{module}.lora_A.weight"] = torch.randn(rank, cols) / cols**0.5
            factors[f"{module}.lora_B.weight"] = torch.randn(rows, rank) / 100
    folder.mkdir(parents=True, exist_ok=True)
    save_file(factors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the model's config.json")
    parser.add_argument("folder", type=Path, help="where the adapters go")
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--targets", nargs="+", default=["proj"], help="parts of the projections' names")
    args = parser.parse_args()
    for name in map("adapter{}".format, range(args.count)):
        write_adapter(args.folder / name, json.loads(args.config.read_text()), args.rank, args.targets)
        print(f"--adapter {name}={args.folder / name}")


if __name__ == "__main__":
    main()
