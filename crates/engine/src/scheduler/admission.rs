//! Decides which waiting sequence starts next, so that no caller can hold the others up.
//!
//! Sequences start in order of arrival, with two exceptions. A much shorter prompt overtakes a long one. And the
//! sequences of a group count as one caller's: they take turns with the others, and give up a place to a caller
//! who has fewer.

use std::collections::HashMap;

use celer_core::BLOCK_TOKENS;

use super::{Scheduler, insert};
use crate::sequence::Sequence;

/// A prompt overtakes one that has over this many times as much left to read.
const OVERTAKING_RATIO: usize = 2;

/// How many sequences each group has running.
struct Groups(HashMap<u64, usize>);

impl Groups {
    fn running_beside(&self, sequence: &Sequence) -> usize {
        sequence.group.and_then(|group| self.0.get(&group)).copied().unwrap_or(0)
    }
}

impl Scheduler {
    /// Queues a new sequence.
    pub(crate) fn enqueue(&mut self, mut sequence: Sequence) {
        sequence.turn = self.next_turn();
        self.wait(sequence);
    }

    /// Takes a running sequence's state away. It keeps its turn, so it soon starts again.
    pub(super) fn requeue(&mut self, index: usize) {
        if let Some(sequence) = self.remove(self.running[index].id) {
            self.wait(sequence);
        }
    }

    pub(super) fn preempt(&mut self, index: usize) {
        self.requeue(index);
        self.totals.preemptions += 1;
    }

    fn wait(&mut self, mut sequence: Sequence) {
        sequence.cached = self.memory.cached_tokens(&mut sequence.lease, &sequence.tokens);
        sequence.patience = sequence.uncached();
        insert(&mut self.waiting, sequence);
    }

    fn next_turn(&mut self) -> u64 {
        self.turns += 1;
        self.turns
    }

    /// Before rows are shared out: starts the sequences that should not have to wait for rows to be left over.
    pub(super) fn admit_early(&mut self) {
        // None of these starts again in this step, so two can't take each other's place for ever.
        let mut displaced = Vec::new();
        while let Some(index) = self.crowded_out().or_else(|| self.overtaker())
            && !displaced.contains(&self.waiting[index].id)
        {
            let (length, passed) = (self.waiting[index].uncached(), self.next_in_turn());
            let passed = passed.filter(|&other| other != index).map(|other| self.waiting[other].id);
            if let Some(started) = self.start(index) {
                // Older sequences are placed first, and would take the blocks that were freed for it.
                self.memory.reserve(&mut self.running[started].lease, length.min(BLOCK_TOKENS));
                if let Some((passed, _)) = passed.and_then(|id| self.find(id)) {
                    passed.patience = passed.patience.saturating_sub(length);
                }
            } else if let Some(crowder) = self.crowder(index) {
                displaced.push(self.running[crowder].id);
                self.preempt(crowder);
            } else {
                return;
            }
        }
    }

    /// Starts the sequence whose turn it is, if there is room, and gives its index among the running ones.
    pub(super) fn admit_next(&mut self) -> Option<usize> {
        self.start(self.next_in_turn()?)
    }

    /// Of the running sequences from `first` on, the one to give up its state: the youngest of the largest group.
    pub(super) fn least_entitled(&self, first: usize) -> usize {
        let groups = self.groups();
        let size = |&index: &usize| groups.running_beside(&self.running[index]).max(1);
        (first..self.running.len()).max_by_key(size).unwrap_or(first)
    }

    fn groups(&self) -> Groups {
        let mut counts = HashMap::new();
        for group in self.running.iter().filter_map(|sequence| sequence.group) {
            *counts.entry(group).or_default() += 1;
        }
        Groups(counts)
    }

    /// The waiting sequences with their indexes, less those whose prompt a running one is about to put in the
    /// cache. Requests with one prompt often arrive together, and it need be read only once.
    fn candidates(&self) -> impl Iterator<Item = (usize, &Sequence)> {
        let suppliers = Vec::from_iter(self.running.iter().filter(|running| running.lease.will_publish()));
        let is_supplied =
            move |next: &Sequence| suppliers.iter().any(|supplier| supplier.lease.will_supply(&next.lease));
        self.waiting.iter().enumerate().filter(move |(_, next)| !is_supplied(next))
    }

    fn next_in_turn(&self) -> Option<usize> {
        self.waiting.front()?;
        let groups = self.groups();
        self.candidates()
            .min_by_key(|(_, next)| (groups.running_beside(next), next.turn))
            .map(|(index, _)| index)
    }

    /// A prompt that is much shorter than one that is being read, or than the one whose turn it is.
    fn overtaker(&self) -> Option<usize> {
        let (in_turn, groups) = (&self.waiting[self.next_in_turn()?], self.groups());
        let longest = self.running.iter().map(Sequence::unfed).fold(in_turn.patience, usize::max);
        let is_short = |next: &Sequence| next.uncached() * OVERTAKING_RATIO < longest;
        let has_no_more = |next: &Sequence| groups.running_beside(next) <= groups.running_beside(in_turn);
        let eligible = self.candidates().filter(|(_, next)| is_short(next) && has_no_more(next));
        let (index, next) = eligible.min_by_key(|(_, next)| next.uncached())?;
        self.has_rows_for(next).then_some(index)
    }

    /// The sequence whose turn it is, if a group holds more than its share of the places.
    fn crowded_out(&self) -> Option<usize> {
        self.next_in_turn()
            .filter(|&index| self.crowder(index).is_some() && self.has_rows_for(&self.waiting[index]))
    }

    /// A running sequence that owes its place to this waiting one. The other way round would then not hold.
    fn crowder(&self, waiting: usize) -> Option<usize> {
        let (groups, index) = (self.groups(), self.least_entitled(0));
        let theirs = groups.running_beside(self.running.get(index)?);
        let next = &self.waiting[waiting];
        (next.awaited == 0 && theirs > groups.running_beside(next) + 1).then_some(index)
    }

    /// Whether the prompts that would be read before this one leave it any of a step.
    fn has_rows_for(&self, next: &Sequence) -> bool {
        let prompts = self.running.iter().map(Sequence::unfed).filter(|&unfed| unfed > 1);
        let ahead = prompts.filter(|&unfed| unfed <= next.uncached() * OVERTAKING_RATIO);
        ahead.sum::<usize>() < self.limits.rows
    }

    /// Moves a waiting sequence to the running ones if there is room, and gives its index there.
    fn start(&mut self, index: usize) -> Option<usize> {
        let places = self.limits.spans.min(self.limits.outputs).min(self.limits.rows);
        let next = &mut self.waiting[index];
        if self.running.len() >= places
            || next.awaited > 0
            || !self.memory.admit(&mut next.lease, &next.tokens)
        {
            return None;
        }
        let mut next = self.waiting.remove(index)?;
        if !std::mem::replace(&mut next.started, true) {
            next.usage.cached_tokens = next.lease.fed;
            self.totals.prompt_tokens += next.tokens.len() as u64;
            self.totals.cached_tokens += next.lease.fed as u64;
        }
        if next.group.is_some() {
            // The group has had its turn, so the rest of it goes to the back.
            let turn = self.next_turn();
            self.waiting
                .iter_mut()
                .filter(|other| other.group == next.group)
                .for_each(|other| other.turn = turn);
        }
        Some(insert(&mut self.running, next))
    }
}
