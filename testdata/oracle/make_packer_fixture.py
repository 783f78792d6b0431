"""Has the real GPTQ, AWQ and compressed-tensors packers write small matrices.

    pip install -r requirements.txt setuptools pypcre
    python make_packer_fixture.py DOWNLOADS

This writes `packers.safetensors`, with each module's tensors and the values that they stand for, and
`packers.json`, with each module's `quantization_config`. The releases can't be installed side by side, and
several need a GPU to be imported. So they are only downloaded, into DOWNLOADS, and just the functions that
pack are run.
"""

import ast
import json
import math
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

Json = dict[str, Any]
# A module's name, its matrix, its tensors and its `quantization_config`.
Case = tuple[str, "Matrix", dict[str, Tensor], Json]

GPTQ_BITS = [2, 3, 4, 8]
ROWS = 32


@dataclass
class Matrix:
    """Random codes [out, in], and scales and zero points [out, groups]. Every value is exact in f16."""

    bits: int
    group: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor

    @classmethod
    def draw(cls, bits: int, lowest_zero: int = 0, cols: int = 64, group: int = 32) -> "Matrix":
        shape = (ROWS, math.ceil(cols / group))
        zeros = torch.randint(lowest_zero, 2**bits, shape)
        zeros[::5] = lowest_zero  # wide codes would seldom draw it
        scales = 2.0 ** -torch.randint(2, 7, shape)
        return cls(bits, group, torch.randint(2**bits, (ROWS, cols)), scales, zeros.float())

    @property
    def g_idx(self) -> Tensor:
        return torch.arange(self.codes.shape[1], dtype=torch.int32) // self.group

    @property
    def values(self) -> Tensor:
        return self.scales[:, self.g_idx] * (self.codes - self.zeros[:, self.g_idx])

    @property
    def linear(self) -> Any:
        return SimpleNamespace(weight=self.values, bias=None, in_features=len(self.g_idx), out_features=ROWS)

    def centred(self) -> "Matrix":
        self.zeros.fill_(2 ** (self.bits - 1))
        return self

    def section(self, method: str, **rest: Any) -> Json:
        symmetric = bool((self.zeros == 2 ** (self.bits - 1)).all())
        return dict(quant_method=method, bits=self.bits, group_size=self.group, sym=symmetric, **rest)


class QuantLinear(SimpleNamespace):
    """Stands in for the module that a packer fills."""

    def __init__(self, matrix: Matrix) -> None:
        bits = matrix.bits
        super().__init__(bits=bits, w_bit=bits, maxq=2**bits - 1, group_size=matrix.group, g_idx=matrix.g_idx,
                         infeatures=len(matrix.g_idx), in_features=len(matrix.g_idx), planar=False,
                         device="cpu", pack_dtype=torch.int32, pack_dtype_bits=32, pack_factor=32 // bits,
                         pack_np_dtype=np.int32, pack_np_math_dtype=np.uint32, qzero_format=MagicMock())

    def register_buffer(self, name: str, tensor: Tensor) -> None:
        setattr(self, name, tensor)

    def tensors(self, *more: str) -> dict[str, Tensor]:
        packed = {name: getattr(self, name) for name in ["qweight", "qzeros", *more]}
        return packed | {"scales": self.scales.half()}


