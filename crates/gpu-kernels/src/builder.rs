//! What a provider uses to prepare its kernels.

use std::collections::HashMap;

use anyhow::Result;
use celer_core::ops::RmsNorm;
use celer_core::{
    Abilities, BLOCK_TOKENS, DType, GraphId, PagedId, Param, Plan, RecurrentId, Rows, Storage, View,
};
use celer_gpu_runtime::{StateId, StateMemory, WeightTable, whole_gain};

use crate::context::GpuContext;
use crate::memory::Allocations;
use crate::pack::{self, Unpacked};
use crate::{Address, Hardware, NormArg, Stream, Tensor, TiledMatrix, parallel};

/// One state's blocks or slots.
pub(crate) struct StateArray {
    start: Address,
    pub(crate) unit_bytes: usize,
}

impl StateArray {
    pub(crate) fn unit(&self, index: usize) -> Address {
        self.start.plus(index * self.unit_bytes)
    }
}

/// What a program needs of its builder's memory in every step.
pub(crate) struct Built {
    pub(crate) scratch: Address,
    pub(crate) workspace: Address,
    pub(crate) states: StateMemory<StateArray>,
}

/// Gives a provider the device memory of a program that is being loaded: its values, weights and states.
pub struct Builder<'a> {
    pub plan: &'a Plan,
    /// The graph whose calls are being prepared.
    pub(crate) graph: GraphId,
    gpu: &'a GpuContext,
    stream: &'a mut dyn Stream,
    memory: &'a mut Allocations,
    scratch: Address,
    states: StateMemory<StateArray>,
    workspace_bytes: usize,
    weights: WeightTable<Address, TiledMatrix>,
    unpacked: Vec<Unpacked>,
    /// Those that are not tiled, by the size that their matrices are padded to.
    plain_weights: HashMap<(Param, [usize; 2]), Address>,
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
        let states = StateMemory::allocate(&plan.module.states, |state| {
            let (units, unit_bytes) = match state {
                StateId::Paged(id) => {
                    let token_bytes = plan.module.states.token_bytes(id, gpu.abilities.cache);
                    (plan.limits.blocks[id.pool], BLOCK_TOKENS * token_bytes)
                }
                StateId::Recurrent(id) => (plan.limits.slots, id.len * size_of::<f32>()),
            };
            let start = memory.add(units * unit_bytes)?;
            stream.zero(start, units * unit_bytes)?;
            Ok(StateArray { start, unit_bytes })
        })?;
        Ok(Self {
            plan,
            graph: GraphId::MAIN,
            gpu,
            stream,
            memory,
            scratch,
            states,
            workspace_bytes: 0,
            weights: WeightTable::default(),
            unpacked: Vec::new(),
            plain_weights: HashMap::new(),
            shared: HashMap::new(),
        })
    }

    /// Allocates the workspace and packs the weights.
    pub(crate) fn finish(self) -> Result<Built> {
        let workspace = self.memory.add(self.workspace_bytes)?;
        pack::pack_all(self.gpu, self.stream, &self.unpacked)?;
        Ok(Built { scratch: self.scratch, workspace, states: self.states })
    }

    pub fn hardware(&self) -> &Hardware {
        self.gpu.driver.hardware()
    }

    pub fn abilities(&self) -> &Abilities {
        &self.gpu.abilities
    }

    /// The type that a cache's elements are stored as.
    pub fn storage(&self, cache: PagedId) -> Storage {
        self.plan.module.states.storage(cache, self.abilities().cache)
    }

    /// The most rows that a value can have.
    pub fn max_rows(&self, rows: Rows) -> usize {
        self.plan.limits_of(self.graph).max_rows(rows)
    }

    /// The greatest row count by which a step may choose the kernel for a value.
    pub fn max_nominal_rows(&self, rows: Rows) -> usize {
        self.plan.max_nominal_rows(self.graph, rows)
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
        self.weights.matrix(param, count, || {
            let weight = self.plan.module.weight(param)?;
            let mut matrix = TiledMatrix {
                tiles: Address::NULL,
                format: weight.format,
                count,
                rows: weight.rows / count,
                cols: weight.cols,
            };
            matrix.tiles = self.memory.add(matrix.bytes())?;
            self.unpacked.push(Unpacked { matrix, weight: weight.clone() });
            Ok(matrix)
        })
    }

    /// A stack of `count` matrices as plain rows of bf16, each matrix padded with zeros to this height and width. Every
    /// caller gets the same copy.
    pub fn bf16_rows(&mut self, param: Param, count: usize, size: [usize; 2]) -> Result<Address> {
        /// The host holds this many values at a time, and each of its threads reads a piece.
        const UPLOAD_VALUES: usize = 1 << 23;
        const PIECES: usize = 32;
        if let Some(&address) = self.plain_weights.get(&(param, size)) {
            return Ok(address);
        }
        let weight = self.plan.module.weight(param)?.clone().padded(count, size, DType::Bf16);
        let address = self.memory.add(weight.bytes())?;
        let piece_rows = (UPLOAD_VALUES / PIECES).div_ceil(weight.cols);
        for first_rows in Vec::from_iter((0..weight.rows).step_by(piece_rows)).chunks(PIECES) {
            let mut bytes = Vec::new();
            for piece in parallel::map(first_rows, |&row| weight.read(row..weight.rows.min(row + piece_rows)))
            {
                bytes.append(&mut piece?.codes);
            }
            self.stream.upload(address.plus(first_rows[0] * weight.format.row_bytes(weight.cols)), &bytes)?;
        }
        self.plain_weights.insert((param, size), address);
        Ok(address)
    }

    /// Uploads values, unless the same ones are there already.
    pub fn floats(&mut self, values: &[f32]) -> Result<Address> {
        self.weights.constant(values, || {
            let address = self.memory.add(size_of_val(values))?;
            if !values.is_empty() {
                self.stream.upload(address, bytemuck::cast_slice(values))?;
            }
            Ok(address)
        })
    }

    /// A small weight as f32, or null for none.
    pub fn vector(&mut self, param: impl Into<Option<Param>>) -> Result<Address> {
        let Some(param) = param.into() else { return Ok(Address::NULL) };
        self.floats(&self.plan.module.weight(param)?.to_f32()?)
    }

    /// A norm's gain with its offset added, or null for none.
    pub fn gain(&mut self, norm: Option<RmsNorm>) -> Result<Address> {
        let Some(norm) = norm else { return Ok(Address::NULL) };
        self.floats(&whole_gain(&self.plan.module, norm)?)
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
        Ok(self.states.paged(state)?.start)
    }

    pub(crate) fn recurrent(&self, state: RecurrentId) -> Result<Address> {
        Ok(self.states.recurrent(state)?.start)
    }
}
