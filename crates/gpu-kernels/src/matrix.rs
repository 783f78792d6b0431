//! Weights in the tiled layout of tile.cuh.

use celer_core::{Code, DType, Format, Quantized, ScaleType};

use crate::structs::{TILE_COLS, TILE_ROWS, TiledMatrixArg};
use crate::{Address, KernelSource, SourceFile};

/// A weight in device memory: one matrix, or a stack of them.
#[derive(Clone, Copy, Debug)]
pub struct TiledMatrix {
    pub tiles: Address,
    pub format: Format,
    /// The matrices in the stack.
    pub count: usize,
    /// The rows of each matrix.
    pub rows: usize,
    pub cols: usize,
}

impl TiledMatrix {
    /// The rows of tiles in each matrix.
    pub fn tile_rows(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    /// The tiles in a row of tiles.
    pub fn chunks(&self) -> usize {
        self.cols.div_ceil(TILE_COLS)
    }

    pub fn tile_bytes(&self) -> usize {
        TILE_ROWS * self.tile_format().row_bytes(TILE_COLS)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.count * self.tile_rows() * self.chunks() * self.tile_bytes()
    }

    /// A tile has scales of its own, so a wider group is stored as several narrower ones.
    fn tile_format(&self) -> Format {
        match self.format {
            Format::Quantized(quantized) => {
                let power_of_two_factor = 1 << quantized.group.trailing_zeros();
                Format::Quantized(Quantized { group: TILE_COLS.min(power_of_two_factor), ..quantized })
            }
            dense => dense,
        }
    }

    /// The matrix as a field of a kernel's arguments.
    pub fn arg(&self) -> TiledMatrixArg {
        TiledMatrixArg { tiles: self.tiles, rows: self.rows as i32, chunks: self.chunks() as i32 }
    }

    /// A kernel with the macros that tile.cuh needs.
    pub fn kernel(&self, file: SourceFile, entry: &'static str) -> KernelSource {
        KernelSource::new(file, entry).with_format_of(self)
    }
}

impl KernelSource {
    /// Sets the macros that tile.cuh needs to read this matrix.
    pub fn with_format_of(self, matrix: &TiledMatrix) -> Self {
        match matrix.tile_format() {
            // A dense tile has no scales, but the code that reads them is still compiled.
            Format::Dense(dtype) => self
                .define("CODE", format!("DENSE_{dtype}").to_uppercase())
                .define("BITS", 8 * dtype.bytes())
                .define("GROUP", TILE_COLS)
                .define("SCALE", DType::F32),
            Format::Quantized(quantized) => self
                .define("CODE", code_name(quantized.code))
                .define("BITS", quantized.code.bits())
                .define("GROUP", quantized.group)
                .define("SCALE", scale_name(quantized.scale)),
        }
    }
}

fn code_name(code: Code) -> &'static str {
    match code {
        Code::Affine(_) => "AFFINE",
        Code::E2m1 => "E2M1",
        Code::E4m3 => "E4M3",
    }
}

fn scale_name(scale: ScaleType) -> String {
    match scale {
        ScaleType::Float(dtype) => dtype.to_string(),
        ScaleType::E8m0 => "e8m0".into(),
        ScaleType::E4m3 => "e4m3".into(),
    }
}
