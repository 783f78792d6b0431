//! What a provider uses to prepare its kernels.

use std::collections::HashMap;

use anyhow::{Context, Result};
use celer_core::ops::RmsNorm;
use celer_core::{Abilities, BLOCK_TOKENS, PagedId, Param, Plan, RecurrentId, Rows, Storage, View};

use crate::context::GpuContext;
use crate::memory::Allocations;
use crate::pack::{self, Unpacked};
use crate::{Address, Hardware, NormArg, Stream, Tensor, TiledMatrix};

/// Where each state of the model is, and how many bytes one of its blocks or slots takes.
pub(crate) struct StateMemory {
    pub(crate) paged: Vec<(Address, usize)>,
    pub(crate) recurrent: Vec<(Address, usize)>,
}

/// Gives a provider the device memory of a program that is being loaded: its values, weights and states.
pub struct Builder<'a> {
    pub plan: &'a Plan,
    gpu: &'a GpuContext,
    stream: &'a mut dyn Stream,
    memory: &'a mut Allocations,
    scratch: Address,
    states: StateMemory,
    workspace_bytes: usize,
    matrices: HashMap<(Param, usize), TiledMatrix>,
    unpacked: Vec<Unpacked>,
    constants: HashMap<Vec<u32>, Address>,
    shared: HashMap<(&'static str, usize), Address>,
}

impl<'a> Builder<'a> {
    pub(crate) fn new(
        gpu: &'a GpuContext,
        plan: &'a Plan,
        stream: &'a mut dyn Stream,
        memory: &'a mut Allocations,
    ) -> Result<Self> {
        let scratch = memory.add(plan.scratch_bytes)?;
        let states = StateMemory { paged: Vec::new(), recurrent: Vec::new() };
        let (workspace_bytes, matrices, unpacked, constants, shared) = Default::default();
        let mut builder = Self {
            plan,
            gpu,
            stream,
            memory,
            scratch,
            states,
            workspace_bytes,
            matrices,
            unpacked,
            constants,
            shared,
        };
        for &state in &plan.graph.states.paged {
            let bytes = BLOCK_TOKENS * plan.graph.states.token_bytes(state, gpu.abilities.cache);
            let address = builder.zeroed(bytes * plan.limits.blocks[state.pool])?;
            builder.states.paged.push((address, bytes));
        }
        for state in &plan.graph.states.recurrent {
            let bytes = state.len * size_of::<f32>();
            let address = builder.zeroed(bytes * plan.limits.slots)?;
            builder.states.recurrent.push((address, bytes));
        }
        Ok(builder)
    }

    /// Packs the weights, and gives the states and the workspace.
    pub(crate) fn finish(self) -> Result<(StateMemory, Address)> {
        let workspace = self.memory.add(self.workspace_bytes)?;
        pack::pack_all(self.gpu, self.stream, &self.unpacked)?;
        Ok((self.states, workspace))
    }

    pub fn hardware(&self) -> &Hardware {
        self.gpu.driver.hardware()
    }

    pub fn abilities(&self) -> &Abilities {
        &self.gpu.abilities
    }

    /// The type that a cache's elements are stored as.
    pub fn storage(&self, cache: PagedId) -> Storage {
        self.plan.graph.states.storage(cache, self.abilities().cache)
    }

    /// The most rows that a value can have.
    pub fn most(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.plan.limits.rows,
            Rows::Outputs => self.plan.limits.outputs,
        }
    }

    /// Where one of the plan's values is.
    pub fn tensor(&self, view: &View) -> Tensor {
        let &View { offset, stride, width, dtype, rows } = view;
        Tensor { data: self.scratch.plus(offset), stride, width, dtype, rows }
    }

    /// A call's inputs or outputs. Those that it doesn't have are [absent](Tensor::NONE).
    pub fn tensors<const N: usize>(&self, views: &[View]) -> [Tensor; N] {
        std::array::from_fn(|index| views.get(index).map_or(Tensor::NONE, |view| self.tensor(view)))
    }

    /// A weight as a stack of `count` matrices. Every caller gets the same copy.
    pub fn matrix(&mut self, param: Param, count: usize) -> Result<TiledMatrix> {
        if let Some(&matrix) = self.matrices.get(&(param, count)) {
            return Ok(matrix);
        }
        let weight = self.plan.graph.weight(param)?;
        let (format, rows, cols) = (weight.format, weight.rows / count, weight.cols);
        let mut matrix = TiledMatrix { tiles: Address::NULL, format, count, rows, cols };
        matrix.tiles = self.memory.add(matrix.bytes())?;
        self.matrices.insert((param, count), matrix);
        self.unpacked.push(Unpacked { matrix, weight: weight.clone() });
        Ok(matrix)
    }

    /// Uploads values, unless the same ones are there already.
    pub fn floats(&mut self, values: &[f32]) -> Result<Address> {
        let bits: &[u32] = bytemuck::cast_slice(values);
        if let Some(&address) = self.constants.get(bits) {
            return Ok(address);
        }
        let address = self.memory.add(size_of_val(values))?;
        if !values.is_empty() {
            self.stream.upload(address, bytemuck::cast_slice(values))?;
        }
        self.constants.insert(bits.to_vec(), address);
        Ok(address)
    }

    /// A small weight as f32, or null for none.
    pub fn vector(&mut self, param: impl Into<Option<Param>>) -> Result<Address> {
        let Some(param) = param.into() else { return Ok(Address::NULL) };
        self.floats(&self.plan.graph.weight(param)?.to_f32()?)
    }

    /// A norm's gain with its offset added, or null for none.
    pub fn gain(&mut self, norm: Option<RmsNorm>) -> Result<Address> {
        let Some(norm) = norm else { return Ok(Address::NULL) };
        let gain = self.plan.graph.weight(norm.gain)?.to_f32()?;
        self.floats(&gain.iter().map(|gain| norm.offset + gain).collect::<Vec<_>>())
    }

    /// A norm as a field of a kernel's arguments.
    pub fn norm(&mut self, norm: Option<RmsNorm>) -> Result<NormArg> {
        Ok(NormArg { gain: self.gain(norm)?, eps: norm.map_or(0.0, |norm| norm.eps) })
    }

    /// Memory of the caller's own, which starts as zero.
    pub fn zeroed(&mut self, bytes: usize) -> Result<Address> {
        let address = self.memory.add(bytes)?;
        self.stream.zero(address, bytes)?;
        Ok(address)
    }

    /// The same, but every caller that gives this name and size gets the same memory.
    pub fn shared_zeroed(&mut self, name: &'static str, bytes: usize) -> Result<Address> {
        if let Some(&address) = self.shared.get(&(name, bytes)) {
            return Ok(address);
        }
        let address = self.zeroed(bytes)?;
        self.shared.insert((name, bytes), address);
        Ok(address)
    }

    /// Makes [`DeviceStep::workspace`](crate::DeviceStep::workspace) at least this large.
    pub fn need_workspace(&mut self, bytes: usize) {
        self.workspace_bytes = self.workspace_bytes.max(bytes);
    }

    pub(crate) fn paged(&self, state: PagedId) -> Result<Address> {
        Ok(self.states.paged.get(state.index).context("the cache belongs to another graph")?.0)
    }

    pub(crate) fn recurrent(&self, state: RecurrentId) -> Result<Address> {
        Ok(self.states.recurrent.get(state.index).context("the state belongs to another graph")?.0)
    }
}
