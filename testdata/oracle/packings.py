"""Rewrites a dense checkpoint in the packed layouts that transformers reads through other packages."""

import json
import re
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

# A tensor's name and values -> the tensors that replace it, and the values that they stand for.
Pack = Callable[[str, Tensor], tuple[dict[str, Tensor], Tensor]]

PROJECTIONS = r"layers\..*_proj\.weight$"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass
class Packing:
    pack: Pack
    config: dict[str, Any]  # becomes quantization_config
    pattern: str = PROJECTIONS


def words(codes: Tensor, bits: int) -> Tensor:
    """Each row of codes as a little-endian bit stream in int32 words."""
    stream = (codes.numpy().astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8)) & 1
    packed = np.packbits(stream.reshape(len(codes), -1), axis=-1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def integers(w: Tensor, bits: int, group: int, symmetric: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Codes [out, in], scales and zero points [out, in / group], and the values scale * (code - zero)."""
    top, groups = 2**bits - 1, w.float().unflatten(-1, (-1, group))
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).to(w.dtype)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, top)
    codes = (groups / scales + zeros).round().clamp(0, top)
    return codes.flatten(-2), scales[..., 0], zeros[..., 0], ((codes - zeros) * scales).flatten(-2)


def awq(name: str, w: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    def woven(codes: Tensor) -> Tensor:
        return words(codes.T.unflatten(-1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(-2), 4)

    codes, scales, zeros, values = integers(w, 4, 64, symmetric=False)
    stored = dict(qweight=woven(codes), qzeros=woven(zeros), scales=scales.T)
    return {name.removesuffix("weight") + leaf: t for leaf, t in stored.items()}, values


def gptq(name: str, w: Tensor, bits: int, group: int, symmetric: bool) -> tuple[dict[str, Tensor], Tensor]:
    group = w.shape[1] if group < 0 else group
    codes, scales, zeros, values = integers(w, bits, group, symmetric)
    stored = dict(qweight=words(codes, bits).T, qzeros=words(zeros.T - 1, bits), scales=scales.T,
                  g_idx=torch.arange(w.shape[1], dtype=torch.int32) // group, bias=torch.zeros_like(w[:, 0]))
    return {name.removesuffix("weight") + leaf: t for leaf, t in stored.items()}, values


def gptq_desc_act(name: str, w: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Groups that are scattered over each row, in the same way for the projections that share an input."""
    shared_input = re.sub(r"([qkv]|gate|up)_proj", "", name)
    generator = torch.Generator().manual_seed(zlib.crc32(shared_input.encode()))
    order = torch.randperm(w.shape[1], generator=generator)
    place = order.argsort()
    codes, scales, zeros, values = integers(w[:, order], 4, 32, symmetric=False)
    stored = dict(qweight=words(codes[:, place], 4).T, qzeros=words(zeros.T - 1, 4), scales=scales.T,
                  g_idx=(place // 32).int())
    return {name.removesuffix("weight") + leaf: t for leaf, t in stored.items()}, values[:, place]


def compressed(name: str, w: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Symmetric in the MLPs, and with zero points in attention."""
    symmetric = "mlp" in name
    codes, scales, zeros, values = integers(w, 4, 32, symmetric)
    stored = dict(packed=words(codes, 4), scale=scales, shape=torch.tensor(w.shape))
    if not symmetric:
        stored["zero_point"] = words(zeros.T, 4).T
    return {f"{name}_{leaf}": t for leaf, t in stored.items()}, values


def fp8(name: str, w: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Blocks of 128 by 128, of which the last in each direction may be cut."""
    rows, cols = w.shape
    padded = torch.nn.functional.pad(w.float(), (0, -cols % 128, 0, -rows % 128))
    scales = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3)) / 448
    scales *= 1.7 ** torch.arange(scales.numel()).reshape(scales.shape)  # so that a wrong block shows
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :cols]
    codes = (w / spread).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * spread


def mxfp4(name: str, w: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """gpt-oss's experts: [experts, in, out] when dense, and [experts, out, in / 32, 16] as blocks."""
    groups = w.float().mT.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = ((groups / 2**exponents)[..., None] - E2M1).abs().argmin(-1)
    stored = dict(blocks=codes[..., ::2] | codes[..., 1::2] << 4, scales=exponents[..., 0] + 127)
    values = (E2M1[codes] * 2**exponents).flatten(-2).mT
    return {f"{name}_{leaf}": t.to(torch.uint8) for leaf, t in stored.items()}, values


def e2m1(w: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Two codes to a byte, and the values that they stand for with `scales` [out, groups]."""
    groups = w.float().unflatten(-1, (scales.shape[-1], -1))
    codes = ((groups / scales[..., None])[..., None] - E2M1).abs().argmin(-1).flatten(-2)
    values = E2M1[codes].view_as(groups) * scales[..., None]
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), values.flatten(-2)


def nvfp4(w: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The codes, each group's scale, the global scale, and the values."""
    peaks = w.float().unflatten(-1, (-1, 16)).abs().amax(-1)
    global_scale = peaks.max() / (6 * 448)
    scales = (peaks / 6 / global_scale).to(torch.float8_e4m3fn)
    codes, values = e2m1(w, scales.float() * global_scale)
    return codes, scales, global_scale, values


def modelopt(name: str, w: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """FP8 in attention, and NVFP4 in the MLPs."""
    calibration = {name.removesuffix("weight") + "input_scale": torch.tensor(0.01)}
    if "self_attn" in name:
        scale = w.float().abs().max() / 448
        codes = (w.float() / scale).to(torch.float8_e4m3fn)
        return calibration | {name: codes, f"{name}_scale": scale}, codes.float() * scale
    codes, scales, global_scale, values = nvfp4(w)
    return calibration | {name: codes, f"{name}_scale": scales, f"{name}_scale_2": global_scale}, values


def compressed_fp4(name: str, w: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """MXFP4 in attention, and NVFP4 in the MLPs."""
    if "self_attn" in name:
        exponents = (w.float().unflatten(-1, (-1, 32)).abs().amax(-1) / 6).log2().ceil()
        codes, values = e2m1(w, 2**exponents)
        stored = dict(packed=codes, scale=(exponents + 127).to(torch.uint8))
    else:
        codes, scales, global_scale, values = nvfp4(w)
        stored = dict(packed=codes, scale=scales, global_scale=1 / global_scale[None])
    return {f"{name}_{leaf}": t for leaf, t in stored.items()}, values


def fp4_group(targets: str, kind: str, strategy: str, group: int) -> dict[str, Any]:
    weights = dict(num_bits=4, type="float", strategy=strategy, group_size=group, symmetric=True)
    return dict(targets=[targets], weights=weights, format=f"{kind}-pack-quantized")


def int4_group(targets: str, symmetric: bool) -> dict[str, Any]:
    weights = dict(num_bits=4, type="int", strategy="group", group_size=32, symmetric=symmetric)
    return dict(targets=[targets], weights=weights)


PACKINGS = {
    "awq": Packing(awq, dict(quant_method="awq", bits=4, group_size=64, version="gemm", zero_point=True)),
    "gptq": Packing(partial(gptq, bits=4, group=64, symmetric=True),
                    dict(quant_method="gptq", bits=4, group_size=64, sym=True, desc_act=False)),
    "gptq_rows": Packing(partial(gptq, bits=3, group=-1, symmetric=False),
                         dict(quant_method="gptq", bits=3, group_size=-1, sym=False, desc_act=False)),
    "compressed": Packing(compressed, dict(
        quant_method="compressed-tensors", format="pack-quantized", quantization_status="compressed",
        ignore=["lm_head"], config_groups=dict(group_0=int4_group("re:.*mlp.*", symmetric=True),
                                               group_1=int4_group("re:.*self_attn.*", symmetric=False)))),
    "gptq_desc_act": Packing(gptq_desc_act, dict(
        quant_method="gptq", bits=4, group_size=32, sym=False, desc_act=True)),
    "compressed_fp4": Packing(compressed_fp4, dict(
        quant_method="compressed-tensors", format="mixed-precision", quantization_status="compressed",
        ignore=["lm_head"], config_groups=dict(
            group_0=fp4_group("re:.*mlp.*_proj", "nvfp4", "tensor_group", 16),
            group_1=fp4_group("re:.*self_attn.*", "mxfp4", "group", 32)))),
    "modelopt": Packing(modelopt, dict(
        quant_method="modelopt", quant_algo="MIXED_PRECISION", quantized_layers={
            f"model.layers.{layer}.{module}": dict(quant_algo=algorithm) for layer in range(2)
            for module, algorithm in [("self_attn", "FP8"), ("mlp", "NVFP4")]})),
    "fp8": Packing(fp8, dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic",
                             weight_block_size=[128, 128])),
    "mxfp4": Packing(mxfp4, dict(quant_method="mxfp4", modules_to_not_convert=[
        "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]),
        r"experts\.(gate_up|down)_proj$"),
}


def repack(packing: Packing, path: Path, twin: Path) -> None:
    """Pack the checkpoint at `path`, and put a dense one with exactly the same values at `twin`."""
    shutil.copytree(path, twin)
    stored: dict[str, Tensor] = {}
    dense: dict[str, Tensor] = {}
    for name, w in load_file(path / "model.safetensors").items():
        tensors, dense[name] = packing.pack(name, w) if re.search(packing.pattern, name) else ({name: w}, w)
        stored.update(tensors)
    for folder, tensors in [(path, stored), (twin, dense)]:
        save_file({name: t.contiguous().clone() for name, t in tensors.items()}, folder / "model.safetensors",
                  metadata={"format": "pt"})
    config = json.loads((path / "config.json").read_text()) | {"quantization_config": packing.config}
    (path / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
