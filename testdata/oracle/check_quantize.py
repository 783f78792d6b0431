#!/usr/bin/env python3
"""Check that mlx-lm loads what `celer quantize` writes, and computes the logits that celer does."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
from safetensors.numpy import load_file

TINY = Path(__file__).parent / "tiny"
TOLERANCE = 1e-4
# mlx-lm rounds Gemma's embedding scale to bf16.
GEMMA_TOLERANCE = 2e-3
# mlx-lm's Qwen2 has no `head_dim`, and its longrope no short factors. `qwen2_yarn` and `phi3_long` stand in.
# Its GLMs have dense layers only at the start, and an indexer in every layer.
# It lacks the other three model types.
LEFT_OUT = {"qwen2", "phi3", "glm4_moe_lite", "glm_moe_dsa", "deepseek_v4", "idefics3", "qwen4_exp"}


def avoid_departures(path: Path) -> None:
    """Turn off what mlx-lm ignores: two families' windows, and yarn's `truncate: false`."""
    config = json.loads(path.read_text().replace('"truncate": false', '"truncate": true'))
    if config["model_type"] in ("gemma2", "mistral"):
        config["sliding_window"] = 48
    path.write_text(json.dumps(config))


def distance(celer: str, case: Path, flags: list[str]) -> float:
    reference = "draft_1.safetensors" if case.parent.name == "heads" else "expected.safetensors"
    tokens = load_file(case / reference)["tokens"]
    with tempfile.TemporaryDirectory() as scratch:
        out, dump = f"{scratch}/out", f"{scratch}/logits.safetensors"
        ids = ",".join(map(str, tokens))
        subprocess.run([celer, "quantize", "-m", case, "-o", out, *flags], check=True, capture_output=True)
        avoid_departures(Path(out, "config.json"))
        subprocess.run([celer, "logit-trace", "-m", out, "--ids", ids, "--width", "48", "--backend", "cpu",
                        "--precision", "f32", "--dump", dump], check=True, capture_output=True)
        model = mlx_lm.load(out)[0]
        model.set_dtype(mx.float32)
        theirs, ours = np.array(model(mx.array(tokens[None])))[0], load_file(dump)["logits"]
    return float((np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("celer", help="the binary")
    celer = parser.parse_args().celer
    cases = sorted(case.name for case in TINY.iterdir() if not case.name.startswith("mlx_"))
    runs = [(name, ["--bits", "4", "--group-size", "32"]) for name in cases if name not in LEFT_OUT]
    runs += [("llama3", ["--bits", str(bits)]) for bits in (2, 3, 5, 6, 8)]
    runs += [(name, ["--mode", mode]) for name in ("llama", "qwen3_moe")
             for mode in ("mxfp4", "mxfp8", "nvfp4")]
    runs += [("mlx_iquestloopcoder_q4", ["--bits", "3"])]
    # mlx-lm must not stumble over the draft heads that these keep.
    with_heads = ("qwen3_5_trained", "qwen3_5_moe", "qwen3_next", "glm4_moe", "deepseek_v3")
    runs += [(f"../heads/{name}", ["--group-size", "32"]) for name in with_heads]
    failed = []
    for name, flags in runs:
        error = distance(celer, TINY / name, flags)
        print(name, *flags, f"{error:.1e}", flush=True)
        if not error <= (GEMMA_TOLERANCE if "gemma" in name else TOLERANCE):
            failed.append(name)
    if failed:
        raise SystemExit(f"mlx-lm disagrees on: {' '.join(failed)}")


if __name__ == "__main__":
    main()
