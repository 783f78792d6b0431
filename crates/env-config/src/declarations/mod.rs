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
        $($(pub(crate) const $name: Variable = Variable {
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
            purpose: "The hub, or a mirror of it.",
            effect: sets!(hub.endpoint, |url| Some(Value::Text(url.clone()))),
        }
        HF_TOKEN: Stable, Load {
            parser: Parser::Secret,
            default: "the `token` file in `HF_HOME`",
            purpose: "Gives access to gated and private models. It is never printed.",
            effect: sets!(hub.token, |token| token.clone().map(Value::Secret)),
        }
        HF_HUB_OFFLINE: Stable, Load {
            parser: Parser::Switch,
            default: "off",
            purpose: "Uses only the models already in the cache, and makes no request.",
            effect: sets!(hub.offline, |on| Some(Value::Switch(*on))),
        }
    }
}
