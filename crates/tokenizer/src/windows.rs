//! Encodes a long text a window at a time, since the library takes some 300 bytes of memory for each byte of text.
//!
//! Tokens near a window's edges may be wrong. So windows overlap, and are joined at a seam in the middle of the
//! overlap, once both are seen to give the same tokens around it.
//!
//! ```text
//! one window   ...──────────────┬──────────┤
//! the next           ├──────────┴──────────────...
//!                    │← MARGIN →│← MARGIN →│
//!                              seam
//! ```

use anyhow::{Result, bail};
use tokenizers::Encoding;

/// The text between two seams. A text of this size is encoded whole.
pub(crate) const WINDOW_BYTES: usize = 32 << 10;
/// A window grows up to this while no seam is found, or while it would end inside white space.
const MAX_WINDOW_BYTES: usize = 256 << 10;
const MARGIN: usize = 1024;
/// The windows must agree on the tokens that start this near their seam.
const AGREEMENT: usize = 256;
/// In a long run of one letter or of digits, tokens fall by the distance from its start. So several starts are tried.
const STARTS: usize = 8;
pub(crate) const LIBRARY_BYTES_PER_BYTE: usize = 320;

#[derive(Clone, Copy, PartialEq)]
struct Token {
    id: u32,
    /// In the whole text.
    start: usize,
}

struct Window {
    start: usize,
    end: usize,
    tokens: Vec<Token>,
}

impl Window {
    fn between(&self, from: usize, to: usize) -> impl Iterator<Item = Token> {
        self.tokens.iter().copied().filter(move |token| (from..to).contains(&token.start))
    }
}

struct Encoder<'a, F> {
    text: &'a str,
    encode_window: F,
}

/// The ids of `text`, from a function that encodes a part of it and gives offsets in bytes.
pub(crate) fn encode(text: &str, encode_window: impl Fn(&str) -> Result<Encoding>) -> Result<Vec<u32>> {
    let encoder = Encoder { text, encode_window };
    let mut ids = Vec::new();
    let mut done = 0;
    let mut window = encoder.window(0, WINDOW_BYTES)?;
    while window.end < text.len() {
        let seam = window.end - MARGIN;
        if let Some(next) = encoder.successor(&window, seam)? {
            celer_allowance::spend(window.tokens.len() * size_of::<u32>())?;
            ids.extend(window.between(done, seam).map(|token| token.id));
            window = next;
            done = seam;
        } else if window.end - window.start <= MAX_WINDOW_BYTES / 2 {
            window = encoder.window(window.start, 2 * (window.end - window.start))?;
        } else {
            bail!(
                "the text has a word of over {} bytes, too long to tokenize; break it up",
                MAX_WINDOW_BYTES / 2
            );
        }
    }
    ids.extend(window.between(done, usize::MAX).map(|token| token.id));
    Ok(ids)
}

impl<F: Fn(&str) -> Result<Encoding>> Encoder<'_, F> {
    fn window(&self, start: usize, length: usize) -> Result<Window> {
        let least = self.text.floor_char_boundary(start + length);
        let most = self.text.floor_char_boundary(start + MAX_WINDOW_BYTES);
        // How white space is split depends on how it ends, however far on that is.
        let end = most - self.text[least..most].trim_start().len();
        celer_allowance::afford((end - start) * LIBRARY_BYTES_PER_BYTE)?;
        let encoding = (self.encode_window)(&self.text[start..end])?;
        let placed = encoding.get_ids().iter().zip(encoding.get_offsets());
        let tokens = placed.map(|(&id, &(offset, _))| Token { id, start: start + offset }).collect();
        Ok(Window { start, end, tokens })
    }

    /// A window that takes over from this one at the seam.
    fn successor(&self, window: &Window, seam: usize) -> Result<Option<Window>> {
        let from = seam - AGREEMENT;
        let to = seam + AGREEMENT;
        let boundary = window.between(seam - MARGIN, from).next().map_or(seam - MARGIN, |token| token.start);
        let boundary = self.text.floor_char_boundary(boundary);
        let earlier = self.text[..boundary].char_indices().rev().map(|(start, _)| start);
        for start in [boundary].into_iter().chain(earlier).take(STARTS) {
            let next = self.window(start, WINDOW_BYTES)?;
            if next.between(from, to).eq(window.between(from, to)) {
                return Ok(Some(next));
            }
        }
        Ok(None)
    }
}
