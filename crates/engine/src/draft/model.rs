//! Drafts with a smaller model, which follows each sequence in a runner of its own.
//!
//! All the sequences share the draft model's steps. The first step catches up with their tokens and draws the
//! first draft token of each. Every further step draws one more for each.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use celer_core::{Sampling, StepResult, Token, Want};

use super::proposer::{DraftRequest, Proposer};
use crate::event::RequestId;
use crate::runner::{Lease, Runner};
use crate::sampling::{all_finite, draw};

pub(super) struct DraftModel {
    runner: Runner,
    followers: HashMap<RequestId, Follower>,
    /// The sequences that the draft model has given up on, because it lacks the room for them or one of their
    /// tokens.
    abandoned: HashSet<RequestId>,
    /// Working space for draws on the host.
    scratch: Vec<f32>,
}

/// The draft model's state for one sequence.
struct Follower {
    lease: Lease,
    /// The sequence's length when it last asked for a draft.
    length: usize,
    /// The draft that it got.
    draft: Vec<u32>,
}

/// One sequence while its draft is being made.
struct Drafting<'a, 'b> {
    request: &'a mut DraftRequest<'b>,
    follower: Follower,
}

/// A token that the step being built will draw.
struct PendingDraw {
    /// The index of its sequence among those that are drafting.
    owner: usize,
    sampling: Sampling,
}

impl Proposer for DraftModel {
    fn is_promising(&mut self, id: RequestId, _: &[u32]) -> bool {
        !self.abandoned.contains(&id)
    }

    fn propose(&mut self, requests: &mut [DraftRequest]) -> Result<()> {
        let mut sequences = Vec::new();
        for request in requests {
            if let Some(follower) = self.follow(request) {
                sequences.push(Drafting { request, follower });
            }
        }

        let mut draws = self.feed_backlogs(&mut sequences);
        while self.runner.batch_rows() > 0 {
            let extended = self.run_step(&draws, &mut sequences)?;
            draws = self.feed_draft_tokens(&extended, &mut sequences);
        }

        for Drafting { request, follower } in sequences {
            request.draft.extend(follower.draft.iter().copied().map(Token::Id));
            self.followers.insert(request.id, follower);
        }
        Ok(())
    }

    fn forget(&mut self, id: RequestId) {
        self.abandoned.remove(&id);
        if let Some(mut follower) = self.followers.remove(&id) {
            self.runner.release(&mut follower.lease, &[]);
        }
    }
}

impl DraftModel {
    pub(super) fn new(runner: Runner) -> Self {
        Self { runner, followers: HashMap::new(), abandoned: HashSet::new(), scratch: Vec::new() }
    }

    /// Takes out a sequence's follower, holding only state that the sequence's tokens have borne out. Returns
    /// `None` if the draft model can't follow the sequence any further.
    fn follow(&mut self, request: &DraftRequest) -> Option<Follower> {
        let tokens = request.tokens;
        let mut follower = match self.followers.remove(&request.id) {
            Some(follower) if self.runner.is_valid_at(&follower.lease, tokens.len()) => follower,
            Some(mut outgrown) => {
                self.runner.release(&mut outgrown.lease, tokens);
                self.start_following(request)?
            }
            None => self.start_following(request)?,
        };
        self.rewind_rejected(&mut follower, tokens);

        let backlog = &tokens[follower.lease.computed()..];
        let has_unknown_token = backlog.iter().any(|&token| token as usize >= self.runner.vocab());
        if has_unknown_token || tokens.len() + request.max_tokens > self.runner.limits().context {
            self.abandon(request.id, &mut follower.lease);
            return None;
        }
        Some(follower)
    }

    fn start_following(&mut self, request: &DraftRequest) -> Option<Follower> {
        let mut lease = self.runner.new_lease(None, None, 0);
        if !self.runner.admit(&mut lease, request.tokens) {
            self.abandon(request.id, &mut lease);
            return None;
        }
        Some(Follower { lease, length: 0, draft: Vec::new() })
    }

    fn abandon(&mut self, id: RequestId, lease: &mut Lease) {
        self.runner.release(lease, &[]);
        self.abandoned.insert(id);
    }

