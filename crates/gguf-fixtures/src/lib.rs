//! The reference GGUF files, and a writer with which to change them. It is for tests only, and panics on any failure.

mod cases;
mod file;
mod tensor;

pub use self::cases::{cases, stored, unpack};
pub use self::file::GgufFile;
pub use self::tensor::Tensor;
