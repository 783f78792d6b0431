//! The settings that the rest of the workspace acts on, and how variables resolve to them.

use std::ffi::OsStr;
use std::path::PathBuf;

use crate::declarations as var;
use crate::environment::Environment;
use crate::hub::Hub;
use crate::nvrtc;
use crate::rocm::Rocm;
use crate::value::Secret;

/// Everything that the environment can set. The default is what an empty environment gives.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// `None` leaves the choice to the backend.
    pub fused_add_rms_norm: Option<bool>,
    /// `None` leaves the choice to the backend.
    pub fused_rope_append: Option<bool>,
    /// Where compiled kernels are kept. With `None` they are kept in memory only.
    pub kernel_cache: Option<PathBuf>,
    /// The highest SIMD level to use. `None` is the best that the processor has.
    pub cpu_level: Option<CpuLevel>,
    pub cuda: Cuda,
    pub rocm: Rocm,
    pub hub: Hub,
    pub log: LogLevel,
    /// The server's API keys, separated by commas, as they were given. The server checks them.
    pub api_key: Option<Secret>,
}

/// Settings of the CUDA backend.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cuda {
    /// Folders to look for NVRTC in, best first.
    pub nvrtc_dirs: Vec<PathBuf>,
    /// Use only the kernels that sm_80 has.
    pub portable: bool,
}

impl Settings {
    /// Reads the process's environment. A bad value is reported on stderr, once a process.
    pub fn from_env() -> Self {
        Self::resolve(&Environment::current())
    }

    /// The settings of an environment that holds only these names and values.
    pub fn from_pairs(pairs: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>) -> Self {
        Self::resolve(&Environment::from_pairs(pairs))
    }

    pub(crate) fn resolve(env: &Environment) -> Self {
        let user_cache =
            env.path(&var::XDG_CACHE_HOME).or_else(|| Some(env.path(&var::HOME)?.join(".cache")));
        let in_user_cache = |folder| Some(user_cache.as_ref()?.join(folder));
        Self {
            fused_add_rms_norm: env.switch(&var::MLXCEL_FUSED_ADD_RMSNORM),
            fused_rope_append: env.switch(&var::MLXCEL_FUSED_ROPE_APPEND),
            kernel_cache: env.path(&var::CELER_CACHE_DIR).or_else(|| in_user_cache("celer/kernels")),
            cpu_level: env.text(&var::CELER_CPU_LEVEL).and_then(CpuLevel::named),
            cuda: Cuda {
                nvrtc_dirs: nvrtc::search_path(env),
                portable: env.text(&var::CELER_CUDA_ARCH) == Some("sm_80"),
            },
            rocm: Rocm::resolve(env),
            hub: Hub::resolve(env, in_user_cache("huggingface")),
            log: env.text(&var::CELER_LOG).and_then(LogLevel::named).unwrap_or_default(),
            api_key: env.secret(&var::CELER_API_KEY),
        }
    }
}

/// Declares an enum together with the word that selects each variant.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$variant_meta])* $variant,)* }

        impl $name {
            pub(crate) const NAMES: &[&str] = &[$($word),*];

            /// The word that selects it.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $word,)* }
            }

            fn named(word: &str) -> Option<Self> {
                match word { $($word => Some(Self::$variant),)* _ => None }
            }
        }
    };
}

words! {
    /// A set of SIMD instructions.
    CpuLevel {
        Portable = "portable",
        Avx2 = "avx2",
        Avx512 = "avx512",
        Neon = "neon",
    }
}

words! {
    /// How much is logged. The names are those that `tracing`'s `LevelFilter` parses.
    #[derive(Default, PartialOrd, Ord)]
    LogLevel {
        Off = "off",
        Error = "error",
        Warn = "warn",
        #[default]
        Info = "info",
        Debug = "debug",
        Trace = "trace",
    }
}
