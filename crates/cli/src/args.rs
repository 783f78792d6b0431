//! The flags that several commands share.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use celer::{
    Device, KvCache, LoadOptions, Precision, Quantization, QuantizationMode, SamplingOptions, Settings,
    Speculation, Task,
};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser};
use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::adapters::AdapterArgs;
pub(crate) use crate::model_arg::ModelArg;
use crate::output::bad_usage;
use crate::request_file::RequestFile;

/// The names that scripts may pass to any build, whether or not it has that backend.
const BACKEND_NAMES: [&str; 6] = ["auto", "cpu", "cuda", "rocm", "metal", "vulkan"];

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub(crate) struct DeviceArgs {
    /// Where to run: auto takes the best GPU, or else the CPU
    #[arg(long, default_value = "auto", value_parser = backend_names())]
    backend: String,
    /// Host threads [default: all that the process may use]
    #[arg(long, value_name = "N", value_parser = count())]
    threads: Option<usize>,
    /// How exact the arithmetic is
    #[arg(long, default_value = "fast")]
    precision: PrecisionArg,
    /// Turn off the fusion rules that have no switch of their own
    #[arg(long)]
    no_fuse: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum PrecisionArg {
    /// The tuned path
    Fast,
    /// Activations and KV in float32, for proof
    F32,
}

impl DeviceArgs {
    pub(crate) fn options(&self, settings: Settings) -> LoadOptions {
        let mut options = LoadOptions::new(settings);
        if self.backend != "auto" {
            options.backend = Some(self.backend.clone());
        }
        options.threads = self.threads;
        options.precision = match self.precision {
            PrecisionArg::Fast => Precision::Fast,
            PrecisionArg::F32 => Precision::F32,
        };
        options.no_fuse = self.no_fuse;
        options.sequences = 1;
        options.prefix_cache = false;
        options.speculation = None;
        options.image_tokens = Some(0);
        options
    }
}

/// How to load the model.
#[derive(Args)]
#[command(next_help_heading = "Loading")]
pub(crate) struct LoadArgs {
    /// What the model is for [default: what its files say]
    #[arg(long)]
    task: Option<TaskArg>,
    /// Tokens in each sequence [default: the model's limit, or what memory allows]
    #[arg(short = 'c', long, value_name = "N", value_parser = count())]
    ctx_size: Option<usize>,
    /// KV cache for all sequences together, such as 512M or 4G
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    kv_memory: Option<u64>,
    /// How keys and values are held
    #[arg(long, value_name = "TYPE", default_value = "auto")]
    kv_cache: KvCacheArg,
    #[command(flatten)]
    template: TemplateArg,
    #[command(flatten)]
    projector: ProjectorArg,
    #[command(flatten)]
    adapters: AdapterArgs,
    /// Quantize weights as they load, to this many bits (affine, groups of 64) or to `fp8`. Those that are already
    /// quantized are requantized if they have more bits than this. Synthetic weights may take a GGUF type, such as Q4_K_M
    #[arg(long, value_name = "BITS", value_parser = parse_quantization)]
    quantize: Option<Quantization>,
    /// Use random weights, so that the model may be a bare config file
    #[arg(long)]
    synthetic: bool,
    /// Make each reply bit-identical whatever runs beside it, which is slower on a GPU
    #[arg(long)]
    deterministic: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum TaskArg {
    /// Continue or score a prompt
    Generate,
    /// Turn texts into vectors
    Embed,
    /// Score documents against a query
    Rerank,
}

#[derive(Clone, Copy, ValueEnum)]
enum KvCacheArg {
    /// 16-bit floats, or float32 with --precision f32
    Auto,
    /// About half the memory, and faster in long contexts
    Int8,
}

impl LoadArgs {
    /// The options for one sequence, with no prefix cache.
    pub(crate) fn options(&self, settings: Settings) -> LoadOptions {
        let mut options = self.device.options(settings);
        options.task = self.task.map(|task| match task {
            TaskArg::Generate => Task::Generate,
            TaskArg::Embed => Task::Embed,
            TaskArg::Rerank => Task::Rerank,
        });
        options.context = self.ctx_size;
        options.kv_memory = self.kv_memory;
        options.kv_cache = match self.kv_cache {
            KvCacheArg::Auto => KvCache::Auto,
            KvCacheArg::Int8 => KvCache::Int8,
        };
        options.chat_template = self.template.chat_template.clone();
        options.projector = self.projector.mmproj.clone();
        self.adapters.add_to(&mut options);
        options.quantize = self.quantize;
        options.synthetic = self.synthetic;
        options.deterministic = self.deterministic;
        options
    }
}

#[derive(Args)]
pub(crate) struct TemplateArg {
    /// A Jinja chat template, in place of the model's own
    #[arg(long, value_name = "FILE")]
    pub(crate) chat_template: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct ProjectorArg {
    /// The file with a GGUF model's vision tower [default: the one published with the model, or beside it]
    #[arg(long, value_name = "FILE")]
    pub(crate) mmproj: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Pictures")]
pub(crate) struct VisionArgs {
    /// Shrink a picture that would take more tokens than this; 0 leaves out the vision tower [default: as the model's
    /// processor says, within the context and memory]
    #[arg(long, value_name = "N", value_parser = count_or_zero())]
    pub(crate) image_tokens: Option<usize>,
}

impl VisionArgs {
    /// The limit for a command that knows whether it has any picture, and has no use for the tower otherwise.
    pub(crate) fn image_tokens_if(&self, has_pictures: bool) -> Option<usize> {
        Some(if has_pictures { self.image_tokens.unwrap_or(usize::MAX) } else { 0 })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Speculation")]
pub(crate) struct DraftArgs {
    /// Draft no tokens, even if the checkpoint has a draft head
    #[arg(long, conflicts_with_all = ["draft_model", "prompt_lookup"])]
    no_draft: bool,
    /// Take draft tokens from earlier text, which suits edits and quoting
    #[arg(long, conflicts_with = "draft_model")]
    prompt_lookup: bool,
    /// Take draft tokens from a smaller model that has the same tokenizer, from an EAGLE-3 head or a Gemma 4 assistant,
    /// or with `mtp` from the checkpoint's own head [default: that head, if there is one and while it pays]
    #[arg(long, value_name = "MODEL")]
    draft_model: Option<PathBuf>,
    /// Quantize the draft model as it loads
    #[arg(long, value_name = "BITS", value_parser = parse_quantization, requires = "draft_model")]
    draft_quantize: Option<Quantization>,
}

impl DraftArgs {
    /// A head with random weights is never right, so `has_random_head` leaves it off unless it is asked for.
    pub(crate) fn speculation(&self, has_random_head: bool) -> Option<Speculation> {
        match self.draft_model.clone() {
            Some(model) if model.as_os_str() == "mtp" => Some(Speculation::OwnHead),
            Some(model) => Some(Speculation::DraftModel { model, quantize: self.draft_quantize }),
            None if self.prompt_lookup => Some(Speculation::PromptLookup),
            None if self.no_draft || has_random_head => None,
            None => Some(Speculation::Auto),
        }
    }
}

#[derive(Args, Default, Serialize)]
#[command(next_help_heading = "Sampling")]
pub(crate) struct SamplingArgs {
    /// Temperature; 0 takes the likeliest token
    #[arg(long, value_name = "T", visible_alias = "temperature", allow_negative_numbers = true)]
    #[serde(rename = "temperature")]
    temp: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Keep the fewest tokens whose probabilities add up to P
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Keep the tokens that are at least P times as likely as the best
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Scale down the tokens of the prompt and the reply; 1 is off
    #[arg(long, value_name = "X", visible_alias = "repeat-penalty", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// Subtract X from each token that is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Subtract X for each time that a token is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Add to a token's logit; -inf bans it. May be repeated
    #[arg(long, value_name = "ID=X", value_parser = parse_bias)]
    #[serde(skip)]
    logit_bias: Vec<(u32, f32)>,
    /// Make sampling repeatable [default: a fresh seed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl SamplingArgs {
    /// Refuses impossible values, before a model is fetched for them.
    pub(crate) fn check(&self) -> Result<()> {
        self.over(&SamplingOptions::default()).check().map_err(bad_usage)
    }

    pub(crate) fn has_temperature(&self) -> bool {
        self.temp.is_some()
    }

    /// Only what a request file can't give.
    pub(crate) fn only_biases(&self) -> Self {
        Self { logit_bias: self.logit_bias.clone(), ..Self::default() }
    }

    /// Takes from a request file the settings that no flag has given.
    pub(crate) fn fill_from(&mut self, file: &mut RequestFile) -> Result<()> {
        for (name, flag) in [
            ("temperature", &mut self.temp),
            ("top_p", &mut self.top_p),
            ("min_p", &mut self.min_p),
            ("repetition_penalty", &mut self.repetition_penalty),
            ("presence_penalty", &mut self.presence_penalty),
            ("frequency_penalty", &mut self.frequency_penalty),
        ] {
            *flag = flag.or(file.take(&[name])?);
        }
        self.top_k = self.top_k.or(file.take(&["top_k"])?);
        self.seed = self.seed.or(file.take(&["seed"])?);
        Ok(())
    }

    /// The flags that were given, and `defaults` for the rest.
    pub(crate) fn over(&self, defaults: &SamplingOptions) -> SamplingOptions {
        let mut options = defaults.clone();
        options.temperature = self.temp.unwrap_or(defaults.temperature);
        options.top_k = self.top_k.unwrap_or(defaults.top_k);
        options.top_p = self.top_p.unwrap_or(defaults.top_p);
        options.min_p = self.min_p.unwrap_or(defaults.min_p);
        options.repetition_penalty = self.repetition_penalty.unwrap_or(defaults.repetition_penalty);
        options.presence_penalty = self.presence_penalty.unwrap_or(defaults.presence_penalty);
        options.frequency_penalty = self.frequency_penalty.unwrap_or(defaults.frequency_penalty);
        options.logit_bias = self.logit_bias.clone();
        options.seed = self.seed;
        options
    }
}

/// A positive number that is small enough for sums and products of a few not to overflow.
pub(crate) fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1 << 24)
}

pub(crate) fn count_or_zero() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(0..=1 << 24)
}

pub(crate) fn sequences() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=celer::MAX_SEQUENCES as u64)
}

fn backend_names() -> PossibleValuesParser {
    let others = Device::backend_names().into_iter().filter(|name| !BACKEND_NAMES.contains(name));
    PossibleValuesParser::new(BACKEND_NAMES.into_iter().chain(others))
}

fn parse_quantization(text: &str) -> Result<Quantization> {
    if text.eq_ignore_ascii_case("fp8") {
        return Quantization::new(QuantizationMode::Fp8, None, None);
    }
    match text.parse() {
        Ok(bits) => Quantization::affine(bits),
        Err(_) => Quantization::gguf(text).map_err(|types| {
            anyhow!("give a number of bits, such as 4, or `fp8`, or with --synthetic a GGUF type; {types}")
        }),
    }
}

fn parse_bias(text: &str) -> Result<(u32, f32)> {
    let (token, bias) = text.split_once('=').context("write it as ID=X, such as 15=-2.5")?;
    Ok((token.parse()?, bias.parse()?))
}

/// Bytes, or a number with K, M, G or T, which are powers of 1024 with or without `B` or `iB`.
pub(crate) fn parse_size(text: &str) -> Result<u64> {
    const FORM: &str = "write a size like 512M or 4G";
    let text = text.to_ascii_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let prefix = unit.strip_suffix("IB").or(unit.strip_suffix('B')).unwrap_or(unit);
    let power = ["", "K", "M", "G", "T"].iter().position(|&known| known == prefix).context(FORM)?;
    let bytes = number.trim().parse::<f64>().ok().context(FORM)? * f64::from(1024).powi(power as i32);
    ensure!(bytes >= 1.0, FORM);
    Ok(bytes as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_usual_spellings() {
        let sizes = ["4096", "64k", "512MB", "1.5 GiB"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [4096, 64 << 10, 512 << 20, 3 << 29]);
        assert!(["", "0", "-1G", "G", "4X", "nan"].iter().all(|text| parse_size(text).is_err()));
    }
}
