//! The buffers and dispatches of a program, worked out without a device.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use celer_core::{Abilities, BLOCK_TOKENS, Call, Paged, PagedId, Param, Plan, Rows, Storage, View};
use celer_gpu_runtime::step;

use crate::adapter::Hardware;
use crate::kernel::{Kernel, Step};
use crate::matrix::Matrix;
use crate::providers;

/// The type of [`Provider::build`](celer_core::Provider::build) for these kernels.
pub(crate) type Build = fn(&mut Blueprint, &Call) -> Result<()>;

/// A place in [`Blueprint::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BufferId(pub(crate) usize);

pub(crate) const SCRATCH: BufferId = BufferId(0);
/// The encoded step.
pub(crate) const BATCH: BufferId = BufferId(1);
/// The token that each output chose.
pub(crate) const CHOSEN: BufferId = BufferId(2);
/// How many passes have run to their end.
pub(crate) const PASSES: BufferId = BufferId(3);

/// A wide load may pass the end of a value's last row by this much.
const OVERREAD: usize = 16;

/// An array of equal units, cut into buffers that each fit one binding.
#[derive(Clone, Debug)]
pub(crate) struct Sliced {
    pub(crate) slices: Vec<BufferId>,
    pub(crate) slice_units: usize,
    pub(crate) unit_bytes: usize,
}

impl Sliced {
    /// A unit's buffer and its offset there.
    pub(crate) fn locate(&self, unit: usize) -> (BufferId, u64) {
        (self.slices[unit / self.slice_units], (unit % self.slice_units * self.unit_bytes) as u64)
    }
}

/// The workgroups of a dispatch. With none, it is left out of the step.
pub(crate) type Grid = Box<dyn Fn(&Step) -> [usize; 3] + Send + Sync>;

pub(crate) struct Dispatch {
    /// Its name in a profile.
    pub(crate) label: String,
    pub(crate) rows: Rows,
    pub(crate) kernel: Kernel,
    pub(crate) grid: Grid,
}

pub(crate) struct Blueprint<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) hardware: Hardware,
    pub(crate) abilities: &'a Abilities,
    /// The size of each. They start as zeros.
    pub(crate) buffers: Vec<usize>,
    /// The contents of small buffers.
    pub(crate) tables: HashMap<Vec<u32>, BufferId>,
    pub(crate) matrices: HashMap<(Param, usize), Matrix>,
    pub(crate) paged: Vec<Sliced>,
    pub(crate) recurrent: Vec<Sliced>,
    pub(crate) dispatches: Vec<Dispatch>,
    /// They follow the others in a step that wants a token.
    pub(crate) sampler: Vec<Dispatch>,
    /// It ends each pass.
    pub(crate) tally: Vec<Dispatch>,
    workspaces: HashMap<&'static str, BufferId>,
    /// What is being built, and what it has rows for.
    current: (String, Rows),
}

/// The elements that cache.wgsl keeps for a token and head: its key's, its own value's and its scales'.
pub(crate) fn entry_parts(layout: Paged, storage: Storage) -> [usize; 3] {
    let scales = if storage == Storage::Int8 { size_of::<[f32; 2]>() } else { 0 };
    [layout.key_dim, layout.head_width() - layout.key_dim, scales].map(|dim| dim.next_multiple_of(4))
}

impl<'a> Blueprint<'a> {
    pub(crate) fn new(plan: &'a Plan, hardware: Hardware, abilities: &'a Abilities) -> Result<Self> {
        let buffers =
            vec![plan.scratch_bytes + OVERREAD, 4 * step::most_words(plan), 4 * plan.limits.outputs, 4];
        let (tables, matrices, paged, recurrent, dispatches, sampler, tally, workspaces) = Default::default();
        let current = (String::new(), Rows::Tokens);
        let mut this = Self {
            plan,
            hardware,
            abilities,
            buffers,
            tables,
            matrices,
            paged,
            recurrent,
            dispatches,
            sampler,
            tally,
            workspaces,
            current,
        };
        this.add_states()?;
        for call in &plan.calls {
            let [from, to] =
                [&call.inputs, &call.outputs].map(|views| views.first().map_or(0, |view| view.width));
            let views = || call.outputs.iter().chain(&call.inputs);
            this.current = (
                format!("{} {from}->{to}", call.node.label()),
                views().next().map_or(Rows::Tokens, |view| view.rows),
            );
            let built = views().try_for_each(|view| this.check_fit(view));
            built
                .and_then(|()| call.provider.builder::<Build>()?(&mut this, call))
                .with_context(|| format!("op `{}` can't run on this GPU", call.node.op))?;
        }
        this.current = ("sample".into(), Rows::Outputs);
        let first = this.dispatches.len();
        providers::greedy(&mut this)?;
        this.sampler = this.dispatches.split_off(first);
        this.current = ("tally".into(), Rows::Tokens);
        this.dispatch(Kernel::new("tally", 1).buffer("passes", "u32", PASSES), |_| [1; 3])?;
        this.tally = this.dispatches.split_off(first);
        Ok(this)
    }

