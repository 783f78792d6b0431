#!/usr/bin/env python3
"""Write what mx.quantize gives for a few awkward rows, in every mode."""

import argparse

import mlx.core as mx
import numpy as np

SETTINGS = [*(("affine", bits, 64) for bits in (2, 3, 4, 5, 6, 8)), ("affine", 4, 32), ("affine", 4, 128),
            ("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_file")
    parser.add_argument("--rows", type=int, default=4, help="how many random rows to add")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    noise, ramp = rng.standard_normal(128), np.arange(128.0)
    awkward = [noise * 0, np.full(128, 0.3), np.abs(noise) + 1, -np.abs(noise), noise * 1e-9, noise * 9000,
               (ramp % 16 - 8) * 0.75, (ramp % 25 - 12) / 4, np.where(ramp % 16, noise * 1e-4, 448),
               np.where(ramp % 16, noise * 1e-2, 448 / 1024 * (1 + 2**-23)), noise * 1.8e-4]
    spreads = 2 ** rng.uniform(-12, 4, (args.rows, 1))
    values = np.concatenate([awkward, rng.standard_normal((args.rows, 128)) * spreads])
    tensors = {}
    for dtype in ("float32", "float16", "bfloat16"):
        tensors[dtype] = mx.array(values).astype(getattr(mx, dtype))
        for mode, bits, group in SETTINGS:
            parts = mx.quantize(tensors[dtype], group, bits, mode=mode)
            tensors[f"{dtype} {mode} {bits} {group}"] = mx.concatenate([p.view(mx.uint8) for p in parts], -1)
    mx.save_safetensors(args.out_file, tensors)


if __name__ == "__main__":
    main()
