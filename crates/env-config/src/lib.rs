//! Declares, parses and describes every environment variable; the only reader of the environment.
//!
//! The rest of the workspace takes [`Settings`] as an argument, so no test has to change the
//! process's environment:
//!
//! ```
//! use celer_env_config::Settings;
//!
//! let settings = Settings::from_pairs([("MLXCEL_FUSED_ROPE_APPEND", "off")]);
//! assert_eq!(settings.fused_rope_append, Some(false));
//! assert_eq!(settings.fused_add_rms_norm, None);
//! ```
//!
//! A backend's own settings are a type that it registers; see [`BackendSettings`].

mod backends;
mod describe;
mod environment;
mod hub;
mod level;
mod markdown;
mod parser;
mod registry;
mod secret;
mod serve;
mod settings;
mod shared;
mod strict;
mod url;
mod value;
mod values;
mod variable;

pub use backends::{cuda, rocm};
pub use describe::{Description, Entry};
pub use environment::Environment;
pub use hub::Hub;
pub use inventory;
pub use level::{CpuLevel, LogLevel};
pub use parser::Parser;
pub use registry::{BackendSettings, PREFIXES, Prefix, Registration, VARIABLES};
pub use secret::Secret;
pub use serve::FlagSetting;
pub use settings::Settings;
pub use strict::Strict;
pub use url::Url;
pub use value::Value;
pub use values::Values;
pub use variable::{Effect, Read, Section, Stability, Variable};
