//! What models, backends and the engine share.
//!
//! A model crate describes itself as a [`Graph`] of named [`ops`]. The planner fuses that graph, picks a
//! [`Provider`] for each node and lays out scratch memory, giving a [`Plan`]. A [`Device`] turns the plan
//! into a [`Program`], which runs one [`Batch`] a step. Models, backends, providers and fusion rules all
//! register through [`inventory`], so this crate names none of them.

mod backend;
mod batch;
mod config;
mod dtype;
mod fusion;
mod graph;
mod int8_cache;
mod model;
pub mod ops;
mod plan;
mod provider;
mod sampling;
mod state;
mod weights;

pub use backend::{
    Abilities, BATCH_INVARIANT_ROWS, Backend, Device, DeviceOptions, KernelTime, Precision, Program,
};
pub use batch::{Batch, Limits, Output, Span, StateCopy, StepResult, Token, Want};
pub use config::Config;
pub use dtype::DType;
pub use fusion::{FusionRule, Rewrite, Site, Switch};
pub use graph::{Graph, Kind, Node, Op, Rows, Shape, Value};
pub use inventory;
pub use model::Architecture;
pub use plan::{Call, MissingKernels, Plan, PlanOptions, View};
pub use provider::{Provider, Query, Support, require};
pub use sampling::Sampling;
pub use state::{BLOCK_TOKENS, Paged, PagedId, Pool, RecurrentId, States, Storage, Values};
pub use weights::{
    Code, Declared, Format, Origin, Param, Quantized, Role, RowSource, ScaleType, Slab, Weight, Weights,
    e2m1_to_f32, e4m3_to_f32,
};
