//! What a provider uses to ask for buffers and dispatches.

use std::collections::HashMap;
use std::convert::Infallible;

use anyhow::{Result, ensure};
use celer_core::{Abilities, GraphId, PagedId, Param, Plan, RecurrentId, Rows, View};
use celer_gpu_runtime::draws::DrawLogprobs;
use celer_gpu_runtime::{StateId, StateMemory, WeightTable, step};

use crate::adapter::Hardware;
use crate::buffer::{
    BINDING_ALIGNMENT, BufferId, CHOSEN_TOKENS, LOGPROBS, MIN_BINDING_BYTES, PASS_COUNT, SCRATCH, STEP_TABLE,
    SlicedBuffer, WORD_BYTES,
};
use crate::dispatch::{Dispatch, DispatchStep, Grid};
use crate::kv_cache::CacheLayout;
use crate::matrix::{PanelMatrix, lookup_table};
use crate::shader::Shader;

/// Every buffer that a program needs, and what it starts with.
#[derive(Default)]
pub(crate) struct BufferPlan {
    pub(crate) sizes: BufferSizes,
    pub(crate) weights: WeightTable<BufferId, PanelMatrix>,
    pub(crate) states: StateMemory<SlicedBuffer>,
}

/// Collects the buffers and dispatches that providers ask for. It touches no device.
pub struct Builder<'a> {
    pub(crate) plan: &'a Plan,
    /// The graph whose calls are being lowered.
    pub(crate) graph: GraphId,
    pub(crate) hardware: Hardware,
    pub(crate) abilities: &'a Abilities,
    buffers: BufferPlan,
    workspaces: HashMap<&'static str, BufferId>,
    dispatches: Vec<Dispatch>,
    /// The name of the op that is being built, for profiles.
    op_label: String,
    /// What that op has a row for.
    op_rows: Rows,
}

impl Builder<'_> {
    /// Runs a shader in every step in which the op has rows. `grid` says how many workgroups a step needs.
    ///
    /// Dispatches run in the order that they were added, and each sees what the earlier ones wrote.
    pub fn dispatch(
        &mut self,
        shader: Shader,
        grid: impl Fn(&DispatchStep) -> Grid + Send + Sync + 'static,
    ) -> Result<()> {
        let count = shader.bindings.len();
        let limit = self.hardware.max_bindings;
        ensure!(count <= limit, "its weights or cache take {count} bindings, and the GPU allows {limit}");
        self.dispatches.push(Dispatch {
            label: format!("{} ({})", self.op_label, shader.kernel.name),
            rows: self.op_rows,
            shader: shader.constant("MIN_SUBGROUP_SIZE", self.hardware.min_subgroup_size),
            grid: Box::new(grid),
        });
        Ok(())
    }

    /// A read-only buffer with these values, for [`Shader::table`]. Equal tables share one buffer.
    pub fn table(&mut self, values: &[f32]) -> BufferId {
        let BufferPlan { sizes, weights, .. } = &mut self.buffers;
        let Ok(buffer) = weights.constant(values, || Ok::<_, Infallible>(sizes.add(size_of_val(values))));
        buffer
    }

    /// A [table](Self::table) of a small weight's values, such as a bias. Given `None`, it returns `None`.
    pub fn weight_table(&mut self, param: impl Into<Option<Param>>) -> Result<Option<BufferId>> {
        let Some(param) = param.into() else { return Ok(None) };
        let values = self.plan.module.weight(param)?.to_f32()?;
        Ok(Some(self.table(&values)))
    }
}

impl<'a> Builder<'a> {
    /// Starts with the buffers that every program has, and those of the plan's states.
    pub(crate) fn new(plan: &'a Plan, hardware: Hardware, abilities: &'a Abilities) -> Result<Self> {
        let mut sizes = vec![0; PASS_COUNT.0 + 1];
        // The last value needs a whole binding, and a vector load may run past the end of its last row.
        sizes[SCRATCH.0] = plan.scratch_bytes + MIN_BINDING_BYTES;
        sizes[STEP_TABLE.0] = WORD_BYTES * step::max_words(plan);
        sizes[CHOSEN_TOKENS.0] = WORD_BYTES * plan.limits.chosen_tokens();
        sizes[LOGPROBS.0] = size_of::<DrawLogprobs>() * plan.limits.outputs;
        sizes[PASS_COUNT.0] = WORD_BYTES;
        let mut builder = Self {
            plan,
            graph: GraphId::MAIN,
            hardware,
            abilities,
            buffers: BufferPlan { sizes: BufferSizes(sizes), ..BufferPlan::default() },
            workspaces: HashMap::new(),
            dispatches: Vec::new(),
            op_label: String::new(),
            op_rows: Rows::Tokens,
        };
        builder.add_states()?;
        Ok(builder)
    }

