//! Runs Hugging Face and MLX language models on GPUs and CPUs.
//!
//! ```no_run
//! use celer::{ChatEvent, Conversation, Model};
//!
//! let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! for event in model.chat(&Conversation::user("Why is the sky blue?"))? {
//!     if let ChatEvent::Text(text) = event? {
//!         print!("{text}");
//!     }
//! }
//! # anyhow::Ok(())
//! ```
//!
//! A [`Model`] runs on a thread of its own, and batches the requests of every thread and task that shares it.
//! [`Model::chat`] answers a conversation, with pictures, tools, reasoning and response formats. [`Model::generate`] is
//! the layer below it, which continues any prompt and gives unparsed text. [`Model::embed`] and [`Model::rerank`] serve
//! retrieval. [`Loader`] offers the stages of loading one by one. A crate that adds a model or an op builds on
//! [`plugin`].

mod bans;
mod bytes;
mod catalog;
mod chat;
mod device;
mod generate_all;
mod hub;
mod infill;
mod limits;
mod loader;
mod loop_guard;
mod mask;
mod model;
mod options;
mod pictures;
pub mod plugin;
mod plugins;
mod prompter;
mod reply;
mod retrieval;
mod worker;

pub use anyhow::{Error, Result};
pub use celer_chat::ToolChoice;
pub use celer_checkpoint::{Mode as QuantizationMode, Quantization, Task};
pub use celer_core::{Precision, Tile};
pub use celer_engine::{Constraint, Engine, Logprobs, NothingAllowed, SamplingOptions, Stats, Usage};
pub use celer_env_config::Settings;
pub use celer_env_config::cuda::CudaSettings;
pub use celer_env_config::rocm::RocmSettings;
pub use celer_image::{Image, ImageReader};
pub use celer_template::{ChatRequest, ChatTemplate, Date, Message};
pub use celer_tokenizer::{Detokenizer, Tokenizer};
pub use celer_tools::{Format, ToolCall};
/// Messages, tools and schemas are JSON values, so a program can build them without a dependency of its own.
pub use serde_json;

pub use self::bytes::Bytes;
pub use self::catalog::{
    Catalog, CatalogOptions, ChatDetails, Description, HeldModel, ListedModel, LoadedModel, PendingModel,
    UnknownModel,
};
pub use self::chat::{
    AssistantTurn, ChatDelta, ChatEvent, ChatReply, Conversation, GrammarFailure, PreparedChat, ReplyEnd,
    ReplyOptions, ReplySetup, UncheckedDelta,
};
pub use self::device::{Device, KernelTestOptions, KernelTestResult, TestStatus};
pub use self::generate_all::{BadPrompt, Prompt};
pub use self::hub::hub;
pub use self::infill::Infill;
pub use self::limits::MAX_SEQUENCES;
pub use self::loader::{Loader, open_checkpoint};
pub use self::model::Model;
pub use self::options::{KvCache, LoadOptions, Speculation};
pub use self::pictures::{BadImage, ImageAccess};
pub use self::prompter::{Prompter, Request};
pub use self::reply::{Finish, Piece, Reply, Speed};
pub use self::retrieval::{
    EmbedOptions, Input, PendingTexts, PreparedTexts, Ranked, RerankOptions, TextResults, TooLong,
};
