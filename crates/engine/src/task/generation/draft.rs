//! One reply's draft, from when it is proposed until it has been checked.

use std::sync::Arc;

use celer_core::Token;

use crate::draft::Acceptance;
use crate::runner::Runner;
use crate::sampling::split_mix;
use crate::sequence::Sequence;

pub(super) struct Draft {
    /// They follow the sequence's last token. The host learns a head's only while they are being checked.
    pub(super) tokens: Vec<Token>,
    /// A constraint's mask after a draft token is not known until that token has been accepted. In running text and in
    /// strings it seldom changes, so a device draws after every draft token with this one, the mask before them all.
    pub(super) assumed_mask: Option<Option<Arc<[u32]>>>,
    pub(super) acceptance: Acceptance,
    /// For benchmarks: the chance with which any draft token is taken to be right.
    pub(super) imposed_acceptance: Option<f32>,
}

impl Draft {
    pub(super) fn new(acceptance: Acceptance) -> Self {
        Self { tokens: Vec::new(), assumed_mask: None, acceptance, imposed_acceptance: None }
    }

    /// Finds memory for the tokens, and drops those that can't be checked.
    pub(super) fn reserve(&mut self, sequence: &mut Sequence, runner: &mut Runner) {
        // A draft model may have a few more tokens than this model.
        let is_known = |token: &&Token| !matches!(token, Token::Id(id) if *id as usize >= runner.vocab());
        let known = self.tokens.iter().take_while(is_known).count();
        self.tokens.truncate(runner.reserve_draft(&mut sequence.lease, known));
    }

    /// The ids of the tokens. Those that the device chose are right only once their steps have been collected.
    pub(super) fn ids(&self, runner: &Runner) -> Vec<u32> {
        self.tokens.iter().map(|&token| runner.steps.id_of(token)).collect()
    }

    pub(super) fn is_on_device(&self) -> bool {
        self.tokens.iter().any(|token| matches!(token, Token::Chosen(_)))
    }

    /// Whether the sequence's newest token is the one that was drafted.
    pub(super) fn is_right(&self, drafted: u32, sequence: &Sequence) -> bool {
        let Some(rate) = self.imposed_acceptance else { return sequence.tokens.last() == Some(&drafted) };
        let random = split_mix(split_mix(sequence.id.number) ^ sequence.tokens.len() as u64);
        (random as f32) < rate * u64::MAX as f32
    }

    pub(super) fn clear(&mut self) {
        self.tokens.clear();
        self.assumed_mask = None;
    }
}
