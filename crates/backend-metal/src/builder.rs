//! What a provider uses to ask for buffers and dispatches.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use celer_core::{Abilities, PagedId, Param, Plan, RecurrentId, Rows, View};
use celer_gpu_runtime::step;

use crate::adapter::Hardware;
use crate::buffer::{
    BINDING_ALIGNMENT, BufferId, CHOSEN_TOKENS, PASS_COUNT, SCRATCH, STEP_TABLE, SlicedBuffer, VEC4_BYTES,
    WORD_BYTES,
};
use crate::dispatch::{Dispatch, DispatchStep, Grid};
use crate::kv_cache::CacheLayout;
use crate::matrix::BandedMatrix;
use crate::shader::Shader;

/// Every buffer that a program needs, and what it starts with.
#[derive(Default)]
pub(crate) struct BufferPlan {
    /// The bytes of each buffer, by its id. Those that are neither tables nor matrices start as zeros.
    pub(crate) sizes: Vec<usize>,
    /// The small read-only buffers, by their contents.
    pub(crate) tables: HashMap<Vec<u32>, BufferId>,
    /// By the weight and the number of matrices in its stack.
    pub(crate) matrices: HashMap<(Param, usize), BandedMatrix>,
    /// The blocks of each paged state.
    pub(crate) paged: Vec<SlicedBuffer>,
    /// The slots of each recurrent state.
    pub(crate) recurrent: Vec<SlicedBuffer>,
}

/// Collects the buffers and dispatches that providers ask for. It touches no device.
pub struct Builder<'a> {
    pub(crate) plan: &'a Plan,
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
        let bits: &[u32] = bytemuck::cast_slice(values);
        if let Some(&buffer) = self.buffers.tables.get(bits) {
            return buffer;
        }
        let buffer = self.add_buffer(size_of_val(values));
        self.buffers.tables.insert(bits.to_vec(), buffer);
        buffer
    }

    /// A [table](Self::table) of a small weight's values, such as a bias. Given `None`, it returns `None`.
    pub fn weight_table(&mut self, param: impl Into<Option<Param>>) -> Result<Option<BufferId>> {
        let Some(param) = param.into() else { return Ok(None) };
        let values = self.plan.graph.weight(param)?.to_f32()?;
        Ok(Some(self.table(&values)))
    }
}

impl<'a> Builder<'a> {
    /// Starts with the buffers that every program has, and those of the plan's states.
    pub(crate) fn new(plan: &'a Plan, hardware: Hardware, abilities: &'a Abilities) -> Result<Self> {
        let mut sizes = vec![0; PASS_COUNT.0 + 1];
        // A vector load may run past the end of the last value's last row.
        sizes[SCRATCH.0] = plan.scratch_bytes + VEC4_BYTES;
        sizes[STEP_TABLE.0] = WORD_BYTES * step::most_words(plan);
        sizes[CHOSEN_TOKENS.0] = WORD_BYTES * plan.limits.outputs;
        sizes[PASS_COUNT.0] = WORD_BYTES;
        let mut builder = Self {
            plan,
            hardware,
            abilities,
            buffers: BufferPlan { sizes, ..BufferPlan::default() },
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
        match rows {
            Rows::Tokens => self.plan.limits.rows,
            Rows::Outputs => self.plan.limits.outputs,
        }
    }

    /// Fails unless one binding can cover a value in the largest step.
    pub(crate) fn check_view(&self, view: &View) -> Result<()> {
        let elements = self.max_rows(view.rows).saturating_sub(1) * view.stride + view.width;
        self.check_binding(view.offset % BINDING_ALIGNMENT + WORD_BYTES * elements)
    }

    /// A buffer of at least this size, which every op that gives this name shares.
    pub(crate) fn workspace(&mut self, name: &'static str, bytes: usize) -> Result<BufferId> {
        self.check_binding(bytes)?;
        if let Some(&buffer) = self.workspaces.get(name) {
            let size = &mut self.buffers.sizes[buffer.0];
            *size = bytes.max(*size);
            return Ok(buffer);
        }
        let buffer = self.add_buffer(bytes);
        self.workspaces.insert(name, buffer);
        Ok(buffer)
    }

    /// A weight as a stack of `count` matrices. Every caller gets the same copy.
    pub(crate) fn matrix(&mut self, param: Param, count: usize) -> Result<BandedMatrix> {
        if let Some(matrix) = self.buffers.matrices.get(&(param, count)) {
            return Ok(matrix.clone());
        }
        let weight = self.plan.graph.weight(param)?.clone();
        let panels = BandedMatrix::total_panels(&weight, count);
        let memory = self.add_sliced_buffer(panels, BandedMatrix::panel_bytes(&weight))?;
        let matrix = BandedMatrix { weight, count, memory };
        self.buffers.matrices.insert((param, count), matrix.clone());
        Ok(matrix)
    }

    pub(crate) fn cache_layout(&self, cache: PagedId) -> CacheLayout {
        let storage = self.plan.graph.states.storage(cache, self.abilities.cache);
        CacheLayout { paged: cache.layout, storage, pool: cache.pool }
    }

    pub(crate) fn cache_blocks(&self, cache: PagedId) -> Result<&SlicedBuffer> {
        self.buffers.paged.get(cache.index).context("the cache belongs to another graph")
    }

    pub(crate) fn state_slots(&self, state: RecurrentId) -> Result<&SlicedBuffer> {
        self.buffers.recurrent.get(state.index).context("the state belongs to another graph")
    }

    fn add_states(&mut self) -> Result<()> {
        let states = &self.plan.graph.states;
        let limits = &self.plan.limits;
        for &cache in &states.paged {
            let blocks =
                self.add_sliced_buffer(limits.blocks[cache.pool], self.cache_layout(cache).block_bytes())?;
            self.buffers.paged.push(blocks);
        }
        for state in &states.recurrent {
            let slots = self.add_sliced_buffer(limits.slots, WORD_BYTES * state.len)?;
            self.buffers.recurrent.push(slots);
        }
        Ok(())
    }

    fn add_buffer(&mut self, bytes: usize) -> BufferId {
        self.buffers.sizes.push(bytes);
        BufferId(self.buffers.sizes.len() - 1)
    }

    fn add_sliced_buffer(&mut self, units: usize, unit_bytes: usize) -> Result<SlicedBuffer> {
        self.check_binding(unit_bytes)?;
        let units_per_slice = self.hardware.max_binding_bytes / unit_bytes;
        let mut slices = Vec::new();
        // Even with no units, kernels need a buffer to bind.
        for first_unit in (0..units.max(1)).step_by(units_per_slice) {
            slices.push(self.add_buffer(units_per_slice.min(units - first_unit) * unit_bytes));
        }
        Ok(SlicedBuffer { slices, units_per_slice, unit_bytes })
    }

    fn check_binding(&self, bytes: usize) -> Result<()> {
        let limit = self.hardware.max_binding_bytes;
        ensure!(bytes <= limit, "it needs {bytes} bytes in one binding, and the GPU allows {limit}");
        Ok(())
    }
}
