//! What a provider is given: a [`Loader`] once, and then a [`Step`] for each batch.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use celer_core::{Abilities, Batch, Call, Module, Param, Place};

use crate::matrix::PackedMatrix;
use crate::memory::Arena;
use crate::shared::Shared;
use crate::simd::Level;
use crate::state::{Segment, State};
use crate::thread_pool::ThreadPool;
use crate::{Input, Output};

/// The [set](celer_core::Provider::set) of the CPU's providers.
pub const SET: &str = "cpu";

/// What a CPU provider registers as its [`build`](celer_core::Provider::build).
pub type Build = fn(&mut Loader, &Call) -> Result<Kernel>;

/// Runs one call of a plan: reads its inputs and fills its outputs.
pub type Kernel = Box<dyn FnMut(&mut Step, &[Input], &mut [Output]) + Send>;

/// Registers a [`Build`] function for an op, under a name. A priority and a
/// [test of support](celer_core::Provider::supports) may follow.
#[macro_export]
macro_rules! provide {
    ($op:expr, $name:expr, $build:expr) => {
        $crate::provide!($op, $name, $build, 0, |_| Ok(()));
    };
    ($op:expr, $name:expr, $build:expr, $priority:expr, $supports:expr) => {
        $crate::celer_core::inventory::submit!($crate::celer_core::Provider {
            set: $crate::SET,
            op: $op.name,
            name: $name,
            priority: $priority,
            supports: $supports,
            build: &($build as $crate::Build),
        });
    };
}

/// Gives kernels their weights.
pub struct Loader<'a> {
    pub(crate) module: &'a Module,
    pub(crate) abilities: &'a Abilities,
    pub(crate) level: Level,
    pool: &'a ThreadPool,
    arena: Arena,
    matrices: HashMap<(Param, usize), Arc<PackedMatrix>>,
}

impl<'a> Loader<'a> {
    pub(crate) fn new(
        module: &'a Module,
        abilities: &'a Abilities,
        level: Level,
        pool: &'a ThreadPool,
    ) -> Self {
        Self { module, abilities, level, pool, arena: Arena::default(), matrices: HashMap::new() }
    }

    /// Every value of a small weight, row after row.
    pub fn values(&self, param: Param) -> Result<Vec<f32>> {
        self.module.weight(param)?.to_f32()
    }

    pub(crate) fn optional(&self, param: Option<Param>) -> Result<Option<Vec<f32>>> {
        param.map(|param| self.values(param)).transpose()
    }

    /// A stack of `count` matrices, packed once however many kernels ask for it.
    pub(crate) fn matrix(&mut self, param: Param, count: usize) -> Result<Arc<PackedMatrix>> {
        if let Some(matrix) = self.matrices.get(&(param, count)) {
            return Ok(matrix.clone());
        }
        let matrix =
            Arc::new(PackedMatrix::pack(self.module.weight(param)?, count, &mut self.arena, self.pool)?);
        self.matrices.insert((param, count), matrix.clone());
        Ok(matrix)
    }

    /// The same in another layout, for one kernel alone.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn matrix_packed_by(
        &mut self,
        param: Param,
        count: usize,
        layout: crate::matrix::Layout,
        pack_strip: crate::matrix::PackStrip,
    ) -> Result<Arc<PackedMatrix>> {
        let weight = self.module.weight(param)?;
        PackedMatrix::pack_by(weight, count, layout, pack_strip, &mut self.arena, self.pool).map(Arc::new)
    }
}

/// One row of a step.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub(crate) token: u32,
    /// Its place in [`Batch::spans`].
    pub(crate) span: usize,
    pub(crate) position: usize,
    pub(crate) place: Place,
}

/// The step that is running.
pub struct Step<'a> {
    pub(crate) batch: &'a Batch,
    pub(crate) rows: &'a [Row],
    pub(crate) segments: &'a [Segment],
    pub(crate) pool: &'a ThreadPool,
    pub(crate) state: &'a mut State,
    pub(crate) shared: &'a mut Shared,
    /// Each level of the feature store.
    pub(crate) features: Vec<Output<'a>>,
}

impl Step<'_> {
    /// A row's token id, for an op that takes the graph's [token ids](celer_core::Graph::token_ids).
    pub fn token_id(&self, row: usize) -> u32 {
        self.rows[row].token
    }

    /// A row's position, for an op that takes the graph's [positions](celer_core::Graph::positions).
    pub fn position(&self, row: usize) -> usize {
        self.rows[row].position
    }

    /// Calls `fill` with each row's index and its place in `output`, on several threads if that pays.
    pub fn each_row(&self, output: &mut Output, fill: impl Fn(usize, &mut [f32]) + Sync) {
        let width = output.width();
        // SAFETY: each task takes a different row.
        self.pool.run_small(output.rows(), width, &|row| fill(row, unsafe { output.part(row, 0..width) }));
    }
}
