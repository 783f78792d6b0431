//! The provider of matrix products, which takes each step's [`Route`].

use anyhow::Result;
use celer_core::ops::Stack;
use celer_core::{Abilities, Call, Provider, inventory, ops};
use celer_gpu_kernels::{
    Address, Build, Builder, DeviceStep, KernelSource, Launch, Launcher, Operands, SourceFile, TILE_COLS,
    TiledMatrix, kernel_file, kernel_struct, supports_matmul,
};

use crate::route::Route;
use crate::{TUNED, gemm, gemv};

inventory::submit!(Provider {
    set: TUNED,
    op: ops::MATMUL.name,
    name: "rocm-matmul",
    priority: 10,
    supports: supports_matmul,
    build: &(build as Build),
});

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let operands = Operands::new(builder, call)?;
    let product = Tuned::new(builder, operands);
    Ok(Box::new(move |step, out| product.launch(step, out)))
}

kernel_struct! {
    pub(crate) struct WorkArg as Work {
        lists: Address,
        rows: i32,
    }
}

/// A step's items, in runs that each meet one matrix.
pub(crate) struct Work {
    pub(crate) arg: WorkArg,
    pub(crate) listed: bool,
    pub(crate) runs: usize,
    /// Of a run; for listed items, the mean.
    pub(crate) length: usize,
}

/// One call, ready to launch.
pub(crate) struct Tuned {
    pub(crate) operands: Operands,
    pub(crate) abilities: Abilities,
}

impl Tuned {
    pub(crate) fn new(builder: &mut Builder, operands: Operands) -> Self {
        let (abilities, rows) = (builder.abilities().clone(), builder.most(operands.x.rows));
        builder.need_workspace(match (operands.matmul.stack, Route::choose(&abilities, &operands, rows)) {
            (Stack::PerExpert(experts), _) => experts * (rows + 1) * size_of::<u32>(),
            // A route that dequantizes in some step also does in every longer one.
            (_, Route::DequantGemm) => gemm::slab(&operands.matrix).1,
            _ => 0,
        });
        Self { operands, abilities }
    }

    pub(crate) fn rows(&self, step: &DeviceStep) -> usize {
        step.count(self.operands.x.rows)
    }

    pub(crate) fn has_experts(&self) -> bool {
        matches!(self.operands.matmul.stack, Stack::PerExpert(_))
    }

    /// A kernel with the macros that every product here needs.
    pub(crate) fn kernel(&self, file: SourceFile, entry: &'static str, listed: bool) -> KernelSource {
        self.kernel_for(&self.operands.matrix, file, entry, listed)
    }

    /// The same for a copy of the weight in another format, so that every format's copy shares a kernel.
    pub(crate) fn kernel_for(
        &self,
        copy: &TiledMatrix,
        file: SourceFile,
        entry: &'static str,
        listed: bool,
    ) -> KernelSource {
        let Operands { kernel, x, matrix, .. } = &self.operands;
        let wide = x.is_aligned() && matrix.cols.is_multiple_of(TILE_COLS);
        let kernel = kernel.sibling(file, entry).with_format_of(copy);
        kernel.define("NAME", entry).define("WIDE", wide).define("LISTED", listed)
    }

    pub(crate) fn launch(&self, step: &DeviceStep, out: &mut Vec<Launch>) {
        let rows = self.rows(step);
        match Route::choose(&self.abilities, &self.operands, rows) {
            Route::Portable => out.push(self.operands.portable_launch(rows)),
            Route::Gemv => out.push(gemv::launch(self, &self.by_slot(step))),
            Route::ExpertBatched => {
                let work = self.by_expert(step, out);
                out.push(gemv::launch(self, &work));
            }
            Route::Gemm => {
                let work = if self.has_experts() { self.by_expert(step, out) } else { self.by_slot(step) };
                out.push(gemm::launch(self, &work));
            }
            Route::DequantGemm => gemm::launch_expanded(self, &self.by_slot(step), step.workspace, out),
        }
    }

    pub(crate) fn by_slot(&self, step: &DeviceStep) -> Work {
        let (runs, length) = (self.operands.slots.count as usize, self.rows(step));
        Work { arg: WorkArg { lists: Address::NULL, rows: length as i32 }, listed: false, runs, length }
    }

    /// Adds the launch that lists each expert's items in the workspace.
    fn by_expert(&self, step: &DeviceStep, out: &mut Vec<Launch>) -> Work {
        let (rows, Operands { slots, matrix, .. }) = (self.rows(step), &self.operands);
        let arg = WorkArg { lists: step.workspace, rows: rows as i32 };
        let list = self.kernel(kernel_file!("list.hip"), "list_items", true);
        out.push(list.launch([matrix.count, 1, 1], 256).arg(*slots).arg(arg));
        Work {
            arg,
            listed: true,
            runs: matrix.count,
            length: (rows * slots.count as usize).div_ceil(matrix.count),
        }
    }
}
