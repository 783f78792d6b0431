//! A step's table and buffers in device memory.

use celer_core::Rows;
use celer_gpu_runtime::StepShape;

use crate::Address;

/// What a launcher needs to know of a step. Most addresses are sections of the
/// [step table](celer_gpu_runtime::step).
pub struct DeviceStep {
    pub shape: StepShape,
    /// A `Row` for each token. This is also the start of the table.
    pub rows: Address,
    /// The index of each row that belongs to a short span, from the latest position to the earliest.
    pub short_rows: Address,
    /// The first row of each short span.
    pub(crate) short_spans: Address,
    /// The first row and the row count of each run of a long span.
    pub runs: Address,
    /// At least as much as the launcher [asked for](crate::Builder::need_workspace). Every op shares it.
    pub workspace: Address,
    /// A `Draw` for each output.
    pub(crate) draws: Address,
    /// The row of each output.
    pub(crate) selected: Address,
    /// The list of chosen tokens.
    pub(crate) chosen: Address,
}

impl DeviceStep {
    pub(crate) fn new(shape: StepShape, table: Address, workspace: Address, chosen: Address) -> Self {
        let sections = shape.sections();
        let word = |index: usize| table.plus(index * size_of::<u32>());
        Self {
            shape,
            rows: table,
            short_rows: word(sections.short_rows),
            short_spans: word(sections.short_spans),
            runs: word(sections.runs),
            workspace,
            draws: word(sections.draws),
            selected: word(sections.selected),
            chosen,
        }
    }

    /// [`Self::short_rows`], or null if those are all the step's rows, so that a kernel need not wait for the list.
    pub fn short_rows_unless_all(&self) -> Address {
        if self.shape.runs > 0 { self.short_rows } else { Address::NULL }
    }

    /// How many rows a value of this kind has in this step.
    pub fn count(&self, rows: Rows) -> usize {
        self.shape.count(rows)
    }
}
