//! The ROCm backend's variables. Their names and parsers are mlxcel's; the purposes say what celer does.

use crate::parser::Parser;
use crate::strict::Strict::{self, *};
use crate::variable::{Effect, Section};
use crate::variables;

const MAX: u64 = Strict::MAX;
const ENABLES: Strict = First { on: "1oOtT", off: "", otherwise: Some(false) };
const DISABLES: Strict = First { on: "", off: "0fFnN", otherwise: Some(true) };

const ONE_QMV: &str = "one wide-load kernel serves every weight format";
const NO_DEQUANT_CACHE: &str = "dequantized weights are never kept";
const NO_ROCBLAS: &str = "celer has its own GEMM, and uses neither rocBLAS nor hipBLASLt";
const NO_PADDING: &str = "the experts' GEMM takes runs of any length, with no padding";
const NO_HOST_SORT: &str = "rows are always grouped by expert on the GPU";
const NO_POOL: &str = "all device memory is allocated at load, so there is no pool";

/// The title of the backend's section of the manual.
pub const SECTION_TITLE: &str = "ROCm backend";

const fn subsection(subtitle: &'static str) -> Section {
    Section { title: SECTION_TITLE, subtitle: Some(subtitle), order: 70 }
}

variables! {
    Section::FUSION => {
        MLXCEL_FUSED_MOE: Stable, Load {
            parser: Parser::Switch { unset: Some(true) },
            default: "on",
            purpose: "On ROCm, decodes an expert block in two kernels: gate, up and activation, then the down \
                      projection weighted by the router. It may change the last bits.",
            effect: Effect::Sets("fused_moe"),
        }
        MLXCEL_FUSED_MOE_SGY: Stable, Load {
            parser: Parser::Strict(Integer { range: (1, 32), unset: Some(2) }),
            default: "2",
            purpose: "Groups of 32 lanes in a block of those two kernels. Every value is bit-identical.",
            effect: Effect::Sets("fused_moe_groups"),
        }
        MLXCEL_FUSED_MOE_MAX_DFF: Stable, Load {
            parser: Parser::Strict(Integer { range: (0, MAX), unset: Some(8192) }),
            default: "8192",
            purpose: "The widest expert that those two kernels serve.",
            effect: Effect::Sets("fused_moe_width"),
        }
    }
    subsection("MoE gather qmv") => {
        MLX_ROCM_GATHER_QMV_EXPERT_BATCHED: Tuning, Load {
            parser: Parser::Strict(ZeroOrOne),
            default: "on",
            purpose: "Reads a quantized expert's weights once for every 8 rows that are routed to it, in \
                      steps with M > 8, B >= 64 and B/E >= 4, for any number of experts. `0` takes the \
                      per-row path.",
            effect: Effect::Sets("expert_batched"),
        }
        MLX_ROCM_GATHER_QMV_USE_WARP: Tuning, Load {
            parser: Parser::Strict(ZeroOrOne),
            default: "on",
            purpose: "`0` gives the per-row path to the portable kernel in place of the wide-load one, and \
                      turns fused expert decode off.",
            effect: Effect::Sets("gather_wide"),
        }
        MLX_ROCM_GATHER_QMV_THREADS_PER_COL: Tuning, Load {
            parser: Parser::Strict(Among(&[16, 32, 64])),
            default: "as for dense qmv; 32 in fused expert decode",
            purpose: "Lanes that share an output column of an expert. Only 16 and the device's wavefront \
                      size apply.",
            effect: Effect::Sets("gather_lanes"),
        }
        MLX_ROCM_GATHER_QMV_USE_TILED: Tuning, Load {
            parser: Parser::Strict(Presence),
            default: "off",
            purpose: "Opts into a tiled gather kernel.",
            effect: Effect::None(ONE_QMV),
        }
        MLX_ROCM_GROUPED_PREFILL: Experimental, Load {
            parser: Parser::Strict(Atoi { unset: Some(false) }),
            default: "off",
            purpose: "Multiplies each quantized expert's rows together on the matrix cores, in steps with M \
                      > 8.",
            effect: Effect::Sets("grouped_prefill"),
        }
        MLX_ROCM_GROUPED_PREFILL_MIN_B: Experimental, Load {
            parser: Parser::Strict(Integer { range: (1, MAX), unset: Some(64) }),
            default: "64",
            purpose: "The lowest B at which the grouped prefill applies.",
            effect: Effect::Sets("grouped_prefill_items"),
        }
        MLX_ROCM_GATHER_QMV_USE_WMMA: Experimental, Load {
            parser: Parser::Strict(ZeroOrOne),
            default: "on",
            purpose: "`0` abandons the grouped prefill, which any N suits but which needs matrix cores.",
            effect: Effect::Sets("grouped_on_matrix_cores"),
        }
    }
    subsection("Dense qmv") => {
        MLX_ROCM_QMV_USE_WARP: Tuning, Load {
            parser: Parser::Strict(ZeroOrOne),
            default: "on",
            purpose: "`0` gives matrix-vector products to the portable kernel in place of the wide-load one.",
            effect: Effect::Sets("qmv_wide"),
        }
        MLX_ROCM_QMV_THREADS_PER_COL: Tuning, Load {
            parser: Parser::Strict(Among(&[16, 32, 64])),
            default: "16; the wavefront size for K >= 16384",
            purpose: "Lanes that share an output column. Only 16 and the device's wavefront size apply. It \
                      changes the order of each sum.",
            effect: Effect::Sets("qmv_lanes"),
        }
        MLX_ROCM_QMV_COLS_PER_BLOCK: Tuning, Load {
            parser: Parser::Strict(Among(&[4, 8, 16, 32, 64])),
            default: "the column tile",
            purpose: "Output columns in a block of the wide-load kernel, dense, per-row or expert-batched, \
                      as far as 1,024 threads allow.",
            effect: Effect::Sets("qmv_columns"),
        }
        MLX_ROCM_QMV_TILE_N: Tuning, Load {
            parser: Parser::Strict(Integer { range: (1, 32), unset: None }),
            default: "16; 8 on a low-CU device",
            purpose: "The column tile of the wide-load kernel. It is halved until it divides N, then rounded \
                      up to a pair.",
            effect: Effect::Sets("qmv_tile"),
        }
        MLX_ROCM_QMV_NO_TILED: Tuning, Load {
            parser: Parser::Strict(Presence),
            default: "off",
            purpose: "Turns off the L2-tiled kernel.",
            effect: Effect::None(ONE_QMV),
        }
        MLX_ROCM_QMV_6BIT_SLOW: Tuning, Load {
            parser: Parser::Strict(Presence),
            default: "off",
            purpose: "Gives 6-bit weights a slower kernel.",
            effect: Effect::None(ONE_QMV),
        }
        MLX_ROCM_FORCE_LOW_CU: Tuning, Load {
            parser: Parser::Strict(First { on: "1", off: "", otherwise: Some(false) }),
            default: "off; automatic at 8 compute units or fewer",
            purpose: "Tunes as for a small integrated GPU: smaller tiles, and no fused WMMA qmm unless \
                      `MLX_ROCM_WMMA_QMM` is `1`.",
            effect: Effect::Sets("force_low_cu"),
        }
    }
    subsection("Dequantize + GEMM") => {
        MLX_ROCM_QMM_DEQUANT_GEMM: Tuning, Load {
            parser: Parser::Strict(OnlyOne),
            default: "on",
            purpose: "Allows quantized weights to be expanded to bf16, 32 MiB at a time, and multiplied by \
                      the dense GEMM. It needs matrix cores.",
            effect: Effect::Sets("dequant_gemm"),
        }
        MLX_ROCM_WMMA_QMM: Tuning, Load {
            parser: Parser::Strict(First { on: "1", off: "0", otherwise: None }),
            default: "on, except on a low-CU device",
            purpose: "The fused WMMA qmm: for M > 8, the GEMM decodes quantized weights as it reads them. \
                      `1` takes it at every such M.",
            effect: Effect::Sets("wmma_qmm"),
        }
        MLX_ROCM_WMMA_QMM_MAX_M: Tuning, Load {
            parser: Parser::Strict(Integer { range: (1, MAX), unset: None }),
            default: "128 on gfx1150 to gfx1152; otherwise no limit",
            purpose: "From this M on, dequantize + GEMM replaces the fused WMMA qmm, unless that is set to \
                      `1`.",
            effect: Effect::Sets("wmma_qmm_rows"),
        }
        MLX_ROCM_QMM_DEQUANT_M_THRESHOLD: Tuning, Load {
            parser: Parser::Strict(Integer { range: (1, MAX), unset: None }),
            default: "32 without the fused WMMA qmm; otherwise unset",
            purpose: "From this M on, dequantize + GEMM is preferred. A value of 2 to 8 means that steps of \
                      1 to 8 rows are no longer bit-identical.",
            effect: Effect::Sets("dequant_rows"),
        }
        MLX_ROCM_QMM_DEQUANT_CACHE_SIZE: Tuning, Load {
            parser: Parser::Strict(Integer { range: (0, MAX), unset: Some(8) }),
            default: "8",
            purpose: "How many dequantized matrices are kept.",
            effect: Effect::None(NO_DEQUANT_CACHE),
        }
        MLX_ROCM_QMM_DEQUANT_CACHE_MAX_BYTES: Tuning, Load {
            parser: Parser::Strict(Integer { range: (0, u64::MAX), unset: Some(256 << 20) }),
            default: "268435456",
            purpose: "The byte limit of that cache.",
            effect: Effect::None(NO_DEQUANT_CACHE),
        }
    }
    subsection("GEMM libraries") => {
        MLX_ROCM_GEMM_F32_SOLUTION_INDEX: Tuning, Load {
            parser: Parser::Strict(Integer { range: (0, MAX), unset: Some(0) }),
            default: "0",
            purpose: "The rocBLAS solution for f32.",
            effect: Effect::None(NO_ROCBLAS),
        }
        MLX_ROCM_GEMM_F32_BATCHED_SOLUTION_INDEX: Tuning, Load {
            parser: Parser::Strict(Integer { range: (0, MAX), unset: None }),
            default: "as unbatched",
            purpose: "The same for batched f32.",
            effect: Effect::None(NO_ROCBLAS),
        }
        MLX_ROCM_GEMM_BF16_SOLUTION_INDEX: Tuning, Load {
            parser: Parser::Strict(Integer { range: (0, MAX), unset: Some(0) }),
            default: "0",
            purpose: "The rocBLAS solution for bf16.",
            effect: Effect::None(NO_ROCBLAS),
        }
        MLX_ROCM_GEMM_BF16_BATCHED_SOLUTION_INDEX: Tuning, Load {
            parser: Parser::Strict(Integer { range: (0, MAX), unset: None }),
            default: "as unbatched",
            purpose: "The same for batched bf16.",
            effect: Effect::None(NO_ROCBLAS),
        }
        MLX_ROCM_GEMM_BF16: Tuning, Load {
            parser: Parser::Strict(First { on: "1oO", off: "", otherwise: Some(false) }),
            default: "off",
            purpose: "Prefers bf16 to fp8 in a GEMM.",
            effect: Effect::None("celer's GEMM always multiplies in bf16"),
        }
        MLX_ROCM_HIPBLASLT_TUNE: Tuning, Load {
            parser: Parser::Strict(Presence),
            default: "off",
            purpose: "Times hipBLASLt's algorithms for each shape.",
            effect: Effect::None(NO_ROCBLAS),
        }
        MLX_ROCM_GEMM_DEBUG: Debug, Load {
            parser: Parser::Strict(Presence),
            default: "off",
            purpose: "Prints a `note:` with the sizes, format, tile and epilogue of each GEMM, the first \
                      time that a step of its shape runs.",
            effect: Effect::Sets("gemm_debug"),
        }
        MLX_ROCM_NO_HIPBLASLT_EPILOGUE: Debug, Load {
            parser: Parser::Strict(Presence),
            default: "off",
            purpose: "Keeps biases and activations out of hipBLASLt's calls.",
            effect: Effect::None("hipBLASLt is not used; `--no-fuse` keeps activations out of celer's GEMM"),
        }
    }
    subsection("Unquantized MoE") => {
        MLX_ROCM_SORTED_GATHER: Tuning, Load {
            parser: Parser::Strict(UnlessZero),
            default: "on",
            purpose: "In steps with M > 8, the rows that are routed to an unquantized expert become one \
                      GEMM. `0` takes the per-row path.",
            effect: Effect::Sets("sorted_gather"),
        }
        MLX_ROCM_MOE_SEG_MIN: Tuning, Load {
            parser: Parser::Strict(Integer { range: (1, MAX), unset: Some(1) }),
            default: "1",
            purpose: "Where B/E is below this, unquantized experts take the per-row path.",
            effect: Effect::Sets("segment_min"),
        }
        MLX_ROCM_MOE_PACK: Tuning, Load {
            parser: Parser::Strict(DISABLES),
            default: "on",
            purpose: "Pads each expert's rows for one batched GEMM.",
            effect: Effect::None(NO_PADDING),
        }
        MLX_ROCM_MOE_DEVICE_SEG: Tuning, Load {
            parser: Parser::Strict(ENABLES),
            default: "off",
            purpose: "Finds each expert's rows on the GPU.",
            effect: Effect::None(NO_HOST_SORT),
        }
        MLX_ROCM_MOE_PACK_EXACT: Tuning, Load {
            parser: Parser::Strict(ENABLES),
            default: "off",
            purpose: "Pads to the true longest run.",
            effect: Effect::None(NO_PADDING),
        }
        MLX_ROCM_MOE_ASYNC: Experimental, Load {
            parser: Parser::Strict(ENABLES),
            default: "off",
            purpose: "Groups the rows in a host callback.",
            effect: Effect::None(NO_HOST_SORT),
        }
        MLX_ROCM_MOE_NO_PIN_CACHE: Tuning, Load {
            parser: Parser::Strict(ENABLES),
            default: "off",
            purpose: "Stops projections from sharing a host copy of the sorted ids.",
            effect: Effect::None(NO_HOST_SORT),
        }
        MLX_ROCM_MOE_PIN_STATS: Debug, Load {
            parser: Parser::Strict(Presence),
            default: "off",
            purpose: "Counts hits on that copy.",
            effect: Effect::None(NO_HOST_SORT),
        }
        MLX_ROCM_MOE_PAD_SYNC: Debug, Load {
            parser: Parser::Strict(PadMode),
            default: "`cached`",
            purpose: "How the padded row count is found.",
            effect: Effect::None(NO_PADDING),
        }
        MLX_ROCM_MOE_ZERO_SYNC: Tuning, Load {
            parser: Parser::Strict(DISABLES),
            default: "on",
            purpose: "Packs a fused expert block's rows on the GPU.",
            effect: Effect::None(NO_HOST_SORT),
        }
        MLX_ROCM_MOE_VJP_DEVICE_SEG: Tuning, Load {
            parser: Parser::Strict(ENABLES),
            default: "off",
            purpose: "Steers the experts' backward pass.",
            effect: Effect::None("celer does not train"),
        }
    }
    subsection("Allocator and device") => {
        MLX_ROCM_FFT_CACHE_SIZE: Tuning, Load {
            parser: Parser::Strict(NonEmpty(&Integer { range: (1, MAX), unset: Some(128) })),
            default: "128",
            purpose: "How many hipFFT plans are kept.",
            effect: Effect::None("celer runs no FFT"),
        }
        MLX_ROCM_MAX_INFLIGHT_MB: Tuning, Load {
            parser: Parser::Strict(Integer { range: (0, MAX), unset: Some(1024) }),
            default: "1024",
            purpose: "MiB of pinned memory that unfinished uploads may hold, which is all that queued work \
                      allocates. They go in batches of a quarter of it, at most 8 MiB, and the host waits \
                      for the oldest when it is used up. `0` is no limit.",
            effect: Effect::Sets("inflight_mib"),
        }
        MLX_ROCM_GPU_WATCHDOG_SECS: Tuning, Load {
            parser: Parser::Strict(Integer { range: (0, MAX), unset: Some(0) }),
            default: "0 (off)",
            purpose: "A wait for the GPU that lasts more seconds than this is an error. The GPU stays stuck, \
                      so the process must restart.",
            effect: Effect::Sets("watchdog_seconds"),
        }
        MLX_ROCM_FINEGRAINED: Tuning, Load {
            parser: Parser::Strict(Atoi { unset: None }),
            default: "on for integrated GPUs, otherwise off",
            purpose: "Allocates fine-grained device memory, which is coherent with the host.",
            effect: Effect::Sets("finegrained"),
        }
        MLX_ROCM_USE_ASYNC_POOL: Experimental, Load {
            parser: Parser::Strict(Presence),
            default: "off",
            purpose: "Allocates from a stream-ordered pool.",
            effect: Effect::None(NO_POOL),
        }
        MLX_ROCM_FORCE_ASYNC_POOL: Experimental, Load {
            parser: Parser::Strict(Presence),
            default: "off",
            purpose: "The same, on gfx1201 too.",
            effect: Effect::None(NO_POOL),
        }
        MLX_ROCM_NO_ASYNC_POOL: Tuning, Load {
            parser: Parser::Strict(Presence),
            default: "off",
            purpose: "Forbids that pool.",
            effect: Effect::None(NO_POOL),
        }
        MLX_ROCM_ALLOW_MANAGED_FALLBACK: Tuning, Load {
            parser: Parser::Strict(Presence),
            default: "off; integrated GPUs allow it anyway",
            purpose: "Retries an allocation that failed with `hipMallocManaged`.",
            effect: Effect::Sets("allow_managed"),
        }
        MLX_ROCM_NO_MANAGED_FALLBACK: Tuning, Load {
            parser: Parser::Strict(Presence),
            default: "off",
            purpose: "Forbids that retry on every GPU, whatever else is set.",
            effect: Effect::Sets("forbid_managed"),
        }
        MLX_ROCM_FORCE_WARP_SIZE: Debug, Load {
            parser: Parser::Strict(Among(&[32, 64])),
            default: "the hardware's",
            purpose: "The wavefront size that launches assume. One that differs from the hardware's turns \
                      the matrix-core kernels off and keeps sums within 32 lanes, so results stay right.",
            effect: Effect::Sets("wave"),
        }
        MLX_ROCM_ARCHITECTURES: Stable, Load {
            parser: Parser::Strict(Targets),
            default: "only the device's",
            purpose: "Each kernel that a run needs is compiled ahead into the cache for these targets too. \
                      Features such as `:xnack+` are dropped, and a generic target stands for its members.",
            effect: Effect::Sets("targets"),
        }
        MLX_ROCM_HOST_STAGE: Debug, Never {
            parser: Parser::Strict(Unread),
            default: "not applicable",
            purpose: "In mlxcel, a compile definition that stages weights through pinned memory.",
            effect: Effect::None("it is no environment variable, and celer always stages its uploads"),
        }
    }
    subsection("Finding ROCm") => {
        CELER_HIP_DIR: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "The folder that holds `libamdhip64` and `libhiprtc`. It is tried before all others.",
            effect: Effect::Sets("library_dirs"),
        }
        ROCM_PATH: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "A ROCm installation, whose `lib` is searched next. After it come `HIP_PATH`, \
                      `CONDA_PREFIX`, the loader's path and `/opt/rocm/lib`.",
            effect: Effect::Sets("library_dirs"),
        }
        HIP_PATH: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "The same as `ROCM_PATH`.",
            effect: Effect::Sets("library_dirs"),
        }
    }
}