    fn add_states(&mut self) -> Result<()> {
        let (states, limits) = (&self.plan.graph.states, &self.plan.limits);
        for &state in &states.paged {
            let storage = self.storage(state);
            let element = if let Storage::Float(dtype) = storage { dtype.bytes() } else { 1 };
            let entry: usize = entry_parts(state.layout, storage).iter().sum();
            let block = BLOCK_TOKENS * state.layout.heads * entry * element;
            let blocks = self.sliced(limits.blocks[state.pool], block)?;
            self.paged.push(blocks);
        }
        for state in &states.recurrent {
            let slots = self.sliced(limits.slots, 4 * state.len)?;
            self.recurrent.push(slots);
        }
        Ok(())
    }

    pub(crate) fn storage(&self, cache: PagedId) -> Storage {
        self.plan.graph.states.storage(cache, self.abilities.cache)
    }

    fn check_fit(&self, view: &View) -> Result<()> {
        self.check_size(
            view.offset % 256 + 4 * ((self.most(view.rows).max(1) - 1) * view.stride + view.width),
        )
    }

    fn check_size(&self, bytes: usize) -> Result<()> {
        let limit = self.hardware.binding_bytes;
        ensure!(bytes <= limit, "it needs {bytes} bytes in one binding, and the GPU allows {limit}");
        Ok(())
    }

    /// The most rows that a value can have.
    pub(crate) fn most(&self, rows: Rows) -> usize {
        if rows == Rows::Tokens { self.plan.limits.rows } else { self.plan.limits.outputs }
    }

    fn buffer(&mut self, bytes: usize) -> BufferId {
        self.buffers.push(bytes);
        BufferId(self.buffers.len() - 1)
    }

    pub(crate) fn sliced(&mut self, units: usize, unit_bytes: usize) -> Result<Sliced> {
        self.check_size(unit_bytes)?;
        let slice_units = self.hardware.binding_bytes / unit_bytes;
        let starts = (0..units.max(1)).step_by(slice_units);
        let slices = starts.map(|start| self.buffer(slice_units.min(units - start) * unit_bytes)).collect();
        Ok(Sliced { slices, slice_units, unit_bytes })
    }

    /// A buffer of at least this size, which every op that gives this name shares.
    pub(crate) fn workspace(&mut self, name: &'static str, bytes: usize) -> Result<BufferId> {
        self.check_size(bytes)?;
        let buffer = self.workspaces.get(name).copied().unwrap_or_else(|| self.buffer(0));
        self.workspaces.insert(name, buffer);
        self.buffers[buffer.0] = self.buffers[buffer.0].max(bytes);
        Ok(buffer)
    }

    /// A buffer with these values. Equal tables share one.
    pub(crate) fn table(&mut self, values: &[f32]) -> BufferId {
        let bits: Vec<u32> = bytemuck::cast_slice(values).to_vec();
        let buffer = self.tables.get(&bits).copied().unwrap_or_else(|| self.buffer(size_of_val(values)));
        self.tables.insert(bits, buffer);
        buffer
    }

    /// A small weight as a table, if there is one.
    pub(crate) fn vector(&mut self, param: impl Into<Option<Param>>) -> Result<Option<BufferId>> {
        param.into().map(|param| Ok(self.table(&self.plan.graph.weight(param)?.to_f32()?))).transpose()
    }

    /// A weight as a stack of `count` matrices. Every caller gets the same copy.
    pub(crate) fn matrix(&mut self, param: Param, count: usize) -> Result<Matrix> {
        if let Some(matrix) = self.matrices.get(&(param, count)) {
            return Ok(matrix.clone());
        }
        let matrix = Matrix::new(self, self.plan.graph.weight(param)?.clone(), count)?;
        self.matrices.insert((param, count), matrix.clone());
        Ok(matrix)
    }

    /// Adds a kernel to every step in which the current op has rows.
    pub(crate) fn dispatch(
        &mut self,
        kernel: Kernel,
        grid: impl Fn(&Step) -> [usize; 3] + Send + Sync + 'static,
    ) -> Result<()> {
        let (count, limit) = (kernel.bindings.len(), self.hardware.bindings);
        ensure!(count <= limit, "its weights or cache take {count} bindings, and the GPU allows {limit}");
        let kernel = kernel.constant("LEAST_SUBGROUP", self.hardware.least_subgroup);
        let (label, rows) = (format!("{} ({})", self.current.0, kernel.file), self.current.1);
        self.dispatches.push(Dispatch { label, rows, kernel, grid: Box::new(grid) });
        Ok(())
    }
}
