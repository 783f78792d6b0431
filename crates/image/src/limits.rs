//! What a picture, and all the pictures of one request, may be. `docs/limits.md` lists these.

pub const FILE_BYTES: usize = 40 << 20;
pub const PIXELS: u64 = 80_000_000;
pub const SIDE_PIXELS: u32 = 100_000;
pub const PICTURES: usize = 500;
/// A small file can hold a large picture, so this bounds the time that decoding a request takes.
pub const TOTAL_PIXELS: u64 = 2_000_000_000;
