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

mod declarations;
mod describe;
mod environment;
mod hub;
mod nvrtc;
mod parser;
mod rocm;
mod settings;
mod strict;
mod url;
mod value;
mod variable;

pub use declarations::{PREFIXES, VARIABLES};
pub use describe::{Description, Entry};
pub use environment::Environment;
pub use hub::Hub;
pub use rocm::Rocm;
pub use settings::{CpuLevel, Cuda, LogLevel, Settings};
pub use url::Url;
pub use value::{Secret, Value};
pub use variable::{Group, Read, Stability, Variable};
