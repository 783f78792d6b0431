//! Finds every kernel that a program's steps can need, so that all can be compiled before the first request.
//!
//! Steps come in millions of shapes, but providers choose among a few variants by thresholds. So each of a
//! step's counts falls into buckets, within which only the grids and the arguments differ. No step is padded to
//! its bucket. Only the providers and the linker know the thresholds, so they are found by asking:
//!
//! 1. Each count is swept by itself. A new bucket starts wherever a kernel appears for the first time.
//! 2. The buckets' edges are tried in combination, because a linker may make one kernel out of several.

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use celer_core::{GraphId, KernelChoice, Limits, Plan, Vision};

use crate::{KernelSource, SHORT_SPAN, StepShape, parallel};

/// A sweep tries every count up to this one.
const DENSE_COUNTS: usize = 128;
/// Beyond that, buckets are far wider than this, so it tries only the multiples of this.
const SPARSE_STRIDE: usize = 16;
/// Each size of tile that is tried is larger than the last by that size divided by this.
const TILE_STEPS: usize = 64;
/// Steps of up to this many rows are also tried with every number of short spans.
const FEW_ROWS: usize = 2 * SHORT_SPAN;

pub(crate) type Kernels = HashSet<KernelSource>;

/// The kernels of all the plan's steps. `kernels_of` gives those of one.
pub(crate) fn all_kernels(
    plan: &Plan,
    kernels_of: impl Fn(StepShape) -> Result<Kernels> + Sync,
) -> Result<Kernels> {
    let choices: &[_] = if plan.deterministic {
        &[KernelChoice::Prefill, KernelChoice::Decode]
    } else {
        &[KernelChoice::BySize]
    };
    let mut all = Kernels::new();
    for graph in (0..plan.graphs.len()).map(GraphId) {
        for &kernel_choice in choices {
            let limits = &Limits { rows: plan.max_rows(graph), ..plan.limits.clone() };
            let search = Search {
                limits,
                is_recurrent: !plan.module.states.recurrent.is_empty(),
                graph,
                kernel_choice,
                kernels_of: &kernels_of,
            };
            match plan.module.vision.as_ref().filter(|_| plan.module.graphs[graph.0].is_tower()) {
                Some(_) if kernel_choice == KernelChoice::Decode => {}
                Some(vision) => search.run_for_tower(vision, &mut all)?,
                None => search.run(&mut all)?,
            }
        }
    }
    Ok(all)
}

/// The counts of a step that kernels are chosen by.
#[derive(Clone, Copy)]
struct Counts {
    rows: usize,
    /// Of those, the rows that are decoding. The others are one prompt's.
    short_rows: usize,
    outputs: usize,
}

/// The search among one graph's steps that have one choice of kernels.
struct Search<'a> {
    limits: &'a Limits,
    is_recurrent: bool,
    graph: GraphId,
    kernel_choice: KernelChoice,
    kernels_of: &'a (dyn Fn(StepShape) -> Result<Kernels> + Sync),
}

