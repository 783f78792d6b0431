//! Runs a matmul by any method: stages the inputs, shares out the strips and runs the epilogue.

use std::ops::Range;

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::GATE_RUN;

use super::{Method, TILE_ROWS};
use crate::matmul::LoadedMatmul;
use crate::matrix::{Expansion, Layout, STRIP_ROWS};
use crate::schedule::Item;
use crate::shared::Shared;
use crate::simd::{LANES, Math, Simd, prefetch, vectorize};
use crate::workspace::{Buffer, Parts};
use crate::{Input, Kernel, Loader, Output, Step};

/// A band of staged inputs stays in a core's own cache while the strips pass by.
const BAND_BYTES: usize = 768 << 10;

/// One input's results for one strip.
type Sums = [[f32; LANES]; 2];

/// Builds the kernel of any matmul, around a method for its weight's layout.
pub(super) fn build<S: Simd, M: Method<S>>(
    s: S,
    loader: &mut Loader,
    call: &Call,
    method: impl FnOnce(Layout) -> M,
) -> Result<Kernel> {
    let op = LoadedMatmul::load(loader, call)?;
    let expansion = Expansion::of(op.matrix.layout);
    let layout = expansion.as_ref().map_or(op.matrix.layout, |expansion| expansion.expanded);
    Ok(Driver { s, method: Box::new(method(layout)), op, expansion }.into_kernel())
}

/// The same for a matmul that has been loaded.
#[cfg(target_arch = "x86_64")]
pub(super) fn around<S: Simd>(s: S, op: LoadedMatmul, method: impl Method<S>) -> Kernel {
    Driver { s, method: Box::new(method), op, expansion: None }.into_kernel()
}

/// A method whose tile height is chosen at run time, so that all methods share one driver.
trait AnyHeight<S>: Send + Sync {
    fn height(&self) -> usize;
    fn words(&self) -> usize;
    fn stage(&self, s: S, inputs: &[&[f32]], tile: &mut [u32]);
    fn multiply(&self, s: S, strip: &[u8], tile: &[u32], sums: &mut [Sums]);
}

impl<S: Simd, M: Method<S>> AnyHeight<S> for M {
    fn height(&self) -> usize {
        M::HEIGHT
    }

    fn words(&self) -> usize {
        Method::words(self)
    }

    fn stage(&self, s: S, inputs: &[&[f32]], tile: &mut [u32]) {
        self.run(
            s,
            #[inline(always)]
            || Method::stage(self, s, inputs, tile),
        );
    }

    fn multiply(&self, s: S, strip: &[u8], tile: &[u32], sums: &mut [Sums]) {
        // Two panels at once halve the loads of inputs. With few inputs, one stream from memory matters more.
        match sums.len() {
            8 if const { S::TILE_ROWS >= 8 } => multiply::<S, 2, 8>(s, self, strip, tile, sums),
            8 if const { S::TILE_ROWS < 8 && M::HEIGHT >= 8 } => {
                multiply::<S, 1, 8>(s, self, strip, tile, sums)
            }
            4 if const { M::HEIGHT >= 4 } => multiply::<S, 1, 4>(s, self, strip, tile, sums),
            2 => multiply::<S, 1, 2>(s, self, strip, tile, sums),
            _ => multiply::<S, 1, 1>(s, self, strip, tile, sums),
        }
    }
}

fn multiply<S: Simd, const P: usize, const R: usize>(
    s: S,
    method: &impl Method<S>,
    strip: &[u8],
    tile: &[u32],
    sums: &mut [Sums],
) {
    let panel_bytes = strip.len() / 2;
    method.run(
        s,
        #[inline(always)]
        || {
            for first in (0..2).step_by(P) {
                let panels =
                    std::array::from_fn(|panel| &strip[(first + panel) * panel_bytes..][..panel_bytes]);
                let mut totals = [[s.splat(0.0); P]; R];
                if P * R >= S::REGISTERS / 2 {
                    // They don't fit the registers beside a block's sums. This keeps them in place in
                    // memory, where the compiler would shuffle both through unaligned spills.
                    std::hint::black_box(&mut totals);
                }
                method.multiply(s, panels, tile, &mut totals);
                for (sums, found) in sums[..R].iter_mut().zip(&totals) {
                    for (sums, &found) in sums[first..][..P].iter_mut().zip(found) {
                        *sums = s.to_array(found);
                    }
                }
            }
        },
    );
}

struct Driver<S> {
    s: S,
    op: LoadedMatmul,
    method: Box<dyn AnyHeight<S>>,
    expansion: Option<Expansion>,
}

impl<S: Simd> Driver<S> {
    fn into_kernel(self) -> Kernel {
        Box::new(move |step, inputs, outputs| self.multiply_all(step, inputs, &outputs[0]))
    }

