//! Stop strings, matched on text so that token boundaries do not matter.

use crate::scan::{Scan, scan};

/// Passes text through up to the first stop string, holding back any tail that could begin one.
#[derive(Clone, Debug, Default)]
pub struct StopStrings {
    stops: Vec<String>,
    held: String,
    matched: Option<usize>,
}

impl StopStrings {
    /// Empty strings are ignored.
    pub fn new(stops: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let stops = stops.into_iter().map(Into::into).filter(|stop| !stop.is_empty()).collect();
        Self { stops, ..Self::default() }
    }

    /// Takes more text and returns what can be shown. After a match, that is nothing.
    pub fn push(&mut self, text: &str) -> String {
        if self.matched.is_some() {
            return String::new();
        }
        self.held.push_str(text);
        match scan(&self.held, &self.stops) {
            Scan::Found { at, marker } => {
                self.matched = Some(marker);
                self.held.truncate(at);
                self.finish()
            }
            Scan::Clear(end) => self.held.drain(..end).collect(),
        }
    }

    /// The stop string that ended the text, once one has.
    pub fn matched(&self) -> Option<&str> {
        self.matched.map(|index| self.stops[index].as_str())
    }

    /// Releases the held tail, for when generation ends before a match.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