impl Search<'_> {
    fn run(&self, all: &mut Kernels) -> Result<()> {
        let max_rows = self.max_rows();
        let max_outputs = self.limits.outputs;
        let max_short_rows = max_rows.min(self.limits.spans * SHORT_SPAN);
        let decoding = |rows| Counts { rows, short_rows: rows, outputs: rows };
        let prompt = |rows| Counts { rows, short_rows: 0, outputs: 1 };
        let with_outputs = |outputs| Counts { outputs, ..prompt(max_rows) };
        let with_short_rows = |short_rows| Counts { short_rows, ..prompt(max_rows) };

        let row_edges = &self.sweep(max_short_rows, decoding, all)? | &self.sweep(max_rows, prompt, all)?;
        let short_row_edges = self.sweep(max_short_rows, with_short_rows, all)?;
        self.sweep(max_outputs, with_outputs, all)?;

        let mut shapes = HashSet::new();
        for &rows in &row_edges {
            let beside_shortest_prompt = rows.saturating_sub(SHORT_SPAN + 1);
            for &short_rows in short_row_edges.iter().chain(&[0, beside_shortest_prompt, rows]) {
                // The outputs' launches are linked with the others only if every row is an output.
                for outputs in [0, rows] {
                    let shape = self.shape(Counts { rows, short_rows, outputs });
                    shapes.insert(shape);
                    // A recurrent op has blocks for each span, and a linker may go by their number.
                    if self.is_recurrent && shape.rows <= FEW_ROWS {
                        let fewer = shape.short_rows.div_ceil(SHORT_SPAN)..shape.short_spans;
                        shapes.extend(fewer.map(|short_spans| StepShape { short_spans, ..shape }));
                    }
                }
            }
        }
        self.add_kernels(&Vec::from_iter(shapes), all)
    }

    /// A tower's step is one tile. Tiles have a far wider range than other steps, so the larger ones are tried in
    /// proportion to their size.
    fn run_for_tower(&self, vision: &Vision, all: &mut Kernels) -> Result<()> {
        let next = |&tokens: &usize| {
            (tokens < vision.tile_tokens).then(|| (tokens + 1 + tokens / TILE_STEPS).min(vision.tile_tokens))
        };
        let shapes = std::iter::successors(Some(1), next).map(|tokens| {
            self.shape(Counts { rows: tokens * vision.tower.group(), short_rows: 0, outputs: 0 })
        });
        self.add_kernels(&Vec::from_iter(shapes), all)
    }

    /// Varies one count from 1 to `max`, and gives the first and the last value that it tried in each bucket.
    fn sweep(
        &self,
        max: usize,
        counts: impl Fn(usize) -> Counts,
        all: &mut Kernels,
    ) -> Result<BTreeSet<usize>> {
        let is_tried =
            |&value: &usize| value <= DENSE_COUNTS || value.is_multiple_of(SPARSE_STRIDE) || value == max;
        let values = Vec::from_iter((1..=max).filter(is_tried));
        let shapes = Vec::from_iter(values.iter().map(|&value| self.shape(counts(value))));

        let mut seen = Kernels::new();
        let mut edges = BTreeSet::from([max]);
        let mut previous = None;
        for (value, kernels) in
            values.into_iter().zip(parallel::map(&shapes, |&shape| (self.kernels_of)(shape)))
        {
            let kernels = kernels?;
            if !kernels.is_subset(&seen) {
                edges.extend(previous.into_iter().chain([value]));
                seen.extend(kernels);
            }
            previous = Some(value);
        }
        all.extend(seen);
        Ok(edges)
    }

    fn add_kernels(&self, shapes: &[StepShape], all: &mut Kernels) -> Result<()> {
        // A megakernel's source is long, so only those that are new are kept.
        let known = &*all;
        let new_kernels = |&shape: &StepShape| -> Result<Kernels> { Ok(&(self.kernels_of)(shape)? - known) };
        for kernels in parallel::map(shapes, new_kernels) {
            all.extend(kernels?);
        }
        Ok(())
    }

    fn max_rows(&self) -> usize {
        if self.kernel_choice == KernelChoice::Decode { self.limits.decode_rows() } else { self.limits.rows }
    }

    /// The shape of a step that comes as near to these counts as a real one can.
    fn shape(&self, counts: Counts) -> StepShape {
        let rows = counts.rows.min(self.max_rows());
        let outputs = counts.outputs.min(rows).min(self.limits.outputs);
        let short_rows = match self.kernel_choice {
            KernelChoice::BySize => counts.short_rows.min(rows),
            KernelChoice::Prefill => 0,
            KernelChoice::Decode => rows,
        };
        let mut shape = StepShape {
            graph: self.graph,
            kernel_choice: self.kernel_choice,
            rows,
            short_rows,
            short_spans: short_rows,
            outputs,
            sequences: outputs.clamp(1, self.limits.spans),
            ..StepShape::default()
        };
        shape.add_attention(rows - short_rows);
        shape
    }
}
