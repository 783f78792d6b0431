//! The constants and structs that the shared headers take from the host. Every kernel is compiled with them.

use celer_core::BLOCK_TOKENS;
use celer_core::ops::{NO_ADAPTER, PositionScale};
use celer_gpu_runtime::kernel_struct;
use celer_gpu_runtime::layout::{KernelStruct, StructLayout};
use celer_gpu_runtime::step::{CHOSEN, GRID_COLUMN_BITS, NO_FEATURES, NO_TOKEN, QueryRun, Row};

use crate::address::Address;
use crate::step::DeviceStep;

/// The threads that exchange values through shuffles. On a GPU with waves of 64, this is half of a wave.
pub const WARP_SIZE: usize = 32;
/// The height of a tile of weights.
pub const TILE_ROWS: usize = 16;
/// The width of a tile of weights.
pub const TILE_COLS: usize = 64;

/// The headers get each of these as a macro, with `HOST_` before its name.
pub(crate) const SHARED_CONSTANTS: &[(&str, usize)] = &[
    ("WARP_SIZE", WARP_SIZE),
    ("TILE_ROWS", TILE_ROWS),
    ("TILE_COLS", TILE_COLS),
    ("BLOCK_TOKENS", BLOCK_TOKENS),
    ("CHOSEN", CHOSEN as usize),
    ("NO_ADAPTER", NO_ADAPTER as usize),
    ("NO_TOKEN", NO_TOKEN as usize),
    ("NO_FEATURES", NO_FEATURES as usize),
    ("GRID_COLUMN_BITS", GRID_COLUMN_BITS as usize),
];

pub(crate) const SHARED_STRUCTS: &[&StructLayout] = &[
    Row::LAYOUT,
    QueryRun::LAYOUT,
    RowsArg::LAYOUT,
    NormArg::LAYOUT,
    TiledMatrixArg::LAYOUT,
    SlotsArg::LAYOUT,
    EpilogueArg::LAYOUT,
    RopeArg::LAYOUT,
    PositionScaleArg::LAYOUT,
    CacheArg::LAYOUT,
    ScoringArg::LAYOUT,
    SplitsArg::LAYOUT,
    SpansArg::LAYOUT,
];

kernel_struct! {
    /// A value's rows. In a kernel this is `Rows<T>` of common.cuh, where `x[row][column]` is an element.
    #[derive(Default)]
    pub struct RowsArg as Rows {
        /// Null where an optional value is absent.
        pub data: Address as "T*",
        /// Elements from the start of one row to the start of the next.
        pub stride: i32,
        pub width: i32,
    }

    /// An RMS norm. See common.cuh.
    pub struct NormArg as Norm {
        /// The gain with its offset added, or null for no norm.
        pub gain: Address as "const float*",
        pub eps: f32,
    }

    /// A weight in the layout of tile.cuh.
    pub struct TiledMatrixArg as TiledMatrix {
        pub tiles: Address as "u8*",
        /// The rows of one matrix. Where several are stacked, each starts a new row of tiles.
        pub rows: i32,
        /// The tiles in a row of tiles.
        pub chunks: i32,
    }

    /// Which matrices of a stack each row is multiplied by. See matmul.cuh.
    pub struct SlotsArg as Slots {
        /// The expert of each slot, if the stack is of experts.
        pub ids: RowsArg as "Rows<u32>",
        /// Elements from one slot's input to the next, or zero if they share one input.
        pub x_step: i32,
    }

    /// What a matmul does with its sums, and where it stores them. See matmul.cuh.
    pub struct EpilogueArg as Epilogue {
        /// For `RESCALE`: the sum of squares of each tile of the input, from the matmul that made it.
        pub squares: RowsArg as "Rows<float>",
        pub bias: Address as "const float*",
        pub residual: RowsArg as "Rows<R>",
        pub y: RowsArg as "Rows<Y>",
        /// For `NEXT_GAIN`: the gain of the norm that follows.
        pub next_gain: Address as "const float*",
        /// For `NEXT_GAIN`: where the result times that gain goes.
        pub gained: RowsArg as "Rows<bf16>",
        /// For `NEXT_GAIN`: where the sum of squares of each tile of the result goes.
        pub next_squares: RowsArg as "Rows<float>",
        /// For `RESCALE`: the norm's epsilon.
        pub eps: f32,
        /// For `CLAMPED_SILU`: the slope of its sigmoid.
        pub alpha: f32,
        /// For `CLAMPED_SILU` and `LIMITED_SILU`: the bound on its inputs.
        pub limit: f32,
        /// For `RESIDUAL`: what a sum is multiplied by before it is added.
        pub factor: f32,
        /// The rows of one matrix.
        pub features: i32,
    }

    /// A rotary position embedding. See rope.cuh.
    pub struct RopeArg as Rope {
        /// The op's [table](celer_core::ops::Rope::table).
        pub frequencies: Address as "const float*",
        /// What the sines and cosines are multiplied by.
        pub magnitude: f32,
        /// What is added to each position.
        pub shift: i32,
    }

    /// A factor that grows with the position. See step.cuh.
    pub struct PositionScaleArg as PositionScale {
        beta: f32,
        period: i32,
    }

    /// One layer's paged KV cache. In a kernel this is `Cache<T, KEY, OWN_VALUE>` of step.cuh.
    #[derive(Default)]
    pub struct CacheArg as Cache {
        pub data: Address as "T*",
        /// Which of a row's block tables it uses.
        pub pool: i32,
        /// Its KV heads.
        pub heads: i32,
        /// The most positions that a query sees.
        pub window: i32,
    }

    /// What turns the dot product of a query and a key into a score. See step.cuh.
    pub struct ScoringArg as Scoring {
        /// The attention sink of each head, or null.
        pub sinks: Address as "const float*",
        pub scale: f32,
        /// The soft cap on a score, or zero for none.
        pub cap: f32,
    }

    /// How a row's keys are split among blocks. See splits.cuh.
    #[derive(Default)]
    pub struct SplitsArg as Splits {
        /// One for each listed row, head and split, or null if the keys are not split.
        pub partials: Address as "Partial*",
        /// The most splits that a row has.
        pub most: i32,
        /// Fewer keys than this are not worth a block.
        pub min_keys: i32,
    }

    /// The short spans, and then the runs of long ones. See step.cuh.
    #[derive(Default)]
    pub(crate) struct SpansArg as Spans {
        /// The first row of each short span, or null if every row of the step is one.
        short_spans: Address as "const u32*",
        runs: Address as "const QueryRun*",
        short_span_count: i32,
    }
}

impl SpansArg {
    pub(crate) fn new(step: &DeviceStep) -> Self {
        let needs_list = step.shape.short_spans < step.shape.rows;
        Self {
            short_spans: if needs_list { step.short_spans } else { Address::NULL },
            runs: step.runs,
            short_span_count: step.shape.short_spans as i32,
        }
    }
}

impl PositionScaleArg {
    /// Without a scale, the factor is one at every position.
    pub fn new(scale: Option<PositionScale>) -> Self {
        let PositionScale { beta, period } = scale.unwrap_or(PositionScale { beta: 0.0, period: 1 });
        Self { beta, period: period.try_into().unwrap_or(i32::MAX) }
    }
}
