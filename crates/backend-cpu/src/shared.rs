//! Working data that the kernels of one program share.

use celer_core::ops::Rope;

use crate::schedule::Schedule;
use crate::workspace::Buffer;

#[derive(Default)]
pub(crate) struct Shared {
    pub(crate) buffer: Buffer,
    pub(crate) schedule: Schedule,
    /// One for each kind of RoPE that the model has. All the layers of that kind share it.
    pub(crate) angles: Vec<AngleTable>,
}

pub(crate) struct AngleTable {
    pub(crate) rope: Rope,
    /// The cosines and then the sines of each of the step's rows. It is empty until a layer needs it.
    pub(crate) values: Vec<f32>,
}

impl Shared {
    pub(crate) fn start_step(&mut self) {
        for table in &mut self.angles {
            table.values.clear();
        }
    }
}
