//! Weights in the tiled layout of tile.cuh, and how they get there.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, ensure};
use celer_core::{Code, DType, Format, Quantized, ScaleType, Slab, Weight};

use crate::memory::Allocations;
use crate::{
    Address, Arg, Gpu, KernelSource, Launch, SourceFile, Stream, TiledMatrixArg, kernel_file, kernel_struct,
};

pub const TILE_ROWS: usize = 16;
pub const TILE_COLS: usize = 64;

/// Rows go to the device about this many bytes at a time.
const SLAB_BYTES: usize = 8 << 20;
/// More threads than this read slabs faster than one can upload them.
const READERS: usize = 8;

/// A weight in device memory: one matrix, or a stack of them.
#[derive(Clone, Copy, Debug)]
pub struct TiledMatrix {
    pub tiles: Address,
    pub format: Format,
    pub count: usize,
    /// Of each matrix.
    pub rows: usize,
    pub cols: usize,
}

impl From<TiledMatrix> for Arg {
    fn from(matrix: TiledMatrix) -> Self {
        matrix.arg().into()
    }
}

impl TiledMatrix {
    /// Whether the layout can hold this weight, or why not.
    pub fn supports(weight: &Weight) -> Result<()> {
        let fits = match weight.format {
            Format::Dense(dtype) => dtype != DType::U32,
            Format::Quantized(q) => q.group.is_multiple_of(16) && matches!(q.code.bits(), 2..=6 | 8),
        };
        ensure!(fits, "{} doesn't fit the tiled layout", weight.format);
        Ok(())
    }

    /// Rows of tiles in each matrix.
    pub fn tile_rows(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    /// Tiles in a row of tiles.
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
            Format::Quantized(q) => {
                Format::Quantized(Quantized { group: TILE_COLS.min(1 << q.group.trailing_zeros()), ..q })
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

    /// Runs of the weight's rows that are whole matrices, or whole rows of tiles within one.
    fn slabs(&self) -> Vec<Range<usize>> {
        let most = (SLAB_BYTES / self.format.row_bytes(self.cols)).max(1).next_multiple_of(TILE_ROWS);
        let cut =
            |rows: Range<usize>, size| rows.clone().step_by(size).map(move |at| at..rows.end.min(at + size));
        if self.rows <= most {
            return cut(0..self.count * self.rows, most / self.rows * self.rows).collect();
        }
        cut(0..self.count * self.rows, self.rows).flat_map(|matrix| cut(matrix, most)).collect()
    }

    /// Packs `rows`, whose codes, scales and biases are at `parts`.
    fn pack(&self, rows: &Range<usize>, parts: [Address; 3]) -> Launch {
        kernel_struct! {
            struct SlabArg { parts: [Address; 3], sizes: [u32; 4] }
        }

        let tile_row =
            |row: usize| row / self.rows * self.tile_rows() + (row % self.rows).div_ceil(TILE_ROWS);
        let tiles = (tile_row(rows.end) - tile_row(rows.start)) * self.chunks();
        let group = if let Format::Quantized(q) = self.format { q.group } else { 1 };
        let slab =
            SlabArg { parts, sizes: [rows.len(), self.cols, group, tile_row(rows.start)].map(|n| n as u32) };
        self.kernel(kernel_file!("pack.cu"), "pack")
            .launch([tiles.div_ceil(8), 1, 1], 256)
            .arg(slab)
            .arg(*self)
            .int(tiles)
    }
}

impl KernelSource {
    /// Sets the macros that tile.cuh needs to read this matrix.
    pub fn with_format_of(self, matrix: &TiledMatrix) -> Self {
        let (code, bits, group, scale) = match matrix.tile_format() {
            Format::Dense(dtype) => {
                (format!("DENSE_{dtype}").to_uppercase(), 8 * dtype.bytes(), TILE_COLS, "f32".into())
            }
            Format::Quantized(q) => {
                let code = match q.code {
                    Code::Affine(_) => "AFFINE",
                    Code::E2m1 => "E2M1",
                    Code::E4m3 => "E4M3",
                };
                let scale = match q.scale {
                    ScaleType::Float(dtype) => dtype.to_string(),
                    ScaleType::E8m0 => "e8m0".into(),
                    ScaleType::E4m3 => "e4m3".into(),
                };
                (code.into(), q.code.bits(), q.group, scale)
            }
        };
        self.define("CODE", code).define("BITS", bits).define("GROUP", group).define("SCALE", scale)
    }
}

/// Fills each matrix from its weight. Threads read slabs while this one uploads them, and the device
/// rearranges them, so the host never holds more than a few.
pub(crate) fn pack_all(gpu: &Gpu, stream: &mut dyn Stream, weights: &[(TiledMatrix, Weight)]) -> Result<()> {
    let jobs: Vec<_> = weights
        .iter()
        .flat_map(|(matrix, weight)| matrix.slabs().into_iter().map(move |rows| (matrix, weight, rows)))
        .collect();
    let mut staging = Allocations::new(gpu.driver.clone());
    let mut parts = [Address::NULL; 3];
    for (index, part) in parts.iter_mut().enumerate() {
        let sizes =
            jobs.iter().map(|(matrix, _, rows)| rows.len() * matrix.format.row_parts(matrix.cols)[index]);
        *part = staging.add(sizes.max().unwrap_or(0))?;
    }
    let launches = gpu.resolve(jobs.iter().map(|(matrix, _, rows)| matrix.pack(rows, parts)).collect())?;

    let next = AtomicUsize::new(0);
    let packed = thread::scope(|scope| {
        let (sender, slabs) = mpsc::sync_channel::<(usize, Result<Slab>)>(0);
        for _ in 0..jobs.len().min(thread::available_parallelism().map_or(1, usize::from)).min(READERS) {
            let (sender, jobs, next) = (sender.clone(), &jobs, &next);
            scope.spawn(move || {
                let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                let mut read =
                    indices.map_while(|index| jobs.get(index).map(|job| (index, job.1.read(job.2.clone()))));
                // A closed channel means that the load has already failed.
                let _ = read.try_for_each(|slab| sender.send(slab).map_err(drop));
            });
        }
        drop(sender);
        slabs.into_iter().try_for_each(|(index, slab)| {
            let slab = slab?;
            for (part, bytes) in parts.into_iter().zip([&slab.codes, &slab.scales, &slab.biases]) {
                if !bytes.is_empty() {
                    stream.upload(part, bytes)?;
                }
            }
            stream.launch(launches[index].0, &launches[index].1)
        })
    });
    packed.and(stream.finish())
}
