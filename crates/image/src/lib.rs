//! Turns a picture's file into the tiles that a vision tower reads.
//!
//! ```text
//!   file ─► header ─► size ─► the family's layout ─► text for the prompt
//!     │                              │
//!     └─► decode ─► turn upright ─► resize ─► cut ─► tiles
//! ```
//!
//! The first line is quick, and is where every limit is checked. The second runs only for a picture that the
//! [`ImageReader`] has not kept from an earlier request.

mod cache;
mod decode;
mod file;
pub mod limits;
pub mod part;
mod reader;
mod resize;
mod tiles;

pub use file::Image;
pub use reader::{ImageReader, LaidOut};