def functions(release: str, wanted: dict[str, list[str]]) -> Any:
    """The named functions and methods of some of a release's files."""
    folder = Path(sys.argv[1]) / release
    if not folder.exists():
        # GPTQModel has no wheels, and its setup looks for torch.
        flags = ["--no-deps", "--no-build-isolation", "--dest", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", "download", *flags, release], check=True)
    (archive,) = folder.iterdir()
    scope: dict[str, Any] = dict(
        math=math, np=np, nn=nn, t=torch, torch=torch, BaseQuantLinear=QuantLinear, _ConvNd=nn.Conv1d,
        transformers=SimpleNamespace(pytorch_utils=SimpleNamespace(Conv1D=nn.Conv1d)),
        log=MagicMock(), tctl=MagicMock(), THREADPOOLCTL=MagicMock(),
        get_best_device=lambda: "cpu", get_packing_device=lambda _: "cpu")
    for path, names in wanted.items():
        for node in ast.walk(ast.parse(read_member(archive, path))):
            if isinstance(node, ast.FunctionDef) and node.name in names:
                node.decorator_list = []
                exec(f"from __future__ import annotations\n{ast.unparse(node)}", scope)
    return SimpleNamespace(**scope)


def read_member(archive: Path, path: str) -> bytes:
    if archive.suffix == ".whl":
        return zipfile.Path(archive, path).read_bytes()
    with tarfile.open(archive) as source:
        member = source.extractfile(f"{archive.name.removesuffix('.tar.gz')}/{path}")
        assert member, path
        return member.read()


def gptqmodel(version: str) -> Iterator[Case]:
    shifts = ["_revert_gptq_v1_qzeros_correction", "_shift_gptq_qzeros", "pack_cols", "unpack_cols",
              "_pack_cols_3bit", "_unpack_cols_3bit", "_require_int32_words_for_3bit"]
    real = functions(f"gptqmodel=={version}", {
        "gptqmodel/nn_modules/qlinear/__init__.py": ["pack_original"],
        "gptqmodel/utils/model.py": ["convert_gptq_v2_to_v1_format_module"],
        "gptqmodel/utils/model_dequant.py": shifts})
    cases = [(f"{bits}bit", Matrix.draw(bits), "gptq") for bits in GPTQ_BITS]
    cases += [(f"{bits}bit_sym", Matrix.draw(bits).centred(), "gptq") for bits in [3, 4]]
    for name, matrix, form in [*cases, ("3bit_v2", Matrix.draw(3), "gptq_v2")]:
        module = QuantLinear(matrix)
        real.pack_original(module, matrix.linear, matrix.scales, matrix.zeros, matrix.g_idx)
        if form == "gptq":
            real.convert_gptq_v2_to_v1_format_module(module, module)
        section = matrix.section("gptq", checkpoint_format=form, meta={"quantizer": [f"gptqmodel:{version}"]})
        yield f"gptqmodel_{version.split('.')[0]}_{name}", matrix, module.tensors("g_idx"), section


def autogptq() -> Iterator[Case]:
    real = functions("auto-gptq==0.7.1", {"auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py": ["pack"]})
    for bits in GPTQ_BITS:
        matrix = Matrix.draw(bits, lowest_zero=1)
        # A zero point of 0 overwrites those after it in its word, so it is kept only if they are 0 too.
        matrix.zeros[-3:] = 0
        module = QuantLinear(matrix)
        real.pack(module, matrix.linear, matrix.scales, matrix.zeros.clone(), matrix.g_idx)
        yield f"autogptq_{bits}bit", matrix, module.tensors("g_idx"), matrix.section("gptq")


def auto_round() -> Iterator[Case]:
    less_one, plain = ("qlinear_torch_zp", "auto_round:auto_gptq"), ("qlinear_torch", "auto_round")
    # Its 3-bit packer, and all of them in 0.16, lose a zero point of 0.
    cases = [(f"{bits}bit", "0.9.7", less_one, Matrix.draw(bits, int(bits == 3))) for bits in GPTQ_BITS]
    cases += [(f"{bits}bit_plain", "0.9.7", plain, Matrix.draw(bits)) for bits in [2, 3]]
    cases += [("clamped", "0.16.1", less_one, Matrix.draw(4, lowest_zero=1)),
              ("short_group", "0.16.1", less_one, Matrix.draw(4, lowest_zero=1, cols=192, group=128))]
    for name, version, (file, packing), matrix in cases:
        method = "pack_3bits" if matrix.bits == 3 else "pack_248_bits"
        real = functions(f"auto-round=={version}", {f"auto_round_extension/torch/{file}.py": [method]})
        module = QuantLinear(matrix)
        getattr(real, method)(module, matrix.linear, matrix.scales, matrix.zeros.clone())
        section = matrix.section("auto-round", packing_format=packing, autoround_version=version)
        yield f"auto_round_{name}", matrix, module.tensors(), section


def autoawq() -> Iterator[Case]:
    real = functions("autoawq==0.2.7.post3", {"awq/modules/linear/gemm.py": ["from_linear"]})
    matrix = Matrix.draw(4)
    module = real.from_linear(lambda *_: QuantLinear(matrix), matrix.linear, 4, matrix.group,
                              scales=matrix.scales.T, zeros=matrix.zeros.T)
    yield "autoawq", matrix, module.tensors(), matrix.section("awq", version="gemm", zero_point=True)


def compressed_tensors(version: str, file: str, widths: list[int], packs_zeros: bool) -> Iterator[Case]:
    path = f"compressed_tensors/compressors/{file}"
    real = functions(f"compressed-tensors=={version}", {path: ["pack_to_int32"]})
    for bits in widths:
        matrix = Matrix.draw(bits)
        codes, zeros = ((part - 2 ** (bits - 1)).to(torch.int8) for part in [matrix.codes, matrix.zeros])
        tensors = dict(weight_packed=real.pack_to_int32(codes, bits), weight_scale=matrix.scales.half(),
                       weight_zero_point=real.pack_to_int32(zeros, bits, 0) if packs_zeros else zeros,
                       weight_shape=torch.tensor(codes.shape))
        weights = dict(num_bits=bits, type="int", group_size=matrix.group, symmetric=False)
        section = dict(quant_method="compressed-tensors", format="pack-quantized",
                       config_groups=dict(group_0=dict(targets=["Linear"], weights=weights)))
        yield f"compressed_{version.replace('.', '_')}_{bits}bit", matrix, tensors, section


def main() -> None:
    torch.manual_seed(0)
    older, newer = "quantized_compressors/pack_quantized.py", "pack_quantized/helpers.py"
    cases = [*gptqmodel("6.0.3"), *gptqmodel("7.7.0"), *autogptq(), *auto_round(), *autoawq(),
             *compressed_tensors("0.9.2", older, [4], packs_zeros=False),
             *compressed_tensors("0.11.0", older, [4, 8], packs_zeros=True),
             *compressed_tensors("0.21.0", newer, [2, 3, 4, 5, 6, 8], packs_zeros=True)]
    stored = {f"{name}.{leaf}": tensor.contiguous().clone() for name, matrix, tensors, _ in cases
              for leaf, tensor in (tensors | {"expected": matrix.values.half()}).items()}
    here = Path(__file__).parent
    save_file(stored, here / "packers.safetensors")
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(section)}" for name, _, _, section in cases)
    (here / "packers.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
