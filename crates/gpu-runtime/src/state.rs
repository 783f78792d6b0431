//! A model's KV caches and recurrent states in device memory, and the copies between their blocks and slots.

use anyhow::{Context, Result};
use celer_core::{PagedId, RecurrentId, StateCopy, States};

/// A backend's memory for each state of a model. `M` holds an array of equal units: blocks, or slots.
#[derive(Clone, Debug)]
pub struct StateMemory<M> {
    paged: Vec<(PagedId, M)>,
    recurrent: Vec<M>,
}

/// A copy of one unit to another within one state's memory. The two always differ.
pub struct UnitCopy<'a, M> {
    pub memory: &'a M,
    pub from: usize,
    pub to: usize,
}

/// The state that [`StateMemory::allocate`] needs memory for.
#[derive(Clone, Copy, Debug)]
pub enum StateId {
    Paged(PagedId),
    Recurrent(RecurrentId),
}

impl<M> Default for StateMemory<M> {
    fn default() -> Self {
        Self { paged: Vec::new(), recurrent: Vec::new() }
    }
}

impl<M> StateMemory<M> {
    /// Asks `allocate` for zeroed memory for each state.
    pub fn allocate(states: &States, mut allocate: impl FnMut(StateId) -> Result<M>) -> Result<Self> {
        let mut memory = Self::default();
        for &id in &states.paged {
            memory.paged.push((id, allocate(StateId::Paged(id))?));
        }
        for &id in &states.recurrent {
            memory.recurrent.push(allocate(StateId::Recurrent(id))?);
        }
        Ok(memory)
    }

    pub fn paged(&self, id: PagedId) -> Result<&M> {
        let (_, memory) = self.paged.get(id.index).context("the cache belongs to another model")?;
        Ok(memory)
    }

    pub fn recurrent(&self, id: RecurrentId) -> Result<&M> {
        self.recurrent.get(id.index).context("the state belongs to another model")
    }

    pub fn all(&self) -> impl Iterator<Item = &M> {
        self.paged.iter().map(|(_, memory)| memory).chain(&self.recurrent)
    }

    /// What a batch's copies come to, in order. A block's copy concerns every cache of its pool, and a slot's copy
    /// every recurrent state.
    pub fn unit_copies(&self, copies: &[StateCopy]) -> Vec<UnitCopy<'_, M>> {
        let mut units = Vec::new();
        for &copy in copies {
            let (StateCopy::Block { from, to, .. } | StateCopy::Slot { from, to }) = copy;
            if from == to {
                continue;
            }
            let in_memory = |memory| UnitCopy { memory, from: from as usize, to: to as usize };
            match copy {
                StateCopy::Block { pool, .. } => {
                    let in_pool = self.paged.iter().filter(|(id, _)| id.pool == pool);
                    units.extend(in_pool.map(|(_, memory)| in_memory(memory)));
                }
                StateCopy::Slot { .. } => units.extend(self.recurrent.iter().map(in_memory)),
            }
        }
        units
    }
}
