//! Launches of the wide-load kernel.

use celer_env_config::rocm::RocmSettings;
use celer_gpu_kernels::{KernelSource, Launch, Operands, TILE_ROWS, kernel_file};

use crate::product::{Tuned, Work};
use crate::route::FEW_ROWS;
use crate::target::{self, LOW_CU};

const MOST_THREADS: usize = 1024;
/// From this input width on, a whole wave shares a column.
const LONG_ROW: usize = 16384;

/// A block of gemv.cuh: so many lanes for each of so many pairs of output columns.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    lanes: usize,
    pairs: usize,
}

impl Block {
    /// The lanes give way to a variable. They decide the order of each sum, so they never follow the step.
    pub(crate) fn new(product: &Tuned, lanes: usize, pairs: usize) -> Self {
        let (settings, wave) =
            (product.abilities.settings.backend::<RocmSettings>(), target::wave(&product.abilities));
        let asked = [settings.gather_lanes.filter(|_| product.has_experts()), settings.qmv_lanes];
        let lanes = asked.into_iter().flatten().find(|&lanes| lanes == 16 || lanes == wave).unwrap_or(lanes);
        Self { lanes, pairs: pairs.min(MOST_THREADS / lanes) }
    }

    fn usual(product: &Tuned) -> Self {
        let (abilities, matrix) = (&product.abilities, &product.operands.matrix);
        let settings = abilities.settings.backend::<RocmSettings>();
        let tile = settings.qmv_tile.and_then(|tile| {
            std::iter::successors(Some(tile), |tile| Some(tile / 2))
                .find(|&tile| matrix.rows.is_multiple_of(tile))
        });
        let columns = settings.qmv_columns.or(tile).unwrap_or(if abilities.has(LOW_CU) { 8 } else { 16 });
        let lanes = if matrix.cols >= LONG_ROW { target::wave(abilities) } else { 16 };
        Self::new(product, lanes, columns.div_ceil(2))
    }

    /// A launch that covers the matrix, with the arguments that all such kernels start with.
    pub(crate) fn launch(
        self,
        product: &Tuned,
        kernel: KernelSource,
        items: usize,
        [y, z]: [usize; 2],
    ) -> Launch {
        let Operands { matrix, x, slots, .. } = product.operands;
        let blocks = (matrix.tile_rows() * TILE_ROWS / 2).div_ceil(self.pairs);
        let threads = self.lanes * self.pairs;
        // A smaller bound leaves each thread more registers.
        let bound = threads.next_power_of_two().max(256);
        let kernel = kernel.define("LANES", self.lanes).define("ITEMS", items).define("MOST_THREADS", bound);
        kernel.launch([blocks, y, z], threads).arg(matrix).arg(x).int(matrix.cols).arg(slots)
    }
}

pub(crate) fn launch(product: &Tuned, work: &Work) -> Launch {
    let name = match (product.has_experts(), work.listed) {
        (false, _) => "gemv",
        (true, false) => "gather_gemv",
        (true, true) => "expert_batched_gemv",
    };
    launch_as(name, Block::usual(product), product, work)
}

pub(crate) fn launch_as(name: &'static str, block: Block, product: &Tuned, work: &Work) -> Launch {
    let shares_weights = work.listed || (!product.has_experts() && work.length > 1);
    let items = if shares_weights { FEW_ROWS } else { 1 };
    let kernel = product.kernel(kernel_file!("gemv.hip"), name, work.listed);
    let launch = block.launch(product, kernel, items, [work.length.div_ceil(items), work.runs]);
    launch.arg(work.arg).arg(product.operands.epilogue)
}
