//! Every environment variable, declared once, in the manual's order.
//!
//! To add one: declare it here, read it in `Settings::resolve`, and run `cargo xtask verify-env --write`.

use std::sync::LazyLock;

use crate::parser::{Parser, Strict};
use crate::settings::{CpuLevel, LogLevel};
use crate::value::Value;
use crate::variable::{Effect, Group, Read, Stability, Variable};

/// The families of names that celer answers for. Setting an undeclared one earns a warning.
pub const PREFIXES: &[&str] = &["CELER_", "MLXCEL_", "MLX_ROCM_"];

/// Every variable that celer knows, grouped.
pub static VARIABLES: LazyLock<Vec<Variable>> = LazyLock::new(|| [LIST, rocm::LIST].concat());

/// Makes a constant of each declaration, named as the variable is, and the list of them all.
macro_rules! variables {
    ($($group:ident { $($name:ident: $stability:ident, $read:ident { $($field:ident: $value:expr,)* })* })*) => {
        $($(#[allow(non_upper_case_globals, reason = "some variables have lower-case names")]
        pub(crate) const $name: Variable = Variable {
            name: stringify!($name),
            group: Group::$group,
            stability: Stability::$stability,
            read: Read::$read,
            $($field: $value,)*
        };)*)*

        pub(super) const LIST: &[Variable] = &[$($($name,)*)*];
    };
}

pub(crate) mod rocm;

/// The variable is the setting in this field; the closure turns the field back into a value.
macro_rules! sets {
    ($first:ident $(.$rest:ident)*, |$field:ident| $value:expr) => {
        Effect::Sets {
            field: concat!(stringify!($first) $(, ".", stringify!($rest))*),
            in_force: |settings| {
                let $field = &settings.$first$(.$rest)*;
                $value
            },
        }
    };
}

