//! What models, backends and the engine share.
//!
//! A model crate describes itself through a [`Graph`], which gives a [`Module`]: named graphs of [`ops`] that share
//! weights and state. The planner fuses them, picks a [`Provider`] for each node and lays out scratch memory, which
//! gives a [`Plan`]. A [`Device`] turns the plan into a [`Program`], which runs one [`Batch`] a step. Models,
//! backends, providers and fusion rules all register through [`inventory`], so this crate names none of them.

mod adjustments;
mod architecture;
mod backend;
mod batch;
mod config;
mod derived;
mod draft_head;
mod dtype;
mod fp8_inputs;
mod fusion;
mod graph;
mod int8_cache;
mod module;
mod node;
pub mod ops;
mod place;
mod plan;
mod provider;
mod sampling;
mod state;
mod value;
mod vision;
mod weights;

pub use adjustments::{AdjustedToken, Adjustments, MAX_ADJUSTED_TOKENS, Penalties};
pub use architecture::Architecture;
pub use backend::{
    Abilities, BATCH_INVARIANT_ROWS, Backend, Device, DeviceOptions, KernelTime, MAX_PENDING_STEPS,
    NoSuchGpu, Precision, Program,
};
pub use batch::{
    Batch, Feed, FeedSource, KernelChoice, Limits, Output, Part, Span, StateCopy, StepResult, Token, Want,
};
pub use config::{Alias, Config};
pub use derived::{Derived, Pooling};
pub use draft_head::{DraftHead, DraftInput, DraftOutput, HeadArchitecture, OwnHead, Taps, Target};
pub use dtype::DType;
pub use fp8_inputs::round_to_fp8;
pub use fusion::{FusionRule, Rewrite, Site, Switch};
pub use graph::{Graph, Readout};
pub use inventory;
pub use module::{GraphId, InputId, Module, NamedGraph, OutputId, Port};
pub use node::{Attributes, Node, Op};
pub use place::Place;
pub use plan::{Call, GraphPlan, MissingKernels, Plan, PlanOptions, Transfer, View};
pub use provider::{Provider, Query, Support, UnsuitableDevice, require, require_device};
pub use sampling::Sampling;
pub use state::{BLOCK_TOKENS, KvPool, Paged, PagedId, RecurrentId, States, Storage, Values};
pub use value::{Kind, Rows, Shape, Value};
pub use vision::{
    Filter, Grid, Layout, Markup, Processor, Size, Tile, TileMask, Tiling, Tower, TowerArchitecture,
    TowerCost, Vision, VisionConfig,
};
pub use weights::{
    Code, Codebook, Declared, Format, Levels, Multiplier, Origin, Param, Quantized, Role, RowSource,
    ScaleType, Slab, Weight, Weights, e2m1_to_f32, e4m3_to_f32,
};
