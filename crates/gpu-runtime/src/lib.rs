//! What every GPU backend shares, whatever language its kernels are written in.

pub mod draws;
mod gate;
pub mod layout;
mod results;
mod state;
pub mod step;
mod weights;

pub use gate::{Gate, scoring_name};
pub use results::{Download, DownloadSource, ResultLayout};
pub use state::{StateId, StateMemory, UnitCopy};
pub use step::{QUERY_RUN, SHORT_SPAN, StepShape};
pub use weights::{WeightTable, supports_format, whole_gain};
