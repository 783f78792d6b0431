//! A shader, with the rule that sizes its grid for each step.

use celer_core::Rows;
use celer_gpu_runtime::StepShape;

use crate::shader::Shader;

/// What the size of a dispatch may depend on.
#[derive(Clone, Copy)]
pub struct DispatchStep {
    /// The rows that the op has in this step: one for each token, or one for each output. It is never zero.
    pub rows: usize,
    /// The row count by which to choose among kernels whose sums differ.
    pub nominal_rows: usize,
    pub(crate) shape: StepShape,
    /// The most positions that any of the step's sequences has.
    pub(crate) max_context: usize,
}

/// The number of workgroups along x, y and z. Every device allows at least 65,535 along each. If any of the three is
/// zero, the dispatch is left out of the step.
pub type Grid = [usize; 3];

/// The grid of a dispatch that has nothing to do in a step.
pub(crate) const SKIP: Grid = [0; 3];

pub(crate) type GridRule = Box<dyn Fn(&DispatchStep) -> Grid + Send + Sync>;

pub(crate) struct Dispatch {
    /// Its name in a profile.
    pub(crate) label: String,
    /// What its op has a row for.
    pub(crate) rows: Rows,
    pub(crate) shader: Shader,
    pub(crate) grid: GridRule,
}