    /// Says which op the following dispatches belong to.
    pub(crate) fn start_op(&mut self, label: String, rows: Rows) {
        self.op_label = label;
        self.op_rows = rows;
    }

    /// The dispatches that have been added since the last time this was called.
    pub(crate) fn take_dispatches(&mut self) -> Vec<Dispatch> {
        std::mem::take(&mut self.dispatches)
    }

    pub(crate) fn into_buffers(self) -> BufferPlan {
        self.buffers
    }

    /// The most rows that a value can have in any step.
    pub(crate) fn max_rows(&self, rows: Rows) -> usize {
        self.plan.limits_of(self.graph).max_rows(rows)
    }

    /// Fails unless one binding can cover a value in the largest step.
    pub(crate) fn check_view(&self, view: &View) -> Result<()> {
        let bytes = view.bytes(self.max_rows(view.rows).max(1));
        check_binding(&self.hardware, view.offset % BINDING_ALIGNMENT + bytes)
    }

    /// A buffer of at least this size, which every op that gives this name shares.
    pub(crate) fn workspace(&mut self, name: &'static str, bytes: usize) -> Result<BufferId> {
        check_binding(&self.hardware, bytes)?;
        if let Some(&buffer) = self.workspaces.get(name) {
            let size = &mut self.buffers.sizes.0[buffer.0];
            *size = bytes.max(*size);
            return Ok(buffer);
        }
        let buffer = self.buffers.sizes.add(bytes);
        self.workspaces.insert(name, buffer);
        Ok(buffer)
    }

    /// A weight as a stack of `count` matrices. Every caller gets the same copy.
    pub(crate) fn matrix(&mut self, param: Param, count: usize) -> Result<PanelMatrix> {
        let weight = self.plan.module.weight(param)?.clone();
        let lookup = lookup_table(weight.format).map(|table| self.table(&table));
        let BufferPlan { sizes, weights, .. } = &mut self.buffers;
        weights.matrix(param, count, || {
            let panels = PanelMatrix::total_panels(&weight, count);
            let memory = sizes.add_sliced(&self.hardware, panels, PanelMatrix::panel_bytes(&weight))?;
            Ok(PanelMatrix { weight, count, memory, lookup })
        })
    }

    pub(crate) fn cache_layout(&self, cache: PagedId) -> CacheLayout {
        let storage = self.plan.module.states.storage(cache, self.abilities.cache);
        CacheLayout { paged: cache.layout, storage, pool: cache.pool }
    }

    pub(crate) fn cache_blocks(&self, cache: PagedId) -> Result<&SlicedBuffer> {
        self.buffers.states.paged(cache)
    }

    pub(crate) fn state_slots(&self, state: RecurrentId) -> Result<&SlicedBuffer> {
        self.buffers.states.recurrent(state)
    }

    fn add_states(&mut self) -> Result<()> {
        let limits = &self.plan.limits;
        self.buffers.states = StateMemory::allocate(&self.plan.module.states, |state| {
            let (units, unit_bytes) = match state {
                StateId::Paged(cache) => (limits.blocks[cache.pool], self.cache_layout(cache).block_bytes()),
                StateId::Recurrent(state) => (limits.slots, WORD_BYTES * state.len),
            };
            self.buffers.sizes.add_sliced(&self.hardware, units, unit_bytes)
        })?;
        Ok(())
    }
}

/// The bytes of each buffer, by its id. Those that hold no weights start as zeros.
#[derive(Default)]
pub(crate) struct BufferSizes(pub(crate) Vec<usize>);

impl BufferSizes {
    fn add(&mut self, bytes: usize) -> BufferId {
        self.0.push(bytes);
        BufferId(self.0.len() - 1)
    }

    fn add_sliced(&mut self, hardware: &Hardware, units: usize, unit_bytes: usize) -> Result<SlicedBuffer> {
        check_binding(hardware, unit_bytes)?;
        let units_per_slice = hardware.max_binding_bytes / unit_bytes;
        let mut slices = Vec::new();
        // Even with no units, kernels need a buffer to bind.
        for first_unit in (0..units.max(1)).step_by(units_per_slice) {
            slices.push(self.add(units_per_slice.min(units - first_unit) * unit_bytes));
        }
        Ok(SlicedBuffer { slices, units_per_slice, unit_bytes })
    }
}

pub(crate) fn check_binding(hardware: &Hardware, bytes: usize) -> Result<()> {
    let limit = hardware.max_binding_bytes;
    ensure!(bytes <= limit, "it needs {bytes} bytes in one binding, and the GPU allows {limit}");
    Ok(())
}
