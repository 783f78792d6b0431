//! Checkpoints as they are published: their config, their safetensors or GGUF files and their weight formats.
//!
//! [`Checkpoint::open`] reads the JSON files, [`Checkpoint::describe`] has the model's family declare its
//! weights, and [`Checkpoint::bind`] gives each one a source. No tensor data is copied until a backend
//! asks for rows.

mod adapter;
mod bind;
mod checkpoint;
mod context;
mod coverage;
mod files;
mod formats;
mod generation;
mod head;
mod json;
mod mix;
mod names;
mod outline;
mod pipeline;
mod quantization;
mod quantize;
mod reorder;
mod resolve;
mod summary;
mod synthetic;
mod text_root;
mod tied;
mod towers;
mod transpose;
mod vision;
mod wrong_file;

pub use bind::BindOptions;
pub use celer_gguf::{Companions, Projector, is_gguf};
pub use checkpoint::Checkpoint;
pub use generation::GenerationConfig;
pub use head::HeadCheckpoint;
pub use outline::Outline;
pub use pipeline::{Answer, Pipeline, Task, Templating, TextSettings};
pub use quantization::{Mode, Quantization};
pub use quantize::check_output_folder;
pub use summary::Summary;
pub use vision::VisionPart;
