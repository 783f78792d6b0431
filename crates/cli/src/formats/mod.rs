//! The files that the command writes and reads again: traces, dumps of logits and benchmark logs.
//!
//! The formats are stable. These types are public so that they can be fuzzed, and may change between releases.

mod csv_file;
mod logits;
pub mod trace;

pub use self::csv_file::CsvFile;
pub use self::logits::Logits;
