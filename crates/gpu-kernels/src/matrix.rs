//! Weights in the tiled layout of tile.cuh.

use celer_core::{Code, DType, Format, Multiplier, Quantized, ScaleType};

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

    /// With twins, this is an average.
    pub fn tile_bytes(&self) -> usize {
        self.window_bytes() - self.twins_shared_bytes() / 2
    }

    /// The bytes that a kernel needs in order to read one tile.
    pub fn window_bytes(&self) -> usize {
        match self.tile_format() {
            Format::Quantized(q @ Quantized { multiplier: Some(multiplier), .. }) => {
                let multiplier_bits = TILE_COLS / q.group * fields(q) * multiplier.bits();
                TILE_ROWS * (8 * q.code.bytes(TILE_COLS) + multiplier_bits) / 8 + self.twins_shared_bytes()
            }
            format => TILE_ROWS * format.row_bytes(TILE_COLS),
        }
    }

    /// Whether its tiles come in twos that share scales, so that a run of them must start and end at an even chunk.
    pub fn has_twins(&self) -> bool {
        self.twins_shared_bytes() > 0
    }

    fn twins_shared_bytes(&self) -> usize {
        match self.format {
            Format::Quantized(q) if q.multiplier.is_some() => TILE_ROWS * fields(q) * q.scale.bytes(),
            _ => 0,
        }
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

    /// A kernel with the macros that weights.cuh needs.
    pub fn kernel(&self, file: SourceFile, entry: &'static str) -> KernelSource {
        KernelSource::new(file, entry).with_format_of(self)
    }
}

impl KernelSource {
    /// Sets the macros that weights.cuh needs to read this matrix.
    pub fn with_format_of(self, matrix: &TiledMatrix) -> Self {
        // The code that reads every kind of format is compiled, whether or not it runs.
        let plain = self
            .define("LOOKUP", "NO_LOOKUP")
            .define("LEVELS", "0, 0, 0, 0")
            .define("UNIT", 1)
            .define("INDEX_BITS", 0)
            .define("CODEBOOK", 0);
        match matrix.tile_format() {
            Format::Dense(dtype) => plain
                .define("CODE", format!("DENSE_{dtype}").to_uppercase())
                .define("BITS", 8 * dtype.bytes())
                .define("OCTET_BITS", 64 * dtype.bytes())
                .define("GROUP", TILE_COLS)
                .define("SCALE", DType::F32)
                .define("MULTIPLIER", multiplier_name(None)),
            Format::Quantized(quantized) => plain
                .define("CODE", code_name(quantized.code))
                .define("BITS", quantized.code.bits())
                .define("OCTET_BITS", quantized.code.bytes(64))
                .define("GROUP", quantized.group)
                .define("SCALE", scale_name(quantized.scale))
                .define("MULTIPLIER", multiplier_name(quantized.multiplier))
                .with_lookup(quantized.code),
        }
    }

    fn with_lookup(self, code: Code) -> Self {
        let Some(levels) = code.levels() else { return self };
        let bytes = levels.as_bytes();
        let kernel = self
            .define("BITS", u8::BITS)
            .define("LEVELS", list(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word))))
            .define("UNIT", format!("{:?}f", levels.unit()));
        let Code::Codebook(codebook) = code else { return kernel.define("LOOKUP", "IN_LEVELS") };
        kernel
            .define("LOOKUP", "IN_CODEBOOK")
            .define("INDEX_BITS", list(codebook.index_bits().map(|bits| bits as u32)))
            .define("CODEBOOK", list(codebook.tables.concat().into_iter()))
    }
}

/// A scale, and a bias if there is one.
fn fields(format: Quantized) -> usize {
    1 + usize::from(format.code.has_bias())
}

fn list(words: impl Iterator<Item = u32>) -> String {
    Vec::from_iter(words.map(|word| format!("{word:#x}"))).join(",")
}

fn code_name(code: Code) -> &'static str {
    match code {
        Code::Affine(_) => "AFFINE",
        Code::Symmetric(_) | Code::Nonlinear(_) | Code::Codebook(_) => "SYMMETRIC",
        Code::E2m1 => "E2M1",
        Code::E4m3 => "E4M3",
    }
}

fn multiplier_name(multiplier: Option<Multiplier>) -> &'static str {
    match multiplier {
        None => "NO_MULTIPLIER",
        Some(Multiplier::I8) => "I8_MULTIPLIER",
        Some(Multiplier::U4) => "U4_MULTIPLIER",
        Some(Multiplier::Odd4) => "ODD4_MULTIPLIER",
    }
}

fn scale_name(scale: ScaleType) -> String {
    match scale {
        ScaleType::Float(dtype) => dtype.to_string(),
        ScaleType::E8m0 => "e8m0".into(),
        ScaleType::E4m3 => "e4m3".into(),
    }
}
