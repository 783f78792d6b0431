//! Runs many requests through one [`Program`](celer_core::Program). It sees integers, never a device or text.
//!
//! | Module | Its job |
//! |---|---|
//! | `engine_core` | Takes requests, and turns each step's results into [`Event`]s |
//! | `scheduler` | Plans each step: continuous batching, chunked prefill and preemption |
//! | `task` | Says what each kind of request needs from a step: generation, scoring and pooling |
//! | `runner` | Owns the program, the block allocator, the prefix cache and the feature store, and builds batches |
//! | `draft` | Proposes draft tokens for speculative decoding |
//! | `sampling` | Chooses tokens |
//!
//! Each draw follows from the request's seed and position alone, so batching, preemption and drafting change
//! no token.
//!
//! The workspace drives an [`EngineCore`]. Programs outside it get an [`Engine`], which shows only what is
//! stable.

mod draft;
mod engine;
mod engine_core;
mod event;
mod options;
mod request;
mod runner;
mod sampling;
mod scheduler;
mod score;
mod sequence;
mod task;

pub use self::draft::{DRAFT_ROWS, Drafter};
pub use self::engine::Engine;
pub use self::engine_core::EngineCore;
pub use self::event::{Event, FinishReason, RequestId, Stats, Update, Usage};
pub use self::options::{Options, Pooled, Repeatability, VisionOptions};
pub use self::request::{EncodedText, PoolRequest, Request, ScoreRequest};
pub use self::sampling::{Constraint, Logprobs, NothingAllowed, SamplingOptions};
