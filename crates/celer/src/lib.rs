//! Runs Hugging Face and MLX language models on GPUs and CPUs.
//!
//! ```no_run
//! use celer::{ChatRequest, Model};
//!
//! let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let request = model.prompter().chat(&ChatRequest::user("Why is the sky blue?"))?;
//! for piece in model.generate(request)? {
//!     print!("{}", piece?.text);
//! }
//! # anyhow::Ok(())
//! ```
//!
//! A [`Model`] runs on a thread of its own, and batches the requests of every thread and task that shares it.
//! [`Loader`] gives the stages before that. A crate that adds a model or an op builds on [`plugin`].

mod bans;
mod device;
mod hub;
mod limits;
mod loader;
mod model;
mod options;
mod plugins;
mod prompter;
mod reply;
mod worker;

pub use anyhow::{Error, Result};
pub use celer_checkpoint::{Mode as QuantizationMode, Quantization};
pub use celer_core::Precision;
pub use celer_engine::{Constraint, Engine, Logprobs, NothingAllowed, SamplingOptions, Stats, Usage};
pub use celer_env_config::Settings;
pub use celer_template::{ChatRequest, ChatTemplate, Date, Message};
pub use celer_tokenizer::{Detokenizer, Tokenizer};

pub use self::device::Device;
pub use self::hub::hub;
#[doc(hidden)]
pub use self::limits::{Bytes, MAX_SEQUENCES};
pub use self::loader::Loader;
pub use self::model::Model;
pub use self::options::{KvCache, LoadOptions, Speculation};
pub use self::prompter::{Prompter, Request};
pub use self::reply::{Finish, Piece, Reply, Speed};

/// What a crate needs to register a model, or an op with its CPU kernel.
pub mod plugin {
    pub use celer_backend_cpu as cpu;
    pub use celer_core::{
        Architecture, Call, Config, Declared, Graph, Kind, Node, Op, Origin, Paged, PagedId, Param,
        RecurrentId, Role, Rows, Shape, Value, Values, Weights, inventory, ops,
    };
    pub use celer_layers as layers;
}
