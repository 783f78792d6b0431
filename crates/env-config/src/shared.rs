//! The variables that belong to no one backend, in the manual's order.
//!
//! To add one, declare it here, read it in `Settings::resolve`, and run `cargo xtask verify-env --write`.

use crate::level::{CpuLevel, LogLevel};
use crate::parser::Parser;
use crate::variable::{Effect, Section};
use crate::variables;

/// Setting a name that starts with one of these, and that is not declared, earns a warning.
pub(crate) const PREFIXES: &[&str] = &["CELER_", "MLXCEL_"];

variables! {
    Section::GENERAL => {
        CELER_LOG: Stable, Start {
            parser: Parser::OneOf { words: LogLevel::NAMES, unset: Some("info") },
            default: "`info`",
            purpose: "How much is logged to stderr. `warn` hides the `note:` lines.",
            effect: Effect::Sets("log"),
        }
        CELER_CACHE_DIR: Stable, Load {
            parser: Parser::Path,
            default: "`celer/kernels` in `XDG_CACHE_HOME`",
            purpose: "Where compiled GPU kernels are kept. The folder is safe to delete.",
            effect: Effect::Sets("kernel_cache"),
        }
        CELER_API_KEY: Stable, Start {
            parser: Parser::Keys,
            default: "unset",
            purpose: "API keys that `celer serve` accepts, in addition to those of `--api-key`. They are never printed.",
            effect: Effect::Sets("api_key"),
        }
        XDG_CACHE_HOME: Stable, Load {
            parser: Parser::Path,
            default: "`~/.cache`",
            purpose: "The user's cache folder, which holds models and kernels unless they are put elsewhere.",
            effect: Effect::Sets("hub.cache"),
        }
        HOME: Stable, Load {
            parser: Parser::Path,
            default: "the account's home folder",
            purpose: "What `~` means in these defaults and at the start of any path here.",
            effect: Effect::Sets("hub.cache"),
        }
    }
    Section::FUSION => {
        MLXCEL_FUSED_ADD_RMSNORM: Stable, Load {
            parser: Parser::Switch { unset: None },
            default: "on for ROCm, otherwise off",
            purpose: "Runs a residual add and the RMS norm after it as one kernel, `fused_add_rms_norm`.",
            effect: Effect::Sets("fused_add_rms_norm"),
        }
        MLXCEL_FUSED_ROPE_APPEND: Stable, Load {
            parser: Parser::Switch { unset: None },
            default: "on for ROCm, otherwise off",
            purpose: "Runs RoPE and the write to the KV cache as one kernel, `fused_rope_qk_append`.",
            effect: Effect::Sets("fused_rope_append"),
        }
    }
    Section::CPU => {
        CELER_CPU_LEVEL: Debug, Load {
            parser: Parser::OneOf { words: CpuLevel::NAMES, unset: None },
            default: "the best that the processor has",
            purpose: "The highest SIMD level that CPU kernels may use.",
            effect: Effect::Sets("cpu_level"),
        }
        CELER_CPU_FP8_INPUTS: Debug, Load {
            parser: Parser::Switch { unset: Some(false) },
            default: "off",
            purpose: "Rounds the activations of an FP8 model as a GPU with FP8 tensor cores does, to measure what that costs in quality.",
            effect: Effect::Sets("cpu_fp8_inputs"),
        }
    }
    Section::HUB => {
        HF_HOME: Stable, Load {
            parser: Parser::Path,
            default: "`huggingface` in `XDG_CACHE_HOME`",
            purpose: "The folder that Hugging Face's tools share, with the model cache and the saved `token` file.",
            effect: Effect::Sets("hub.home"),
        }
        HF_HUB_CACHE: Stable, Load {
            parser: Parser::Path,
            default: "`hub` in `HF_HOME`",
            purpose: "Where downloaded models are kept.",
            effect: Effect::Sets("hub.cache"),
        }
        HUGGINGFACE_HUB_CACHE: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "The older name of `HF_HUB_CACHE`, which outranks it.",
            effect: Effect::Sets("hub.cache"),
        }
        HF_ENDPOINT: Stable, Load {
            parser: Parser::Url,
            default: "`https://huggingface.co`",
            purpose: "The hub, or a mirror of it. A user name and password in it are never printed.",
            effect: Effect::Sets("hub.endpoint"),
        }
        HF_TOKEN: Stable, Load {
            parser: Parser::Secret,
            default: "the token in `HF_TOKEN_PATH`",
            purpose: "Gives access to gated and private models. It is never printed.",
            effect: Effect::Sets("hub.token"),
        }
        HUGGING_FACE_HUB_TOKEN: Stable, Load {
            parser: Parser::Secret,
            default: "unset",
            purpose: "The older name of `HF_TOKEN`, which outranks it.",
            effect: Effect::Sets("hub.token"),
        }
        HF_TOKEN_PATH: Stable, Load {
            parser: Parser::Path,
            default: "`token` in `HF_HOME`",
            purpose: "The file where `hf auth login` saves its token. One from a browser login is refreshed \
                      when it has less than a day left.",
            effect: Effect::Sets("hub.token_path"),
        }
        HF_HUB_DISABLE_IMPLICIT_TOKEN: Stable, Load {
            parser: Parser::Switch { unset: Some(false) },
            default: "off",
            purpose: "Sends no token to the hub, from a variable or from a file.",
            effect: Effect::Sets("hub.anonymous"),
        }
        HF_HUB_DISABLE_SHARED_BLOBS: Stable, Load {
            parser: Parser::Switch { unset: Some(false) },
            default: "off",
            purpose: "Downloads a file even if another repository in the cache shares it.",
            effect: Effect::Sets("hub.reuse_shared_blobs"),
        }
        HF_HUB_OFFLINE: Stable, Load {
            parser: Parser::Switch { unset: Some(false) },
            default: "off",
            purpose: "Uses only the models already in the cache, and makes no request.",
            effect: Effect::Sets("hub.offline"),
        }
    }
    Section::OLLAMA => {
        OLLAMA_MODELS: Stable, Load {
            parser: Parser::Path,
            default: "`~/.ollama/models`",
            purpose: "Ollama's store, in which `ollama:NAME` is looked up. It is only ever read.",
            effect: Effect::Sets("hub.ollama"),
        }
    }
    Section::PROXY => {
        HTTPS_PROXY: Stable, Load {
            parser: Parser::Proxy,
            default: "`ALL_PROXY`, or else `HTTP_PROXY`",
            purpose: "The proxy for a hub with an `https://` address. No proxy's password is ever printed.",
            effect: Effect::Sets("hub.proxy"),
        }
        https_proxy: Stable, Load {
            parser: Parser::Proxy,
            default: "unset",
            purpose: "The same as `HTTPS_PROXY`, which it outranks.",
            effect: Effect::Sets("hub.proxy"),
        }
        HTTP_PROXY: Stable, Load {
            parser: Parser::Proxy,
            default: "`ALL_PROXY`",
            purpose: "The proxy for a hub with an `http://` address.",
            effect: Effect::Sets("hub.proxy"),
        }
        http_proxy: Stable, Load {
            parser: Parser::Proxy,
            default: "unset",
            purpose: "The same as `HTTP_PROXY`, which it outranks.",
            effect: Effect::Sets("hub.proxy"),
        }
        ALL_PROXY: Stable, Load {
            parser: Parser::Proxy,
            default: "unset",
            purpose: "The proxy for any hub. A SOCKS5 proxy looks up host names itself.",
            effect: Effect::Sets("hub.proxy"),
        }
        all_proxy: Stable, Load {
            parser: Parser::Proxy,
            default: "unset",
            purpose: "The same as `ALL_PROXY`, which it outranks.",
            effect: Effect::Sets("hub.proxy"),
        }
        NO_PROXY: Stable, Load {
            parser: Parser::Hosts,
            default: "unset",
            purpose: "Hosts that are reached directly, each with its subdomains.",
            effect: Effect::Sets("hub.no_proxy"),
        }
        no_proxy: Stable, Load {
            parser: Parser::Hosts,
            default: "unset",
            purpose: "The same as `NO_PROXY`, which it outranks.",
            effect: Effect::Sets("hub.no_proxy"),
        }
    }
}
