#!/usr/bin/env python3
"""Check that mlx-vlm loads the towers that `celer quantize` writes, and agrees with transformers."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_vlm.utils import load_model
from PIL import Image
from safetensors.numpy import load_file

from make_vision import families, make_processor

VISION = Path(__file__).parent / "vision"
# A tower is not quantized, but the text model is.
FEATURE_TOLERANCE, LOGIT_TOLERANCE = 1e-3, 0.05
# mlx-vlm rounds some positions wrongly if a tile's side is no power of two. `idefics3` stands in.
LEFT_OUT = {"smolvlm"}
# Its masks for these are not transformers', so only their features are compared.
OTHER_MASKS = {"gemma3", "gemma4", "gemma4_unified"}


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def distances(celer: str, case: Path) -> tuple[float, float]:
    """Those of the tower's features and of the logits."""
    messages = json.loads((case / "conversations.json").read_text())[0]["messages"]
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        subprocess.run(
            [celer, "quantize", "-m", case, "-o", out, "--bits", "8", "--group-size", "32"],
            check=True,
            capture_output=True,
        )
        model, processor = load_model(out), make_processor(families()[case.name])
        model.set_dtype(mx.float32)
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        picture = Image.open(case / messages[0]["content"][0]["path"])
        inputs = processor(text=[prompt], images=[[picture]], return_tensors="np")
        inputs = {name: mx.array(value) for name, value in inputs.items() if name != "attention_mask"}
        embeddings = np.array(model.get_input_embeddings(**inputs).inputs_embeds[0])
        features = embeddings[np.array(inputs["input_ids"][0]) == processor.tokenizer.image_token_id]
        if case.name == "gemma3":
            # Its text model scales them later.
            features *= features.shape[1] ** 0.5
        logits = np.array(model(**inputs, mask=None).logits[0, -1])
    seen = load_file(case / "seen.safetensors")
    return distance(features, seen["0.features"][:, : features.shape[1]]), distance(
        logits, seen["0.logits"][0]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("celer", help="the binary")
    celer = parser.parse_args().celer
    failed = []
    for case in sorted(config.parent for config in VISION.glob("*/config.json")):
        if case.name in LEFT_OUT:
            continue
        in_features, in_logits = distances(celer, case)
        print(case.name, f"{in_features:.1e} {in_logits:.1e}", flush=True)
        if not (
            in_features <= FEATURE_TOLERANCE and (in_logits <= LOGIT_TOLERANCE or case.name in OTHER_MASKS)
        ):
            failed.append(case.name)
    if failed:
        raise SystemExit(f"mlx-vlm disagrees on: {' '.join(failed)}")


if __name__ == "__main__":
    main()
