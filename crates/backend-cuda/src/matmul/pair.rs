//! Runs two matmuls of one input side by side, on different SMs, where their formats keep them from being merged.
//!
//! Most GGUF files give the values' projection more bits than the queries' and the keys'. Alone, so small a matmul would
//! leave most SMs idle, and would put one more barrier between the others and attention.

use anyhow::Result;
use celer_core::ops::{self, Epilogue, Matmul, Stack};
use celer_core::{
    Call, FusionRule, KernelChoice, Node, Op, Provider, Query, Rewrite, Shape, Site, Support, View,
    inventory, require,
};
use celer_gpu_kernels::{Build, Builder, DeviceStep, Launch, Launcher, TILE_COLS, TILE_ROWS, Tensor};

use super::gemm::{self, Overlap};
use super::inputs::{self, TokenTiles};
use super::problem::Problem;
use super::tiling::Tiling;
use super::{Prepared, as_bytes, gemv};
use crate::KERNEL_SET;

/// It has the inputs that both matmuls have, and gives their results side by side.
const MATMUL_PAIR: Op<[Matmul; 2]> = Op { name: "matmul_pair", shapes };

// It comes last, once the norm has become both matmuls' prologue.
inventory::submit!(FusionRule { name: MATMUL_PAIR.name, priority: 5, switch: None, propose });

inventory::submit!(Provider {
    set: KERNEL_SET,
    op: MATMUL_PAIR.name,
    name: "cuda-tensor-core",
    priority: 10,
    supports,
    build: &(build as Build),
});

fn shapes([first, second]: &[Matmul; 2], inputs: &[Shape]) -> Result<Vec<Shape>> {
    let result = (ops::MATMUL.shapes)(first, inputs)?[0];
    let more = (ops::MATMUL.shapes)(second, inputs)?[0].width;
    Ok(vec![result.with(result.width + more, result.kind)])
}

fn propose(site: &mut Site) -> Result<Option<Rewrite>> {
    let can_pair = |node: &Node| {
        let matmul = *node.attrs(ops::MATMUL)?;
        let has_whole_tiles =
            matmul.weight.rows.is_multiple_of(TILE_ROWS) && matmul.weight.cols.is_multiple_of(TILE_COLS);
        let is_bare = matmul.stack == Stack::One && matmul.epilogue == Epilogue::default();
        (has_whole_tiles && is_bare && matmul.input_norm().is_none()).then_some(matmul)
    };
    let own = site.node().clone();
    let Some(first) = can_pair(&own) else { return Ok(None) };
    let format = |matmul: &Matmul| site.module.weight(matmul.weight).ok().map(|weight| weight.format);
    let mut later_readers =
        site.readers(own.inputs[0]).iter().filter(|&&position| position > site.position());
    let found = later_readers.find_map(|&position| {
        let node = site.node_at(position).filter(|node| node.inputs == own.inputs)?;
        let second = can_pair(node)?;
        let is_alike = (second.kind, second.prologue) == (first.kind, first.prologue);
        (is_alike && format(&second) != format(&first)).then_some((position, second, node.outputs[0]))
    });
    let Some((position, second, second_result)) = found else { return Ok(None) };

    let pair = site.module.node(MATMUL_PAIR, &own.inputs, [first, second])?;
    let (whole, middle) = (pair.outputs[0], first.weight.rows);
    let first_part = site.replacement(ops::SLICE, &[whole], 0..middle, &own.outputs)?;
    let second_part =
        site.replacement(ops::SLICE, &[whole], middle..middle + second.weight.rows, &[second_result])?;
    Ok(site.rewrite(vec![pair, first_part, second_part], [position]))
}

fn supports(query: &Query) -> Support {
    for matmul in query.node.expect(MATMUL_PAIR)? {
        let weight = query.module.weight(matmul.weight)?;
        require(!query.abilities.rounds_to_fp8(weight.format), "the two would need different inputs")?;
        celer_gpu_runtime::supports_format(weight)?;
    }
    Ok(())
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let whole = call.outputs[0];
    let mut problem = |matmul: Matmul, first_col: usize| {
        let offset = whole.offset + first_col * whole.dtype.bytes();
        Problem::new(builder, &call.inputs, &[View { offset, width: matmul.weight.rows, ..whole }], matmul)
    };
    let &[first, second] = call.node.expect(MATMUL_PAIR)?;
    let (mut first, mut second) = (problem(first, 0)?, problem(second, first.weight.rows)?);
    let shares_sms = first.input_is_ready() && first.hardware.processors > 1;
    if shares_sms {
        gemv::share_blocks(&mut first, &mut second);
    }
    let pair = Pair {
        parts: [Prepared::new(builder, first)?, Prepared::new(builder, second)?],
        result: builder.tensor(&whole),
    };
    Ok(Box::new(move |step, out| {
        let [first, second] = &pair.parts;
        let rows = step.count(first.problem.operands.x.rows);
        if shares_sms && !first.runs_as_phase(step) {
            pair.launch_gemms(step, rows, out);
        } else if shares_sms && rows <= gemv::MAX_ROWS {
            out.push(gemv::launch_side_by_side(&first.problem, &second.problem, rows, pair.result));
        } else {
            first.launch(step, out);
            second.launch(step, out);
        }
    }))
}

struct Pair {
    parts: [Prepared; 2],
    result: Tensor,
}

impl Pair {
    fn launch_gemms(&self, step: &DeviceStep, rows: usize, out: &mut Vec<Launch>) {
        let Prepared { problem, workspace, .. } = &self.parts[0];
        let (tiles, rescales) = (TokenTiles::new(workspace, step, rows), workspace.rescales(step));
        if problem.is_rescaled() {
            out.push(inputs::find_rescales(problem, rows, rescales));
        }
        let tilings = self.tilings(rows, step.shape.kernel_choice.for_rows(problem.operands.x.rows));
        for ((part, tiling), overlap) in self.parts.iter().zip(tilings).zip([Overlap::First, Overlap::Second])
        {
            let x = as_bytes(part.problem.operands.x);
            out.push(gemm::launch(&part.problem, &tiling, overlap, x, tiles, rescales));
        }
    }

    /// If the first GEMM fits its share of the SMs in one wave, the second is made to fit those that it leaves.
    fn tilings(&self, rows: usize, choice: KernelChoice) -> [Tiling; 2] {
        let [first, second] = self.parts.each_ref().map(|part| &part.problem);
        let processors = first.hardware.processors;
        if first.hopper && choice == KernelChoice::BySize {
            let share = (processors * first.matrix().rows / self.result.width).max(1);
            let tiling = Tiling::fastest_on(first, rows, share);
            if tiling.busy_processors() <= share {
                return [tiling, Tiling::fastest_on(second, rows, processors - tiling.busy_processors())];
            }
        }
        [first, second].map(|problem| Tiling::choose(problem, rows, choice))
    }
}
