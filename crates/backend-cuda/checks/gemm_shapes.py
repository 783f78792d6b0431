"""Times each GEMM of a dense model in celer, and the same shape in cuBLASLt, which it calls through PyTorch.

Both are timed between CUDA events, on weights that are not in the L2 cache. celer's time includes its
dequantization and its epilogue, and cuBLASLt's is that of a bare product. Neither includes rounding the
inputs to FP8. It prints a Markdown table in microseconds.
"""

import argparse
import itertools
import re
import statistics
import subprocess
from dataclasses import dataclass

import torch

# A line of `bench --profile`, such as `rescale+matmul+gate 4096->14336 (gemm)  31  3.40  109.54  36.0%`.
GEMM_LINE = re.compile(r"^(\S+) (\d+)->(\d+) \(gemm\) +(\d+) +\S+ +(\S+)", re.MULTILINE)
# A Hopper GPU's L2 cache holds less than a tenth of this.
WEIGHT_BYTES = 1 << 30
RUNS = 32


@dataclass(frozen=True)
class Shape:
    outputs: int
    inputs: int


def time_celer(args: argparse.Namespace, quantize: str, rows: int) -> dict[Shape, float]:
    command = [args.celer, "bench", "--backend", "cuda", "-m", args.model, "--synthetic", "--profile"]
    command += ["--quantize", quantize, "--pp", str(rows), "--tg", "1", "--runs", "1"]
    profile = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    times = {}
    # The first and last layers have epilogues of their own, so the line with the most launches comes last.
    for op, inputs, results, _, micros in sorted(GEMM_LINE.findall(profile), key=lambda line: int(line[3])):
        # A gated matrix has two rows for each result.
        outputs = int(results) * (2 if "+gate" in op else 1)
        times[Shape(outputs, int(inputs))] = float(micros)
    return times


def time_cublas(shape: Shape, fp8: bool, rows: int) -> float:
    dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
    x = torch.randn(rows, shape.inputs, device="cuda").to(dtype)
    weight = torch.randn(shape.outputs, shape.inputs, device="cuda").to(dtype)
    copies = [weight.clone() for _ in range(WEIGHT_BYTES // weight.nbytes + 1)]
    one = torch.ones((), device="cuda")

    def multiply(copy: torch.Tensor) -> None:
        if fp8:
            torch._scaled_mm(x, copy.T, one, one, out_dtype=torch.bfloat16)
        else:
            torch.mm(x, copy.T)

    multiply(weight)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(RUNS + 1)]
    # The GPU is kept busy until all the launches are queued, so that Python's own time is left out.
    torch.cuda._sleep(20_000_000)
    events[0].record()
    for event, copy in zip(events[1:], itertools.cycle(copies)):
        multiply(copy)
        event.record()
    torch.cuda.synchronize()
    return 1000 * float(
        statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--celer", default="target/release/celer", help="the binary")
    parser.add_argument("-m", "--model", required=True, help="a config file")
    parser.add_argument("--rows", type=int, nargs="+", default=[32, 256, 512, 2048])
    args = parser.parse_args()
    torch.backends.cuda.preferred_blas_library("cublaslt")

    print("| Matrix | Rows | celer, 4-bit | cuBLASLt, bf16 | celer, FP8 | cuBLASLt, FP8 |")
    print("|---|--:|--:|--:|--:|--:|")
    for rows in args.rows:
        four_bit, fp8 = time_celer(args, "4", rows), time_celer(args, "fp8", rows)
        for shape in sorted(four_bit, key=lambda shape: (shape.inputs, shape.outputs)):
            times = [
                four_bit[shape],
                time_cublas(shape, False, rows),
                fp8[shape],
                time_cublas(shape, True, rows),
            ]
            cells = [
                f"{shape.outputs:,} by {shape.inputs:,}",
                f"{rows:,}",
                *(f"{time:.0f}" for time in times),
            ]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