variables! {
    General {
        CELER_LOG: Stable, Start {
            parser: Parser::OneOf(LogLevel::NAMES),
            default: "`info`",
            purpose: "How much is logged to stderr. `warn` hides the `note:` lines.",
            effect: sets!(log, |level| Some(Value::Text(level.name().into()))),
        }
        CELER_CACHE_DIR: Stable, Load {
            parser: Parser::Path,
            default: "`celer/kernels` in `XDG_CACHE_HOME`",
            purpose: "Where compiled GPU kernels are kept. The folder is safe to delete.",
            effect: sets!(kernel_cache, |path| path.clone().map(Value::Path)),
        }
        CELER_API_KEY: Stable, Start {
            parser: Parser::Keys,
            default: "unset",
            purpose: "API keys that `celer serve` accepts, in addition to those of `--api-key`. They are never printed.",
            effect: sets!(api_key, |keys| keys.clone().map(Value::Secret)),
        }
        XDG_CACHE_HOME: Stable, Load {
            parser: Parser::Path,
            default: "`~/.cache`",
            purpose: "The user's cache folder, which holds models and kernels unless they are put elsewhere.",
            effect: Effect::Informs { field: "hub.cache" },
        }
        HOME: Stable, Load {
            parser: Parser::Path,
            default: "the account's home folder",
            purpose: "What `~` means in these defaults and at the start of any path here.",
            effect: Effect::Informs { field: "hub.cache" },
        }
    }
    Fusion {
        MLXCEL_FUSED_ADD_RMSNORM: Stable, Load {
            parser: Parser::Switch,
            default: "on for ROCm, otherwise off",
            purpose: "Runs a residual add and the RMS norm after it as one kernel, `fused_add_rms_norm`.",
            effect: sets!(fused_add_rms_norm, |on| on.map(Value::Switch)),
        }
        MLXCEL_FUSED_ROPE_APPEND: Stable, Load {
            parser: Parser::Switch,
            default: "on for ROCm, otherwise off",
            purpose: "Runs RoPE and the write to the KV cache as one kernel, `fused_rope_qk_append`.",
            effect: sets!(fused_rope_append, |on| on.map(Value::Switch)),
        }
        MLXCEL_FUSED_MOE: Stable, Load {
            parser: Parser::Switch,
            default: "on",
            purpose: "On ROCm, decodes an expert block in two kernels: gate, up and activation, then the down \
                      projection weighted by the router. It may change the last bits.",
            effect: sets!(rocm.fused_moe, |on| Some(Value::Switch(*on))),
        }
        MLXCEL_FUSED_MOE_SGY: Stable, Load {
            parser: Parser::Strict(Strict::Integer { range: (1, 32), unset: Some(2) }),
            default: "2",
            purpose: "Groups of 32 lanes in a block of those two kernels. Every value gives the same bytes.",
            effect: Effect::Informs { field: "rocm.fused_moe_groups" },
        }
        MLXCEL_FUSED_MOE_MAX_DFF: Stable, Load {
            parser: Parser::Strict(Strict::Integer { range: (0, Strict::MAX), unset: Some(8192) }),
            default: "8192",
            purpose: "The widest expert that those two kernels serve.",
            effect: Effect::Informs { field: "rocm.fused_moe_width" },
        }
    }
    Cpu {
        CELER_CPU_LEVEL: Debug, Load {
            parser: Parser::OneOf(CpuLevel::NAMES),
            default: "the best that the processor has",
            purpose: "The highest SIMD level that CPU kernels may use.",
            effect: sets!(cpu_level, |level| level.map(|level| Value::Text(level.name().into()))),
        }
    }
    Cuda {
        CELER_CUDA_ARCH: Debug, Load {
            parser: Parser::OneOf(&["native", "sm_80"]),
            default: "`native`",
            purpose: "`sm_80` makes a newer GPU use only the kernels that an A100 has.",
            effect: sets!(cuda.portable, |on| Some(Value::Text(if *on { "sm_80" } else { "native" }.into()))),
        }
        CELER_NVRTC_DIR: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "The folder that holds NVRTC, the run-time compiler. It is tried before those below.",
            effect: Effect::Informs { field: "cuda.nvrtc_dirs" },
        }
        CUDA_HOME: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "A CUDA toolkit, whose `lib64` and `lib` are searched for NVRTC.",
            effect: Effect::Informs { field: "cuda.nvrtc_dirs" },
        }
        CUDA_PATH: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "The same as `CUDA_HOME`, and searched after it.",
            effect: Effect::Informs { field: "cuda.nvrtc_dirs" },
        }
        CONDA_PREFIX: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "The active conda environment, whose `lib` and pip packages are searched for NVRTC and HIP.",
            effect: Effect::Informs { field: "cuda.nvrtc_dirs" },
        }
        VIRTUAL_ENV: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "The active Python environment, whose pip packages are searched for NVRTC.",
            effect: Effect::Informs { field: "cuda.nvrtc_dirs" },
        }
        PYTHONUSERBASE: Stable, Load {
            parser: Parser::Path,
            default: "`~/.local`",
            purpose: "Where `pip install --user` puts packages, which are searched for NVRTC.",
            effect: Effect::Informs { field: "cuda.nvrtc_dirs" },
        }
    }
    Hub {
        HF_HOME: Stable, Load {
            parser: Parser::Path,
            default: "`huggingface` in `XDG_CACHE_HOME`",
            purpose: "The folder that Hugging Face's tools share, with the model cache and the saved `token` file.",
            effect: sets!(hub.home, |path| path.clone().map(Value::Path)),
        }
        HF_HUB_CACHE: Stable, Load {
            parser: Parser::Path,
            default: "`hub` in `HF_HOME`",
            purpose: "Where downloaded models are kept.",
            effect: sets!(hub.cache, |path| path.clone().map(Value::Path)),
        }
        HUGGINGFACE_HUB_CACHE: Stable, Load {
            parser: Parser::Path,
            default: "unset",
            purpose: "The older name of `HF_HUB_CACHE`, which outranks it.",
            effect: Effect::Informs { field: "hub.cache" },
        }
        HF_ENDPOINT: Stable, Load {
            parser: Parser::Url,
            default: "`https://huggingface.co`",
            purpose: "The hub, or a mirror of it. A user name and password in it are never printed.",
            effect: sets!(hub.endpoint, |url| Some(Value::Url(url.clone()))),
        }
        HF_TOKEN: Stable, Load {
            parser: Parser::Secret,
            default: "the token in `HF_TOKEN_PATH`",
            purpose: "Gives access to gated and private models. It is never printed.",
            effect: sets!(hub.token, |token| token.clone().map(Value::Secret)),
        }
        HUGGING_FACE_HUB_TOKEN: Stable, Load {
            parser: Parser::Secret,
            default: "unset",
            purpose: "The older name of `HF_TOKEN`, which outranks it.",
            effect: Effect::Informs { field: "hub.token" },
        }
        HF_TOKEN_PATH: Stable, Load {
            parser: Parser::Path,
            default: "`token` in `HF_HOME`",
            purpose: "The file where `hf auth login` saves its token. One from a browser login is refreshed \
                      when it has less than a day left.",
            effect: sets!(hub.token_path, |path| path.clone().map(Value::Path)),
        }
        HF_HUB_DISABLE_IMPLICIT_TOKEN: Stable, Load {
            parser: Parser::Switch,
            default: "off",
            purpose: "Sends no token to the hub, from a variable or from a file.",
            effect: sets!(hub.anonymous, |on| Some(Value::Switch(*on))),
        }
        HF_HUB_DISABLE_SHARED_BLOBS: Stable, Load {
            parser: Parser::Switch,
            default: "off",
            purpose: "Downloads a file even if another repository in the cache shares it.",
            effect: sets!(hub.reuse_shared_blobs, |reuse| Some(Value::Switch(!reuse))),
        }
        HF_HUB_OFFLINE: Stable, Load {
            parser: Parser::Switch,
            default: "off",
            purpose: "Uses only the models already in the cache, and makes no request.",
            effect: sets!(hub.offline, |on| Some(Value::Switch(*on))),
        }
    }
    Proxy {
        HTTPS_PROXY: Stable, Load {
            parser: Parser::Proxy,
            default: "`ALL_PROXY`, or else `HTTP_PROXY`",
            purpose: "The proxy for a hub with an `https://` address. No proxy's password is ever printed.",
            effect: Effect::Informs { field: "hub.proxy" },
        }
        https_proxy: Stable, Load {
            parser: Parser::Proxy,
            default: "unset",
            purpose: "The same as `HTTPS_PROXY`, which it outranks.",
            effect: Effect::Informs { field: "hub.proxy" },
        }
        HTTP_PROXY: Stable, Load {
            parser: Parser::Proxy,
            default: "`ALL_PROXY`",
            purpose: "The proxy for a hub with an `http://` address.",
            effect: Effect::Informs { field: "hub.proxy" },
        }
        http_proxy: Stable, Load {
            parser: Parser::Proxy,
            default: "unset",
            purpose: "The same as `HTTP_PROXY`, which it outranks.",
            effect: Effect::Informs { field: "hub.proxy" },
        }
        ALL_PROXY: Stable, Load {
            parser: Parser::Proxy,
            default: "unset",
            purpose: "The proxy for any hub. A SOCKS5 proxy looks up host names itself.",
            effect: Effect::Informs { field: "hub.proxy" },
        }
        all_proxy: Stable, Load {
            parser: Parser::Proxy,
            default: "unset",
            purpose: "The same as `ALL_PROXY`, which it outranks.",
            effect: Effect::Informs { field: "hub.proxy" },
        }
        NO_PROXY: Stable, Load {
            parser: Parser::Hosts,
            default: "unset",
            purpose: "Hosts that are reached directly, each with its subdomains.",
            effect: Effect::Informs { field: "hub.no_proxy" },
        }
        no_proxy: Stable, Load {
            parser: Parser::Hosts,
            default: "unset",
            purpose: "The same as `NO_PROXY`, which it outranks.",
            effect: Effect::Informs { field: "hub.no_proxy" },
        }
    }
}
