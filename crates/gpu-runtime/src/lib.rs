//! What every GPU backend shares, whatever language its kernels are written in.

mod gate;
pub mod layout;
pub mod step;

pub use gate::Gate;
pub use step::{QUERY_RUN, SHORT_SPAN, StepShape};
