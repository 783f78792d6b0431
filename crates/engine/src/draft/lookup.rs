//! Guesses by finding the latest tokens earlier in the sequence.

use std::collections::HashMap;

use anyhow::Result;

use super::Guesser;
use crate::RequestId;
use crate::sequence::Sequence;

/// Shorter matches are mostly chance.
const MATCH: usize = 3;
/// How many of a match's earlier occurrences are compared, and how far back.
const CANDIDATES: usize = 8;
const DEPTH: usize = 32;

#[derive(Default)]
pub(super) struct Lookup(HashMap<RequestId, Index>);

#[derive(Default)]
struct Index {
    /// The position that follows the latest occurrence of each run of tokens.
    latest: HashMap<[u32; MATCH], usize>,
    /// For the run that starts at each position, what `latest` held before it.
    earlier: Vec<Option<usize>>,
}

impl Lookup {
    /// The position after the longest earlier match of the sequence's end, and that match's length.
    fn find(&mut self, sequence: &Sequence) -> Option<(usize, usize)> {
        let (Index { latest, earlier }, tokens) = (self.0.entry(sequence.id).or_default(), &sequence.tokens);
        for end in earlier.len() + MATCH..=tokens.len() {
            earlier.push(latest.insert(*tokens[..end].last_chunk()?, end));
        }
        let ends = std::iter::successors(*earlier.last()?, |&end| earlier[end - MATCH]).take(CANDIDATES);
        let length = |end: usize| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
            pairs.take(DEPTH).take_while(|(a, b)| a == b).count()
        };
        ends.map(|end| (end, length(end))).max_by_key(|&(end, length)| (length, end))
    }
}

impl Guesser for Lookup {
    fn is_promising(&mut self, sequence: &Sequence) -> bool {
        self.find(sequence).is_some()
    }

    fn guess(&mut self, sequence: &Sequence, count: usize, guesses: &mut Vec<u32>) -> Result<()> {
        if let Some((end, length)) = self.find(sequence) {
            // The longer a match has run, the longer it is likely to go on.
            guesses.extend(sequence.tokens[end..].iter().cycle().take(count.min(length + 1 - MATCH)));
        }
        Ok(())
    }

    fn forget(&mut self, id: RequestId) {
        self.0.remove(&id);
    }
}
