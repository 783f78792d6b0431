//! Device memory for the [tables](Arg::Table) of recorded launches.

use std::sync::Arc;

use anyhow::Result;

use crate::memory::Allocations;
use crate::{Address, Arg, Driver, Handle, Launch, Stream};

/// That of the widest load.
const TABLE_ALIGNMENT: usize = 16;

/// Holds all the tables of one recording.
#[derive(Clone, Copy)]
pub(crate) struct TableBuffer {
    start: Address,
    bytes: usize,
}

/// Buffers are used again instead of being freed, because freeing one would wait for the GPU.
pub(crate) struct Tables {
    memory: Allocations,
    spare: Vec<TableBuffer>,
}

impl Tables {
    pub(crate) fn new(driver: Arc<dyn Driver>) -> Self {
        Self { memory: Allocations::new(driver), spare: Vec::new() }
    }

    /// Uploads the launches' tables, if they have any, and gives each launch the addresses in their place.
    pub(crate) fn upload(
        &mut self,
        stream: &mut dyn Stream,
        launches: &mut [(Handle, Launch)],
    ) -> Result<Option<TableBuffer>> {
        let mut contents = Vec::new();
        let mut places = Vec::new();
        for arg in launches.iter_mut().flat_map(|(_, launch)| &mut launch.args) {
            let Arg::Table(table) = arg else { continue };
            let offset = contents.len();
            contents.append(table);
            contents.resize(contents.len().next_multiple_of(TABLE_ALIGNMENT), 0);
            places.push((arg, offset));
        }
        if places.is_empty() {
            return Ok(None);
        }
        let buffer = self.take_buffer(contents.len().next_power_of_two())?;
        stream.upload(buffer.start, &contents).inspect_err(|_| self.give_back(buffer))?;
        for (arg, offset) in places {
            *arg = buffer.start.plus(offset).into();
        }
        Ok(Some(buffer))
    }

    /// Launches that are still queued may go on reading it, because the next upload is queued behind them.
    pub(crate) fn give_back(&mut self, buffer: TableBuffer) {
        self.spare.push(buffer);
    }

    pub(crate) fn device_bytes(&self) -> u64 {
        self.memory.bytes
    }

    fn take_buffer(&mut self, bytes: usize) -> Result<TableBuffer> {
        match self.spare.iter().position(|buffer| buffer.bytes >= bytes) {
            Some(index) => Ok(self.spare.swap_remove(index)),
            None => Ok(TableBuffer { start: self.memory.add(bytes)?, bytes }),
        }
    }
}
