//! Runs many requests through one [`Program`](celer_core::Program). It sees integers, never a device or text.
//!
//! [`EngineCore::step`] packs the running sequences into one batch, submits it and turns the results into
//! [`Event`]s. Sequences lease their state from fixed pools, which double as the prefix cache. Each draw
//! follows from the request's seed and position alone, so batching, preemption and drafting change no token.

mod draft;
mod engine;
mod engine_core;
mod event;
mod memory;
mod pool;
mod request;
mod sample;
mod sampler;
mod scheduler;
mod score;
mod sequence;

pub use draft::{DRAFT_ROWS, Drafter};
pub use engine::Engine;
pub use engine_core::{EngineCore, Options};
pub use event::{Event, FinishReason, Logprobs, RequestId, Stats, Update, Usage};
pub use request::{Constraint, Request, SamplingOptions};
pub use sampler::NothingAllowed;
