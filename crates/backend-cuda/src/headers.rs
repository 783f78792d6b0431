//! This crate's headers, which the compiler is given beside the portable ones.

use celer_gpu_kernels::{SourceFile, kernel_file};

pub(crate) const HEADERS: &[SourceFile] = &[
    kernel_file!("bf16x2.cuh"),
    kernel_file!("decode_share.cuh"),
    kernel_file!("dequantize.cuh"),
    kernel_file!("expert_groups.cuh"),
    kernel_file!("flash_attention.cuh"),
    kernel_file!("forwarding.cuh"),
    kernel_file!("gemm_bf16.cuh"),
    kernel_file!("gemm_epilogue.cuh"),
    kernel_file!("gemm_fp8.cuh"),
    kernel_file!("gemm_tile.cuh"),
    kernel_file!("gemm_weights.cuh"),
    kernel_file!("gemv_tile.cuh"),
    kernel_file!("kv_tile.cuh"),
    kernel_file!("mailbox.cuh"),
    kernel_file!("mbarrier.cuh"),
    kernel_file!("mma.cuh"),
    kernel_file!("phase.cuh"),
    kernel_file!("ptx.cuh"),
    kernel_file!("ring.cuh"),
    kernel_file!("row_gather.cuh"),
    kernel_file!("skinny_epilogue.cuh"),
    kernel_file!("skinny_jobs.cuh"),
    kernel_file!("skinny_tile.cuh"),
    kernel_file!("split_kv.cuh"),
    kernel_file!("token_tiles.cuh"),
    kernel_file!("vendor.cuh"),
    kernel_file!("virtual_grid.cuh"),
    kernel_file!("wgmma.cuh"),
];
