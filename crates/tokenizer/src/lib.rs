//! Text to token ids and back, whole or as a stream.
//!
//! ```no_run
//! use celer_tokenizer::{Detokenizer, StopStrings, Tokenizer};
//!
//! # fn generate(_: &[u32]) -> Vec<u32> { Vec::new() }
//! # fn main() -> anyhow::Result<()> {
//! let tokenizer = Tokenizer::load("model")?;
//! let prompt = tokenizer.encode_with_specials("The sky is blue because")?;
//!
//! let mut text = Detokenizer::new(&tokenizer);
//! let mut stops = StopStrings::new(["\n\n"]);
//! for id in generate(&prompt) {
//!     print!("{}", stops.push(&text.push(id)));
//! }
//! println!("{}{}", stops.push(&text.finish()), stops.finish());
//! # Ok(())
//! # }
//! ```

mod added;
mod config;
pub mod files;
mod format;
mod frame;
pub mod gguf;
mod guard;
mod marked;
mod proto;
mod recipe;
pub mod scan;
mod sentencepiece;
mod stop;
mod stream;
pub mod tekken;
mod tokenizer;
mod vocabulary;
mod windows;
mod word_piece;

pub use config::TokenizerConfig;
pub use frame::Frame;
pub use guard::{Controls, Guard};
pub use stop::StopStrings;
pub use stream::Detokenizer;
pub use tokenizer::Tokenizer;
