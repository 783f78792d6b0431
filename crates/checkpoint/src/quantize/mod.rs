//! Quantizing, either while a model loads or into a copy on disk.

mod companions;
mod encode;
mod file_names;
mod mlx_config;
mod older_keys;
mod partial;
mod shard;
mod write;

pub(crate) use self::encode::{lazily, push_scale};
pub use self::partial::check_output_folder;
pub(crate) use self::write::narrowed;
