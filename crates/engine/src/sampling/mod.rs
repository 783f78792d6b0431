//! Chooses tokens: the options that a caller sets, each request's sampler, and the draw on the host.

mod constraint;
mod draw;
mod logits;
mod logprobs;
mod masks;
mod options;
mod sampler;

pub use self::constraint::{Constraint, NothingAllowed};
pub(crate) use self::draw::draw;
pub(crate) use self::logits::{NOT_FINITE, all_finite};
pub use self::logprobs::Logprobs;
pub(crate) use self::masks::{MaskThreads, Masks};
pub use self::options::SamplingOptions;
pub(crate) use self::sampler::{Sampler, split_mix};
