//! Stop strings, matched on text so that token boundaries do not matter.

use std::ops::Range;

use crate::scan::{Scan, scan};

/// Passes text through up to the first stop string, holding back any tail that could begin one.
#[derive(Clone, Debug, Default)]
pub struct StopStrings {
    stops: Vec<String>,
    held: String,
    /// The parts of `held` that spell special tokens, which are matched but not shown.
    hidden: Vec<Range<usize>>,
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
            Scan::Clear(end) => self.release(end),
        }
    }

    /// Takes a special token that the text leaves out. It counts only for the stop strings that spell it.
    pub fn push_hidden(&mut self, spelling: &str) -> String {
        if self.matched.is_some() || !self.stops.iter().any(|stop| stop.contains(spelling)) {
            return String::new();
        }
        self.hidden.push(self.held.len()..self.held.len() + spelling.len());
        self.push(spelling)
    }

    fn release(&mut self, end: usize) -> String {
        let is_shown = |at: &usize| !self.hidden.iter().any(|range| range.contains(at));
        let shown = self.held[..end].char_indices().filter(|(at, _)| is_shown(at)).map(|(_, c)| c).collect();
        self.held.drain(..end);
        self.hidden.retain_mut(|range| {
            *range = range.start.saturating_sub(end)..range.end.saturating_sub(end);
            range.end > 0
        });
        shown
    }

    /// The stop string that ended the text, once one has.
    pub fn matched(&self) -> Option<&str> {
        self.matched.map(|index| self.stops[index].as_str())
    }

    /// Releases the held tail, for when generation ends before a match.
    pub fn finish(&mut self) -> String {
        self.release(self.held.len())
    }
}