    fn multiply_all(&self, step: &mut Step, inputs: &[Input], output: &Output) {
        let Shared { buffer, schedule, .. } = step.shared;
        let (words, strips, cols) =
            (self.method.words(), self.op.matrix.strips(), self.op.matrix.layout.cols);
        self.op.list_items(inputs, &mut schedule.items);
        // A narrow matrix has too few strips to keep many threads busy, so its rows are split further.
        let for_threads = (schedule.items.len() * strips).div_ceil(4 * step.pool.threads());
        schedule.cut(self.method.height(), (BAND_BYTES / (4 * words)).min(for_threads).max(4 * TILE_ROWS));

        let staged = buffer.get(schedule.items.len() * words);
        let parts = Parts::new(staged);
        step.pool.run_small(schedule.tiles.len(), schedule.tiles[0].len() * cols, &|tile| {
            let tile = schedule.tiles[tile].clone();
            // SAFETY: tiles don't overlap.
            let staged = unsafe { parts.part(tile.start * words..tile.end * words) };
            self.stage(inputs, &schedule.items[tile], staged);
        });

        step.pool.run(schedule.bands.len() * strips, &|task| {
            let (tiles, strip) = (&schedule.tiles[schedule.bands[task / strips].clone()], task % strips);
            self.with_strip(schedule.items[tiles[0].start].matrix, strip, |weights| {
                let mut sums = [Sums::default(); TILE_ROWS];
                for tile in tiles {
                    let (items, sums) = (&schedule.items[tile.clone()], &mut sums[..tile.len()]);
                    self.fetch_results(strip, items, inputs, output);
                    self.method.multiply(
                        self.s,
                        weights,
                        &staged[tile.start * words..tile.end * words],
                        sums,
                    );
                    // SAFETY: no other task has this strip of these items.
                    unsafe { self.epilogue(strip, items, sums, inputs, output) };
                }
            });
        });
    }

    /// Lends a strip of weights, in the method's layout.
    #[inline]
    fn with_strip(&self, matrix: usize, strip: usize, work: impl FnOnce(&[u8])) {
        let stored = self.op.matrix.strip(matrix, strip);
        let Some(expansion) = &self.expansion else { return work(stored) };
        Buffer::local(expansion.expanded.strip_bytes(), |expanded| {
            vectorize!(self.s, expansion.expand(stored, expanded));
            work(expanded);
        });
    }

    fn stage(&self, inputs: &[Input], items: &[Item], tile: &mut [u32]) {
        let cols = self.op.matrix.layout.cols;
        Buffer::local(if self.op.changes_inputs() { items.len() * cols } else { 0 }, |prepared| {
            let mut rows = [&[][..]; TILE_ROWS];
            rows.iter_mut().zip(items).for_each(|(row, item)| *row = self.op.input(inputs, item));
            if self.op.changes_inputs() {
                for (row, prepared) in rows.iter_mut().zip(prepared.chunks_mut(cols)) {
                    vectorize!(self.s, self.op.prepare(row, prepared));
                    *row = prepared;
                }
            }
            self.method.stage(self.s, &rows[..items.len()], tile);
        });
    }

    /// The columns of an item's result that one strip gives.
    #[inline]
    fn columns(&self, strip: usize) -> Range<usize> {
        let each = if self.op.gate.is_some() { LANES } else { STRIP_ROWS };
        strip * each..self.op.width().min((strip + 1) * each)
    }

    /// Asks for the lines that `epilogue` will touch, which lie too far apart for the hardware to predict.
    fn fetch_results(&self, strip: usize, items: &[Item], inputs: &[Input], output: &Output) {
        for item in items {
            for col in self.columns(strip).step_by(LANES) {
                prefetch(output.address(item.row, item.slot * self.op.width() + col));
                if self.op.residual.is_some() {
                    prefetch(&inputs[1].row(item.row)[col]);
                }
            }
        }
    }

    /// Applies the bias, the gate and the residual to one strip's sums, and stores them.
    ///
    /// # Safety
    /// Nothing else may be using this strip of these items' results.
    unsafe fn epilogue(
        &self,
        strip: usize,
        items: &[Item],
        sums: &mut [Sums],
        inputs: &[Input],
        output: &Output,
    ) {
        let (s, op) = (self.s, &self.op);
        let cols = self.columns(strip);
        let bias = op.bias(items[0].matrix).map_or(&[][..], |bias| &bias[strip * STRIP_ROWS..]);
        vectorize!(s, {
            for (item, sums) in items.iter().zip(sums) {
                for (sums, bias) in sums.iter_mut().zip(bias.chunks(LANES)) {
                    *sums = s.to_array(s.add(s.load(sums), s.load_some(bias)));
                }
                if let Some(activation) = op.gate {
                    let [gate_low, up_low, gate_high, up_high]: [[f32; GATE_RUN]; 4] = bytemuck::cast(*sums);
                    let [gate, up]: Sums = bytemuck::cast([gate_low, gate_high, up_low, up_high]);
                    sums[0] = s.to_array(s.activate(activation, s.load(&gate), s.load(&up)));
                }
                let start = item.slot * op.width() + cols.start;
                // SAFETY: the caller rules out aliases.
                let out = unsafe { output.part(item.row, start..start + cols.len()) };
                for (half, out) in out.chunks_mut(LANES).enumerate() {
                    let mut y = s.load(&sums[half]);
                    if let Some(activation) = op.self_gate {
                        y = s.activate(activation, y, y);
                    }
                    if let Some(factor) = op.residual {
                        // Not fused into one rounding, so that it is bit-identical to a separate sum.
                        let residual = s.load_some(&inputs[1].row(item.row)[cols.start + half * LANES..]);
                        y = s.add(residual, s.mul(s.splat(factor), y));
                    }
                    s.store_some(y, out);
                }
            }
        });
    }
}
