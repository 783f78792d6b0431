//! What the flags and the commands of other engines mean in celer. A command's own flag comes before any of these.

use Meaning::{ByValue, Needless, NeedlessSwitch, Same, SameForEach, Tip};

pub(super) struct PeerFlag {
    /// Its spellings, separated by spaces.
    names: &'static str,
    pub(super) meaning: Meaning,
    /// The commands for which it means that, separated by spaces, unless it does for all.
    commands: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub(super) enum Meaning {
    /// This flag of celer's, with the same value.
    Same(&'static str),
    /// This flag of celer's, once for each `NAME=VALUE` that follows.
    SameForEach(&'static str),
    /// It takes no value, and asks for what celer does anyway.
    Needless,
    /// It may be followed by `on` or `off`, and has no effect for this reason.
    NeedlessSwitch(&'static str),
    /// It takes a value, which decides.
    ByValue(fn(&str) -> Effect),
    /// celer has no such flag, and this says what to do.
    Tip(&'static str),
}

pub(super) enum Effect {
    /// It asks for what celer does anyway.
    Default,
    /// It has none for this reason, and the results are the same.
    None(&'static str),
    /// This flag of celer's, with this value.
    Flag(&'static str, String),
    Tip(&'static str),
}

const fn flag(names: &'static str, meaning: Meaning) -> PeerFlag {
    PeerFlag { names, meaning, commands: None }
}

const fn flag_of(commands: &'static str, names: &'static str, meaning: Meaning) -> PeerFlag {
    PeerFlag { names, meaning, commands: Some(commands) }
}

const ONE_GPU: &str = "it runs a model on one GPU, which CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES chooses";
const SIZES_STEPS: &str = "celer sizes its steps for the device";
const NO_OFFLOAD: &str = "a model runs wholly on the GPU or on the CPU; to make it fit, try --quantize 4";
const THINKING: &str = "use `/set think` or `/set nothink` in a chat, or `enable_thinking` in a request";

const LLAMA_CPP: &[PeerFlag] = &[
    flag_of("bench", "-p --n-prompt", Same("--pp")),
    flag_of("bench", "-n --n-gen", Same("--tg")),
    flag_of("bench", "-r --repetitions", Same("--runs")),
    flag("-hf -hfr --hf-repo", Same("--model")),
    flag("-hff --hf-file", Tip("name the file's type with the model, as in owner/name:Q4_K_M")),
    flag("-hft --hf-token", Tip("set HF_TOKEN")),
    flag("-mu --model-url", Tip("give the file's address on Hugging Face as the model")),
    flag("--offline", Tip("set HF_HUB_OFFLINE=1")),
    flag("-t", Same("--threads")),
    flag("-s", Same("--seed")),
    flag("-np", Same("--parallel")),
    flag("--predict --n-predict", Same("--max-tokens")),
    flag("-sys --system-prompt", Same("--system")),
    flag("-sysf --system-prompt-file", Tip(r#"use --system "$(cat FILE)""#)),
    flag("-r --reverse-prompt", Same("--stop")),
    flag("-j -jf --json-schema-file", Same("--json-schema")),
    flag(
        "--grammar --grammar-file",
        Tip("use --json-schema FILE, or send `grammar` in a request to `celer serve`"),
    ),
    flag("--chat-template-file", Same("--chat-template")),
    flag("-mm", Same("--mmproj")),
    flag("--no-mmproj", Tip("--image-tokens 0 leaves out the vision tower")),
    flag("-md --model-draft -hfd -hfrd --hf-repo-draft", Same("--draft-model")),
    flag(
        "--draft --draft-max --draft-min --draft-n",
        Tip("it adapts the number of draft tokens to how many are accepted"),
    ),
    flag(
        "--lora --lora-scaled",
        Tip("--adapter DIR takes a LoRA folder from PEFT or mlx-lm, though not a GGUF adapter"),
    ),
    flag("-ngl --gpu-layers --n-gpu-layers", ByValue(gpu_layers)),
    flag(
        "-ngld --gpu-layers-draft --n-gpu-layers-draft",
        ByValue(|_| Effect::None("a draft model runs where the model does")),
    ),
    flag("-ot --override-tensor -cmoe --cpu-moe -ncmoe --n-cpu-moe -nkvo --no-kv-offload", Tip(NO_OFFLOAD)),
    flag("-mg --main-gpu -sm --split-mode -ts --tensor-split", Tip(ONE_GPU)),
    flag("-dev --device", Tip("use --backend cpu, cuda, rocm, metal or vulkan")),
    flag("-ctk -ctv --cache-type-k --cache-type-v --kv-cache-dtype", ByValue(cache_type)),
    flag("-fa --flash-attn", NeedlessSwitch("celer chooses its attention kernels itself")),
    flag(
        "-b --batch-size -ub --ubatch-size --max-num-batched-tokens",
        ByValue(|_| Effect::None(SIZES_STEPS)),
    ),
    flag("-tb --threads-batch", ByValue(|_| Effect::None("--threads is for both prompts and replies"))),
    flag("--mlock --no-mmap --no-warmup", NeedlessSwitch("celer has one way to load weights")),
    flag(
        "--jinja -cb --cont-batching --metrics --no-display-prompt --no-context-shift --simple-io",
        Needless,
    ),
    flag_of("run chat", "-cnv --conversation -i --interactive -if --interactive-first", Needless),
    flag_of(
        "generate",
        "-cnv --conversation -i --interactive -if --interactive-first",
        Tip("use `celer chat`"),
    ),
    flag_of("run generate", "-st --single-turn", Needless),
    flag("-no-cnv --no-conversation", Same("--raw")),
    flag("-mli --multiline-input", Tip(r#"in a chat, put several lines between """ and """"#)),
    flag(
        "--embedding --embeddings --rerank --reranking --pooling",
        Tip(
            "a model's files say whether it embeds or reranks, and --task embed or --task rerank overrides them",
        ),
    ),
    flag("--repeat-last-n", Tip("--repeat-penalty counts the whole prompt and reply")),
    flag(
        "--mirostat --typical --dry-multiplier --xtc-probability --samplers",
        Tip("it samples with --temp, --top-k, --top-p, --min-p and the penalties"),
    ),
    flag(
        "--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale",
        Tip("it takes RoPE's settings from the model's config"),
    ),
    flag("--log-disable --disable-log-requests --disable-log-stats", Tip("set CELER_LOG=error")),
];

const VLLM: &[PeerFlag] = &[
    flag_of("batch", "--output-file", Same("--output")),
    flag("--max-model-len", Same("--ctx-size")),
    flag("--served-model-name", Same("--alias")),
    flag("--max-num-seqs", Same("--parallel")),
    flag("--kv-cache-memory-bytes", Same("--kv-memory")),
    flag("--lora-modules", SameForEach("--adapter")),
    flag("--allowed-origins", Tip("use --allow-origin ORIGIN,...")),
    flag("--revision", Tip("name it with the model, as in owner/name@revision")),
    flag("--download-dir", Tip("set HF_HOME")),
    flag("--dtype", ByValue(dtype)),
    flag("-q --quantization", ByValue(quantization)),
    flag(
        "-tp --tensor-parallel-size -pp --pipeline-parallel-size -dp --data-parallel-size",
        ByValue(gpu_count),
    ),
    flag(
        "--gpu-memory-utilization",
        Tip("it takes what the weights and the KV cache need, and --kv-memory SIZE bounds the cache"),
    ),
    flag("--cpu-offload-gb --swap-space", Tip(NO_OFFLOAD)),
    flag("--speculative-config", Tip("use --draft-model MODEL or --prompt-lookup")),
    flag(
        "--tool-call-parser --reasoning-parser --reasoning-format",
        ByValue(|_| Effect::None("celer learns the syntax from the chat template")),
    ),
    flag("--trust-remote-code", NeedlessSwitch("celer never runs a model's code")),
    flag("--enforce-eager", NeedlessSwitch("celer has no eager mode")),
    flag(
        "--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice --enable-lora",
        Needless,
    ),
];

const OLLAMA: &[PeerFlag] = &[
    flag("--format", ByValue(format)),
    flag_of("run generate chat", "--verbose --nowordwrap", Needless),
    flag("-v --verbose", Tip("set CELER_LOG=debug")),
    flag(
        "--keepalive",
        Tip("a model stays loaded only while its command runs, and `celer serve` keeps models loaded"),
    ),
    flag("--think --hidethinking --reasoning-budget --chat-template-kwargs", Tip(THINKING)),
];

pub(super) fn all() -> impl Iterator<Item = &'static PeerFlag> {
    [LLAMA_CPP, VLLM, OLLAMA].into_iter().flatten()
}

pub(super) fn find(name: &str, command: &str) -> Option<&'static PeerFlag> {
    let has = |list: &str, word: &str| list.split(' ').any(|listed| listed == word);
    all().find(|flag| has(flag.names, name) && flag.commands.is_none_or(|commands| has(commands, command)))
}

/// Whether a value is llama.cpp's way to ask for the default of this long flag.
pub(super) fn asks_for_default(flag: &str, value: &str) -> bool {
    matches!(
        (flag, value),
        ("max-tokens", "-1" | "-2") | ("seed" | "threads" | "parallel", "-1") | ("ctx-size", "0")
    )
}

pub(super) fn command_tip(name: &str) -> Option<&'static str> {
    Some(match name {
        "ps" | "stop" => {
            "a model is loaded only while its command runs, and `celer serve` lists those that it has loaded at /api/ps"
        }
        "create" | "cp" => {
            "celer runs a folder or a GGUF file as it is, and takes a Modelfile's settings as flags, such as --system"
        }
        "push" => "`hf upload` publishes a model's folder",
        "start" | "server" => "use `celer serve`",
        "complete" => "use `celer run MODEL --raw PROMPT`",
        "run-batch" => "use `celer batch MODEL IN.jsonl -o OUT.jsonl`",
        "-m" | "--model" | "-hf" | "-hfr" | "--hf-repo" => {
            "start with one, as in `celer run MODEL` or `celer serve MODEL`"
        }
        _ => return None,
    })
}

fn gpu_layers(count: &str) -> Effect {
    match (count, count.parse::<i32>()) {
        (_, Ok(0)) => Effect::Flag("--backend", "cpu".into()),
        ("all" | "auto", _) | (_, Ok(..0 | 99..)) => Effect::Default,
        (_, Ok(_)) => Effect::None("celer puts every layer on the GPU, if there is one"),
        (_, Err(_)) => {
            Effect::Tip("it takes a number of layers, and celer puts them all on the GPU without it")
        }
    }
}

fn gpu_count(count: &str) -> Effect {
    if count == "1" { Effect::Default } else { Effect::Tip(ONE_GPU) }
}

fn cache_type(name: &str) -> Effect {
    match name {
        "auto" | "f16" | "bf16" => Effect::Default,
        "q8_0" | "int8" => Effect::Flag("--kv-cache", "int8".into()),
        _ => Effect::Tip("its KV cache has 16 bits, or 8 with --kv-cache int8"),
    }
}

fn dtype(name: &str) -> Effect {
    match name {
        "auto" => Effect::Default,
        "half" | "float16" | "bfloat16" => Effect::None("celer chooses the 16-bit type for the device"),
        "float" | "float32" => Effect::Flag("--precision", "f32".into()),
        _ => Effect::Tip("use --precision fast or f32, or --quantize"),
    }
}

fn quantization(name: &str) -> Effect {
    match name {
        "fp8" => Effect::Flag("--quantize", name.into()),
        _ => Effect::Tip(
            "a checkpoint's config says how it is quantized, and --quantize BITS quantizes one as it loads",
        ),
    }
}

fn format(value: &str) -> Effect {
    match value {
        "json" => Effect::Flag("--json-schema", r#"{"type":"object"}"#.into()),
        _ if value.starts_with('{') => Effect::Flag("--json-schema", value.into()),
        _ => Effect::Tip("use --json-schema FILE"),
    }
}
