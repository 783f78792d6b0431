//! Finds markers in text that arrives in pieces.

/// What a search found.
pub enum Scan {
    /// The marker with this index starts at this offset.
    Found { at: usize, marker: usize },
    /// No marker starts before this offset, whatever comes next.
    Clear(usize),
}

/// Finds the marker that is complete first (the longest, on a tie). Choosing by where a marker ends
/// makes the answer the same however the text was cut into pieces.
pub fn scan(text: &str, markers: &[impl AsRef<str>]) -> Scan {
    let markers = || markers.iter().map(AsRef::as_ref);
    // A stretch that grows, so that a marker near the start is found without reading all that follows.
    let mut reach = 256;
    loop {
        let start = &text[..text.floor_char_boundary(reach)];
        let matches = markers().enumerate().filter_map(|(index, marker)| {
            let at = start.find(marker)?;
            Some((at + marker.len(), at, index))
        });
        match matches.min() {
            Some((_, at, marker)) => return Scan::Found { at, marker },
            None if reach >= text.len() => break,
            None => reach *= 4,
        }
    }
    let longest = markers().map(str::len).max().unwrap_or(0);
    let begins_marker =
        |at: &usize| text.get(*at..).is_some_and(|tail| markers().any(|m| m.starts_with(tail)));
    Scan::Clear((text.len().saturating_sub(longest)..text.len()).find(begins_marker).unwrap_or(text.len()))
}