    /// Takes back the part of the last draft that the model did not accept.
    fn rewind_rejected(&mut self, follower: &mut Follower, tokens: &[u32]) {
        let pairs = follower.draft.iter().zip(&tokens[follower.length..]);
        let accepted = pairs.take_while(|(drafted, real)| drafted == real).count();
        // The last token is always fed, because the next draw needs its logits.
        self.runner.rewind(&mut follower.lease, (follower.length + accepted).min(tokens.len() - 1));
        self.runner.commit(&mut follower.lease, tokens);
        follower.length = tokens.len();
        follower.draft.clear();
    }

    /// Builds the first step, which feeds each sequence's unseen tokens and draws after those that reach
    /// their end.
    ///
    /// Every reply waits for this step, so there is only one, and a long prompt takes several calls to catch
    /// up with. The shortest backlogs go first, so that it does not hold up the drafts of the others
    /// meanwhile.
    fn feed_backlogs(&mut self, sequences: &mut [Drafting]) -> Vec<PendingDraw> {
        sequences.sort_by_key(|sequence| sequence.request.tokens.len() - sequence.follower.lease.computed());
        let mut draws = Vec::new();
        for (owner, sequence) in sequences.iter_mut().enumerate().take(self.runner.max_sequences()) {
            let free_rows = self.runner.limits().rows - self.runner.batch_rows();
            if free_rows == 0 {
                break;
            }
            let Drafting { request, follower } = sequence;
            let backlog = &request.tokens[follower.lease.computed()..];
            let chunk = self.runner.reserve(&mut follower.lease, backlog.len().min(free_rows));
            if chunk == 0 {
                self.abandon(request.id, &mut follower.lease);
                continue;
            }
            let rows = self.runner.feed(&mut follower.lease, backlog[..chunk].iter().copied().map(Token::Id));
            if chunk == backlog.len() {
                let sampling = request.sampler.draft_sampling(request.tokens.len());
                self.add_draw(rows.end - 1, &sampling);
                draws.push(PendingDraw { owner, sampling });
            }
        }
        draws
    }

    /// Builds a later step, which feeds the newest draft token of each `extended` sequence that wants
    /// another.
    fn feed_draft_tokens(&mut self, extended: &[usize], sequences: &mut [Drafting]) -> Vec<PendingDraw> {
        let mut draws = Vec::new();
        for &owner in extended {
            let Drafting { request, follower: Follower { lease, draft, .. } } = &mut sequences[owner];
            if draft.len() == request.max_tokens {
                continue;
            }
            if self.runner.reserve(lease, 1) == 0 || !self.runner.prepare_rewind(lease) {
                continue;
            }
            let rows = self.runner.feed(lease, draft.last().copied().map(Token::Id).into_iter());
            // With the noise that the model will use, the two models mostly draw alike. The mask is not known
            // yet.
            let sampling = Sampling { mask: None, ..request.sampler.draft_sampling(lease.computed()) };
            self.add_draw(rows.start, &sampling);
            draws.push(PendingDraw { owner, sampling });
        }
        draws
    }

    fn add_draw(&mut self, row: usize, sampling: &Sampling) {
        let want = if self.runner.can_sample(std::slice::from_ref(sampling)) {
            Want::Token(sampling.clone())
        } else {
            Want::Logits
        };
        self.runner.add_output(row, want);
    }

    /// Runs the step that has been built, and returns the indexes of the sequences whose drafts it has
    /// extended.
    fn run_step(&mut self, draws: &[PendingDraw], sequences: &mut [Drafting]) -> Result<Vec<usize>> {
        self.runner.submit()?;
        let mut extended = Vec::new();
        for (pending, result) in draws.iter().zip(self.runner.collect()?) {
            let token = match result {
                StepResult::Logits(mut logits) if all_finite(&logits) => {
                    draw(&mut logits, &pending.sampling, &mut self.scratch)
                }
                // A draft model that fails to give a token costs only the draft.
                other => other.token(),
            };
            if let Some(token) = token {
                sequences[pending.owner].follower.draft.push(token);
                extended.push(pending.owner);
            }
        }
        Ok(extended)
    }
}
