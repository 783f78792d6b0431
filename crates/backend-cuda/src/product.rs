//! The provider of matrix products on the tensor cores, which picks a kernel by the step's row count.

use anyhow::Result;
use celer_core::ops::Stack;
use celer_core::{Call, DType, Provider, inventory, ops};
use celer_gpu_kernels::{
    Address, Build, Builder, DeviceStep, Hardware, KernelSource, Launch, Launcher, Operands, TILE_COLS,
    Tensor, kernel_file, kernel_struct, supports_matmul_with_split_norm,
};

use crate::gemm::{self, Tiling};
use crate::{HOPPER, TUNED, gemv};

inventory::submit!(Provider {
    set: TUNED,
    op: ops::MATMUL.name,
    name: "cuda-tensor-core",
    priority: 10,
    supports: supports_matmul_with_split_norm,
    build: &(build as Build),
});

kernel_struct! {
    pub(crate) struct JobsArg as Jobs {
        list: Address,
        order: Address,
        items: i32,
    }
}

/// One call, ready to launch.
pub(crate) struct TensorProduct {
    pub(crate) operands: Operands,
    pub(crate) hardware: Hardware,
    pub(crate) hopper: bool,
    /// Where the rescales, the jobs, the sorted order and the gathered inputs are in the workspace.
    sections: [usize; 4],
}

fn build(builder: &mut Builder, call: &Call) -> Result<Launcher> {
    let operands = Operands::new(builder, call)?;
    let (hardware, hopper) = (builder.hardware().clone(), builder.abilities().has(HOPPER));
    let mut product = TensorProduct { operands, hardware, hopper, sections: [0; 4] };
    let rows = builder.most(product.operands.x.rows);
    let items = product.items(rows);
    let gathers = product.is_stack() || !product.reads_in_place();
    let gathered =
        if gathers { items * product.gathered(Address::NULL).width * DType::Bf16.bytes() } else { 0 };
    let mut end = 0;
    product.sections = [4 * rows, 16 * items, 4 * items, gathered].map(|bytes| {
        let start = end;
        end += bytes.next_multiple_of(256);
        start
    });
    builder.need_workspace(end);
    Ok(Box::new(move |step, out| match step.count(product.operands.x.rows) {
        rows @ ..=gemv::MOST_ROWS => product.few_rows(step, rows, out),
        rows => product.many_rows(step, rows, out),
    }))
}

impl TensorProduct {
    pub(crate) fn is_stack(&self) -> bool {
        self.operands.matmul.stack != Stack::One
    }

    /// Pairs of a row and a slot.
    pub(crate) fn items(&self, rows: usize) -> usize {
        rows * self.operands.slots.count as usize
    }

    /// Whether the input is already what the kernels copy: aligned bf16, in whole tiles.
    fn reads_in_place(&self) -> bool {
        let Operands { x, matrix, .. } = &self.operands;
        x.dtype == DType::Bf16 && x.is_aligned() && matrix.cols.is_multiple_of(TILE_COLS)
    }

    fn gathered(&self, at: Address) -> Tensor {
        Tensor::packed(at, self.operands.matrix.chunks() * TILE_COLS, DType::Bf16)
    }

    fn helper(&self, entry: &'static str) -> KernelSource {
        self.operands.kernel.sibling(kernel_file!("prepare.cu"), entry)
    }

    /// Copies each item's input to a row of its own, in `order` unless that is null.
    fn gather(&self, step: &DeviceStep, items: usize, order: Address, out: &mut Vec<Launch>) -> Tensor {
        let Operands { x, matrix, slots, .. } = self.operands;
        let gathered = self.gathered(step.workspace.plus(self.sections[3]));
        let launch = self.helper("gather_inputs").launch([items, 1, 1], 128);
        out.push(launch.arg(x).int(matrix.cols).arg(slots).arg(order).arg(gathered));
        gathered
    }

    fn few_rows(&self, step: &DeviceStep, rows: usize, out: &mut Vec<Launch>) {
        let Operands { mut x, mut slots, .. } = self.operands;
        if !self.reads_in_place() {
            x = self.gather(step, self.items(rows), Address::NULL, out);
            slots.x_step = x.width as i32;
            x.stride *= slots.count as usize;
        }
        out.push(gemv::phase(self, x, slots, rows));
    }

    fn many_rows(&self, step: &DeviceStep, rows: usize, out: &mut Vec<Launch>) {
        let Operands { mut x, matrix, slots, epilogue, .. } = self.operands;
        let [rescales, list, order, _] = self.sections.map(|start| step.workspace.plus(start));
        let (items, tiling) = (self.items(rows), Tiling::choose(self, rows));
        let jobs = JobsArg { list, order, items: items as i32 };
        if self.operands.matmul.rescale_eps().is_some() {
            let launch = self.helper("find_rescales").launch([rows.div_ceil(4), 1, 1], 128);
            out.push(launch.arg(epilogue).int(rows).arg(rescales));
        }
        if self.is_stack() {
            let launch = self
                .helper("sort_items")
                .launch([1, 1, 1], 1024)
                .shared(8 * matrix.count.next_multiple_of(4));
            out.push(launch.arg(slots).int(matrix.count).int(tiling.tokens).int(tiling.jobs).arg(jobs));
            x = self.gather(step, items, order, out);
        } else if !self.reads_in_place() {
            x = self.gather(step, items, Address::NULL, out);
        }
        out.push(gemm::launch(self, tiling, x, items, jobs, rescales));
    }

    /// The most dynamic shared memory that each of `blocks` blocks on one SM can have.
    pub(crate) fn shared_budget(&self, blocks: usize) -> usize {
        /// The driver keeps a kibibyte of each block's, and a ring's barriers take less than another.
        const FIXED: usize = 2048;
        self.hardware.shared_memory / blocks - FIXED
    }
}
