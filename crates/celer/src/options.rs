//! How a model is loaded.

use std::path::PathBuf;

use crate::{Precision, Quantization, Settings, Task};

/// Start from the default and set what differs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadOptions {
    /// What the model is for. Without it, the model's own files decide.
    pub task: Option<Task>,
    /// A backend's name. Without one, the best that starts is taken.
    pub backend: Option<String>,
    /// Host threads; all that the process may use, if unset.
    pub threads: Option<usize>,
    pub precision: Precision,
    /// Tokens in each sequence. Without it, the model's own limit, or what memory allows if that is less.
    pub context: Option<usize>,
    /// Bytes of cache for all sequences together.
    pub kv_memory: Option<u64>,
    pub kv_cache: KvCache,
    /// Requests that run at once. Others wait their turn.
    pub sequences: usize,
    /// Lets a request start from state that an earlier one computed.
    pub prefix_cache: bool,
    /// Tokens that one step may score, for [`Engine::score`](crate::Engine::score) or for a prompt's log-probabilities.
    /// A step can always score as many as there are sequences.
    pub score_width: usize,
    /// The most tokens that a picture may take, in a model that chooses their number by the picture. A larger one is
    /// shrunk. Zero loads the model without its vision tower. If unset, its processor, the context and memory decide.
    pub image_tokens: Option<usize>,
    /// The `mmproj` file that has a GGUF model's vision tower. Without it, one that was published with the model or that
    /// lies beside it is taken.
    pub projector: Option<PathBuf>,
    /// A file with a Jinja chat template, which takes the place of the model's own.
    pub chat_template: Option<PathBuf>,
    /// A LoRA folder, which is applied to every request.
    pub adapter: Option<PathBuf>,
    /// LoRA folders with their names. [`Model::with_adapter`](crate::Model::with_adapter) chooses one for a request.
    pub adapters: Vec<(String, PathBuf)>,
    /// Quantizes weights as they load. One that is already quantized is requantized only if that gives it fewer bits.
    pub quantize: Option<Quantization>,
    /// Uses random weights, so that only a config is needed.
    pub synthetic: bool,
    /// Turns off the fusion rules that have no switch of their own.
    pub no_fuse: bool,
    /// With `None`, no tokens are drafted.
    pub speculation: Option<Speculation>,
    /// Makes a reply bit-identical whatever shares its steps and whatever is cached. On a GPU that costs some speed.
    pub deterministic: bool,
    /// Compiles the GPU kernels for steps of every size as the model loads, so that no reply pauses for one. Without
    /// it, each kernel is compiled when a step first needs it.
    pub warm_up: bool,
    /// By default, what the process's environment says.
    pub settings: Settings,
}

/// How keys and values are held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KvCache {
    /// As 16-bit floats, or as f32 with [`Precision::F32`].
    #[default]
    Auto,
    /// In about half that memory. A layer whose keys have outlier channels keeps its floats.
    Int8,
}

/// Where speculative decoding gets its draft tokens. It changes the speed of a reply, and never its tokens.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Speculation {
    /// From the checkpoint's own draft head, if it has one that fits in memory, and for as long as that is faster.
    Auto,
    /// From the checkpoint's own draft head, which it must have.
    OwnHead,
    /// From earlier parts of the prompt and the reply.
    PromptLookup,
    /// From a smaller model that has the same tokenizer, or from a draft head that was published for this model.
    DraftModel { model: PathBuf, quantize: Option<Quantization> },
}

impl LoadOptions {
    /// The defaults, with these settings in place of the environment's.
    pub fn new(settings: Settings) -> Self {
        Self {
            task: None,
            backend: None,
            threads: None,
            precision: Precision::Fast,
            context: None,
            kv_memory: None,
            kv_cache: KvCache::Auto,
            sequences: 8,
            prefix_cache: true,
            score_width: 0,
            image_tokens: None,
            projector: None,
            chat_template: None,
            adapter: None,
            adapters: Vec::new(),
            quantize: None,
            synthetic: false,
            no_fuse: false,
            speculation: Some(Speculation::Auto),
            deterministic: false,
            warm_up: false,
            settings,
        }
    }
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self::new(Settings::from_env())
    }
}
