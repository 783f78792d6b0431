//! The settings that the rest of the workspace acts on, and how variables resolve to them.

use std::ffi::OsStr;
use std::path::PathBuf;

use crate::environment::Environment;
use crate::hub::Hub;
use crate::level::{CpuLevel, LogLevel};
use crate::registry::{BackendSettings, Backends};
use crate::secret::Secret;
use crate::serve::{self, FlagSetting};
use crate::shared as var;
use crate::values::Values;

/// Everything that the environment can set. The default is what an empty environment gives.
#[derive(Clone, Debug, PartialEq, Eq)]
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
    /// The CPU rounds inputs as a GPU with FP8 tensor cores does.
    pub cpu_fp8_inputs: bool,
    /// What a leading `~` in a path stands for.
    pub home: Option<PathBuf>,
    pub hub: Hub,
    pub log: LogLevel,
    /// The server's API keys, separated by commas, as they were given. The server checks them.
    pub api_key: Option<Secret>,
    /// The flags of `celer serve` that variables give.
    pub serve_flags: Vec<FlagSetting>,
    backends: Backends,
}

impl Default for Settings {
    fn default() -> Self {
        Self::resolve(&Values::default())
    }
}

impl Settings {
    /// Reads the process's environment. A bad value is reported on stderr, once a process.
    pub fn from_env() -> Self {
        Self::resolve(Environment::current().values())
    }

    /// The settings of an environment that holds only these names and values.
    pub fn from_pairs(pairs: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>) -> Self {
        Self::resolve(Environment::from_pairs(pairs).values())
    }

    /// One backend's own settings.
    ///
    /// # Panics
    /// If the type was never registered, as [`BackendSettings`] describes.
    pub fn backend<T: BackendSettings>(&self) -> &T {
        self.backends.get()
    }

    /// The same as [`Settings::backend`], for changing them.
    pub fn backend_mut<T: BackendSettings>(&mut self) -> &mut T {
        self.backends.get_mut()
    }

    /// Every backend's [`BackendSettings::benchmark_entries`].
    pub fn benchmark_entries(&self) -> Vec<String> {
        self.backends.benchmark_entries()
    }

    pub(crate) fn resolve(values: &Values) -> Self {
        Self {
            fused_add_rms_norm: values.switch(&var::MLXCEL_FUSED_ADD_RMSNORM),
            fused_rope_append: values.switch(&var::MLXCEL_FUSED_ROPE_APPEND),
            kernel_cache: values.path(&var::CELER_CACHE_DIR).or(in_user_cache(values, "celer/kernels")),
            cpu_level: values.text(&var::CELER_CPU_LEVEL).and_then(CpuLevel::named),
            cpu_fp8_inputs: values.is_on(&var::CELER_CPU_FP8_INPUTS),
            home: values.path(&var::HOME),
            hub: Hub::resolve(values, in_user_cache(values, "huggingface")),
            log: values.text(&var::CELER_LOG).and_then(LogLevel::named).unwrap_or_default(),
            api_key: values.secret(&var::CELER_API_KEY),
            serve_flags: serve::resolve(values),
            backends: Backends::resolve(values),
        }
    }
}

/// A folder in the user's cache folder, if that or the home folder is known.
fn in_user_cache(values: &Values, folder: &str) -> Option<PathBuf> {
    let user_cache = match values.path(&var::XDG_CACHE_HOME) {
        Some(path) => path,
        None => values.path(&var::HOME)?.join(".cache"),
    };
    Some(user_cache.join(folder))
}
