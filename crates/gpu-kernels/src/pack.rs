//! Uploads weights, and rearranges them into tiles on the device.
//!
//! Several threads read slabs of rows from the checkpoint while one uploads them, so the host never holds more
//! than a few slabs.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use anyhow::Result;
use celer_core::{Format, Slab, Weight};

use crate::context::GpuContext;
use crate::memory::Allocations;
use crate::{
    Address, Launch, Stream, TILE_ROWS, TiledMatrix, TiledMatrixArg, WARP_SIZE, kernel_file, kernel_struct,
};

/// Rows go to the device about this many bytes at a time.
const SLAB_BYTES: usize = 8 << 20;
/// More threads than this read slabs faster than one can upload them.
const MAX_READERS: usize = 8;
/// The warps in a block, each of which packs one tile.
const WARPS: usize = 8;

kernel_struct! {
    /// Rows as a checkpoint stores them. They are whole matrices, or part of one from a tile's first row on.
    struct SlabArg as Slab {
        codes: Address as "const u8*",
        scales: Address as "const u8*",
        biases: Address as "const u8*",
        rows: i32,
        cols: i32,
        /// The columns that share a stored scale, which may be more than a tile has.
        section: i32,
        /// The bytes of that scale, with any multipliers that follow it.
        section_scale_bytes: i32,
        /// The row of tiles that its first row belongs to.
        first_tile_row: i32,
    }

    struct PackArgs {
        slab: SlabArg,
        matrix: TiledMatrixArg,
        /// The tiles that the slab fills.
        tiles: i32,
    }
}

/// A matrix whose memory has yet to be filled from its weight.
pub(crate) struct Unpacked {
    pub(crate) matrix: TiledMatrix,
    pub(crate) weight: Weight,
}

/// Fills each matrix from its weight.
pub(crate) fn pack_all(gpu: &GpuContext, stream: &mut dyn Stream, weights: &[Unpacked]) -> Result<()> {
    let mut jobs = Vec::new();
    for Unpacked { matrix, weight } in weights {
        jobs.extend(slabs(matrix).into_iter().map(|rows| Job { matrix, weight, rows }));
    }
    let mut memory = Allocations::new(gpu.driver.clone());
    let staging = Staging::new(&mut memory, &jobs)?;
    let launches = gpu.resolve(jobs.iter().map(|job| job.launch(&staging)).collect())?;

    let packed = read_each(&jobs, |index, slab| {
        let (function, launch) = &launches[index];
        staging.upload(stream, &slab)?;
        stream.launch(*function, launch)
    });
    // The staging memory must outlive the launches, even after an error.
    let finished = stream.finish();
    packed.and(finished)
}

/// Cuts a weight's rows into runs that are whole matrices, or whole rows of tiles within one.
fn slabs(matrix: &TiledMatrix) -> Vec<Range<usize>> {
    let max_rows = (SLAB_BYTES / matrix.format.row_bytes(matrix.cols)).max(1).next_multiple_of(TILE_ROWS);
    let all_rows = 0..matrix.count * matrix.rows;
    if matrix.rows <= max_rows {
        let whole_matrices = max_rows / matrix.rows;
        cut(all_rows, whole_matrices * matrix.rows).collect()
    } else {
        cut(all_rows, matrix.rows).flat_map(|one_matrix| cut(one_matrix, max_rows)).collect()
    }
}

/// Runs of `size` rows, of which the last may be shorter.
fn cut(rows: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = rows.end;
    rows.step_by(size).map(move |start| start..end.min(start + size))
}

/// One slab to read, upload and pack.
struct Job<'a> {
    matrix: &'a TiledMatrix,
    weight: &'a Weight,
    rows: Range<usize>,
}

impl Job<'_> {
    fn launch(&self, staging: &Staging) -> Launch {
        let matrix = self.matrix;
        // The rows of tiles that come before a row. Each matrix of a stack starts a new one.
        let tile_row =
            |row: usize| row / matrix.rows * matrix.tile_rows() + (row % matrix.rows).div_ceil(TILE_ROWS);
        let first_tile_row = tile_row(self.rows.start);
        let tiles = (tile_row(self.rows.end) - first_tile_row) * matrix.chunks();
        let (section, section_scale_bytes) = match matrix.format {
            Format::Quantized(quantized) => (quantized.section(), quantized.section_scale_bytes()),
            Format::Dense(_) => (1, 0),
        };
        let slab = SlabArg {
            codes: staging.codes,
            scales: staging.scales,
            biases: staging.biases,
            rows: self.rows.len() as i32,
            cols: matrix.cols as i32,
            section: section as i32,
            section_scale_bytes: section_scale_bytes as i32,
            first_tile_row: first_tile_row as i32,
        };
        let kernel = matrix.kernel(kernel_file!("pack.cu"), "pack").define("WARPS", WARPS);
        let args = PackArgs { slab, matrix: matrix.arg(), tiles: tiles as i32 };
        kernel.launch([tiles.div_ceil(WARPS), 1, 1], WARPS * WARP_SIZE).args(args)
    }
}

/// Device memory with room for the parts of any one slab.
struct Staging {
    codes: Address,
    scales: Address,
    biases: Address,
}

impl Staging {
    fn new(memory: &mut Allocations, jobs: &[Job]) -> Result<Self> {
        let mut code_bytes = 0;
        let mut scale_bytes = 0;
        let mut bias_bytes = 0;
        for Job { matrix, rows, .. } in jobs {
            let [codes, scales, biases] = matrix.format.row_parts(matrix.cols);
            code_bytes = code_bytes.max(rows.len() * codes);
            scale_bytes = scale_bytes.max(rows.len() * scales);
            bias_bytes = bias_bytes.max(rows.len() * biases);
        }
        Ok(Self {
            codes: memory.add(code_bytes)?,
            scales: memory.add(scale_bytes)?,
            biases: memory.add(bias_bytes)?,
        })
    }

    fn upload(&self, stream: &mut dyn Stream, slab: &Slab) -> Result<()> {
        for (to, bytes) in
            [(self.codes, &slab.codes), (self.scales, &slab.scales), (self.biases, &slab.biases)]
        {
            if !bytes.is_empty() {
                stream.upload(to, bytes)?;
            }
        }
        Ok(())
    }
}

/// Reads the jobs' slabs on other threads, in any order, and gives each to `take` with its job's index.
fn read_each(jobs: &[Job], mut take: impl FnMut(usize, Slab) -> Result<()>) -> Result<()> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let next = AtomicUsize::new(0);
    thread::scope(|scope| {
        // The channel has no buffer, so each reader holds at most one slab.
        let (sender, receiver) = mpsc::sync_channel(0);
        for _ in 0..jobs.len().min(cores).min(MAX_READERS) {
            let sender = sender.clone();
            scope.spawn(|| read_until_done(jobs, &next, sender));
        }
        drop(sender);
        for (index, slab) in receiver {
            take(index, slab?)?;
        }
        Ok(())
    })
}

fn read_until_done(jobs: &[Job], next: &AtomicUsize, sender: SyncSender<(usize, Result<Slab>)>) {
    loop {
        let index = next.fetch_add(1, Ordering::Relaxed);
        let Some(job) = jobs.get(index) else { return };
        // A closed channel means that the load has already failed.
        if sender.send((index, job.weight.read(job.rows.clone()))).is_err() {
            return;
        }
    }
}
