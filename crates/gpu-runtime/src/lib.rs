//! What every GPU backend shares, whatever language its kernels are written in.

pub mod layout;
pub mod step;

pub use step::{QUERY_RUN, SHORT_SPAN, StepShape};
