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
//! [`Model::chat`] answers a conversation, with tools, reasoning and response formats. [`Model::generate`] is the layer
//! below it, which continues any prompt and gives unparsed text. [`Loader`] offers the stages of loading one by one. A
//! crate that adds a model or an op builds on [`plugin`].

mod bans;
mod bytes;
mod chat;
mod device;
mod hub;
mod limits;
mod loader;
mod mask;
mod model;
mod options;
mod plugins;
mod prompter;
mod reply;
mod worker;

pub use anyhow::{Error, Result};
pub use celer_chat::ToolChoice;
pub use celer_checkpoint::{Mode as QuantizationMode, Quantization};
pub use celer_core::Precision;
pub use celer_engine::{Constraint, Engine, Logprobs, NothingAllowed, SamplingOptions, Stats, Usage};
pub use celer_env_config::Settings;
pub use celer_template::{ChatRequest, ChatTemplate, Date, Message};
pub use celer_tokenizer::{Detokenizer, Tokenizer};
pub use celer_tools::{Format, ToolCall};
/// Messages, tools and schemas are JSON values, so a program can build them without a dependency of its own.
pub use serde_json;

pub use self::bytes::Bytes;
pub use self::chat::{
    AssistantTurn, ChatDelta, ChatEvent, ChatReply, Conversation, GrammarFailure, PreparedChat, ReplyEnd,
    ReplyOptions, ReplySetup, UncheckedDelta,
};
pub use self::device::{Device, KernelTestOptions, KernelTestResult, TestStatus};
pub use self::hub::hub;
pub use self::limits::MAX_SEQUENCES;
pub use self::loader::Loader;
pub use self::model::Model;
pub use self::options::{KvCache, LoadOptions, Speculation};
pub use self::prompter::{Prompter, Request};
pub use self::reply::{Finish, Piece, Reply, Speed};

/// What a crate needs to register a model, or an op with its kernels.
pub mod plugin {
    pub mod gpu;

    pub use celer_backend_cpu as cpu;
    pub use celer_core::{
        Architecture, Call, Config, Declared, Graph, Kind, Node, Op, Origin, Paged, PagedId, Param,
        RecurrentId, Role, Rows, Shape, Value, Values, Weights, inventory, ops,
    };
    pub use celer_layers as layers;

    /// Gives an op a WGSL kernel, which the Metal and Vulkan backends both run.
    ///
    /// A provider's function is called once for each use of its op, when the model is loaded. It describes a
    /// [`Shader`](wgsl::Shader), which declares the constants, arguments and bindings that the WGSL text uses, and
    /// says how many workgroups a step needs. A plugin's kernels always run with bounds checks.
    ///
    /// ```
    /// use celer::Result;
    /// use celer::plugin::wgsl::{self, Builder, Shader, Source};
    /// use celer::plugin::{Call, Op};
    ///
    /// /// `[x]`: each row, rotated left by this many places.
    /// const ROTATE: Op<usize> = Op { name: "rotate", shapes: |_, inputs| Ok(inputs.to_vec()) };
    ///
    /// const ROTATE_WGSL: Source = Source::new(
    ///     "rotate",
    ///     "@compute @workgroup_size(THREADS)
    ///      fn main(t: Thread) {
    ///        let row = t.workgroup_id.x;
    ///        let col = t.workgroup_id.y * THREADS + thread_index(t);
    ///        if col < args.y_width {
    ///          y[y_at(row) + col] = x[x_at(row) + (col + args.places) % args.x_width];
    ///        }
    ///      }",
    /// );
    ///
    /// wgsl::provide!(ROTATE, "plain", rotate);
    ///
    /// fn rotate(builder: &mut Builder, call: &Call) -> Result<()> {
    ///     const THREADS: usize = 64;
    ///     let shader = Shader::new(ROTATE_WGSL, THREADS)
    ///         .u32_arg("places", *call.node.expect(ROTATE)?)
    ///         .value("x", &call.inputs[0])
    ///         .value("y", &call.outputs[0]);
    ///     let workgroups_per_row = call.outputs[0].width.div_ceil(THREADS);
    ///     builder.dispatch(shader, move |step| [step.rows, workgroups_per_row, 1])
    /// }
    /// # fn main() {}
    /// ```
    #[allow(unexpected_cfgs, reason = "cargo-fuzz sets `fuzzing`")]
    pub mod wgsl {
        #[cfg(not(fuzzing))]
        pub use celer_backend_metal::{
            BufferId, Build, Builder, DispatchStep, Grid, Shader, Source, provide,
        };
    }
}
