//! Decides which tokens of which sequences make up the next step.
//!
//! Each running sequence gets at least a row in every step, and prompts share what is left. When memory runs out,
//! a young sequence gives up its state and queues again, so the oldest always makes progress.

mod admission;
mod rows;

use std::collections::VecDeque;

use anyhow::Result;
use celer_core::{Batch, Limits, Output, Program, Span, Token, Want};

use crate::memory::Memory;
use crate::sequence::Sequence;
use crate::{DRAFT_ROWS, Drafter, RequestId, Stats};

/// What the engine must remember of a submitted step.
#[derive(Default)]
pub(crate) struct Step {
    /// The sequences that have outputs, in order, with the number of guesses that each adds to its one.
    pub(crate) owners: Vec<(RequestId, usize)>,
    pub(crate) guesses: Vec<u32>,
    /// The host must see its results before it plans the next step.
    pub(crate) blocking: bool,
}

pub(crate) struct Scheduler {
    pub(crate) limits: Limits,
    pub(crate) memory: Memory,
    /// Both queues are sorted by id.
    pub(crate) running: VecDeque<Sequence>,
    pub(crate) waiting: VecDeque<Sequence>,
    pub(crate) hold_replies: bool,
    pub(crate) drafter: Option<Drafter>,
    pub(crate) vocab: usize,
    pub(crate) totals: Stats,
    pub(crate) batch: Batch,
    /// The turns in the queue that have been given out.
    turns: u64,
    /// Spans of earlier batches, kept for their tables' allocations.
    spare_spans: Vec<Span>,
}

impl Scheduler {
    pub(crate) fn new(limits: Limits, memory: Memory, vocab: usize) -> Self {
        let (running, waiting, totals, batch, spare_spans) = Default::default();
        Self {
            limits,
            memory,
            running,
            waiting,
            hold_replies: false,
            drafter: None,
            vocab,
            totals,
            batch,
            turns: 0,
            spare_spans,
        }
    }

    /// A sequence, and the memory that it leases from.
    pub(crate) fn find(&mut self, id: RequestId) -> Option<(&mut Sequence, &mut Memory)> {
        let sequence = [&mut self.running, &mut self.waiting].into_iter().find_map(|queue| {
            let index = queue.binary_search_by_key(&id, |sequence| sequence.id).ok()?;
            queue.get_mut(index)
        })?;
        Some((sequence, &mut self.memory))
    }

    /// Takes a sequence out of its queue and frees its state.
    pub(crate) fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        let mut sequence = [&mut self.running, &mut self.waiting]
            .into_iter()
            .find_map(|queue| queue.remove(queue.binary_search_by_key(&id, |sequence| sequence.id).ok()?))?;
        self.memory.release(&mut sequence.lease, &sequence.tokens);
        self.drafter.iter_mut().for_each(|drafter| drafter.0.forget(id));
        Some(sequence)
    }

    /// Fills `self.batch` and `step`, and says whether there is anything to run.
    pub(crate) fn plan(&mut self, program: &dyn Program, step: &mut Step) -> Result<bool> {
        self.spare_spans.append(&mut self.batch.spans);
        self.batch.tokens.clear();
        self.batch.outputs.clear();
        step.owners.clear();
        step.guesses.clear();
        step.blocking = false;

        self.settle();
        self.admit_early();
        let (rows, preemptions) = (self.row_budget(), self.totals.preemptions);
        let mut shares = self.share_rows(rows);
        let (mut index, mut set_aside) = (0, shares.iter().sum::<usize>());
        while index < self.running.len() {
            // Rows that earlier sequences left unused go to this one.
            let free = rows - self.batch.tokens.len() - (set_aside - shares[index]);
            if self.place(index, free, program, step)? {
                set_aside -= shares[index];
                index += 1;
            } else {
                let preempted = self.least_entitled(index);
                self.preempt(preempted);
                set_aside -= shares.remove(preempted);
            }
        }
        while self.totals.preemptions == preemptions
            && self.batch.tokens.len() < rows
            && self.batch.outputs.len() < self.limits.outputs
        {
            let Some(index) = self.admit_next() else { break };
            self.place(index, rows - self.batch.tokens.len(), program, step)?;
        }
        if self.batch.tokens.is_empty() {
            return Ok(false);
        }
        self.batch.copies.clear();
        self.batch.copies.append(&mut self.memory.copies);
        Ok(true)
    }

    fn settle(&mut self) {
        for index in (0..self.running.len()).rev() {
            let sequence = &mut self.running[index];
            self.memory.settle(&mut sequence.lease, &sequence.tokens);
            // State from the short side of the model's limit is of no use on the long side.
            if sequence.lease.long != self.memory.is_long(sequence.len()) && sequence.len() < sequence.limit {
                self.requeue(index);
            }
        }
    }

    /// Adds up to `rows` tokens of a running sequence to the batch. False means that memory is short.
    fn place(&mut self, index: usize, rows: usize, program: &dyn Program, step: &mut Step) -> Result<bool> {
        let sequence = &mut self.running[index];
        let (start, length) = (sequence.lease.fed, sequence.len());
        if length == sequence.limit || self.hold_replies && sequence.is_replying() {
            return Ok(true);
        }
        let count = self.memory.reserve(&mut sequence.lease, rows.min(length - start));
        if count == 0 {
            return Ok(false);
        }
        let first_guess = step.guesses.len();
        if start + 1 == length && sequence.is_replying() {
            self.draft(index, rows - 1, step)?;
        }
        let (sequence, batch, guesses) =
            (&mut self.running[index], &mut self.batch, &step.guesses[first_guess..]);
        let first_row = batch.tokens.len();
        let token = |at| sequence.tokens.get(at).map_or(Token::Chosen(sequence.output), |&id| Token::Id(id));
        batch.tokens.extend((start..start + count).map(token).chain(guesses.iter().map(|&id| Token::Id(id))));
        let mut span = self.spare_spans.pop().unwrap_or_default();
        sequence.lease.feed(first_row..batch.tokens.len(), &mut span);
        batch.spans.push(span);
        if start + count < length {
            return Ok(true);
        }

        let sampler = &sequence.sampler;
        // The mask after a guess is not known yet.
        let on_host = sampler.needs_logits() || sampler.is_constrained() && !guesses.is_empty();
        let on_device = !on_host && program.can_sample(&sampler.sampling(length));
        // A reply's first token is not kept waiting behind another step.
        step.blocking |= !on_device || sampler.is_constrained() || !sequence.is_replying();
        step.owners.push((sequence.id, guesses.len()));
        sequence.output = batch.outputs.len();
        sequence.awaited += 1;
        batch.outputs.extend((0..=guesses.len()).map(|offset| Output {
            row: first_row + count - 1 + offset,
            want: if on_device { Want::Token(sampler.sampling(length + offset)) } else { Want::Logits },
        }));
        Ok(true)
    }

    /// The most guesses for each sequence. Under load the spare rows are gone, and with them the gain.
    fn draft_rows(&self) -> usize {
        // Those that wait may yet join this step.
        let sharers = (self.running.len() + self.waiting.len()).min(self.limits.spans);
        self.drafter.as_ref().map_or(0, |_| (DRAFT_ROWS.min(self.limits.outputs) / sharers).saturating_sub(1))
    }

    /// Appends up to `rows` guesses for a sequence that has one token to feed, and reserves room for them.
    fn draft(&mut self, index: usize, rows: usize, step: &mut Step) -> Result<()> {
        let share = self.draft_rows();
        let Some(Drafter(guesser)) = &mut self.drafter else { return Ok(()) };
        let sequence = &mut self.running[index];
        let length = sequence.len();
        let mut count = sequence.record.next_length().min(share).min(rows).min(sequence.limit - length - 1);
        if self.memory.is_long(length + count) != sequence.lease.long {
            count = 0;
        }
        if count == 0 || !guesser.is_promising(sequence) {
            return Ok(());
        }
        // Guessing needs the last token, so the pipeline stops now for the sake of the next step.
        step.blocking = true;
        if sequence.awaited > 0 {
            return Ok(());
        }
        let first = step.guesses.len();
        guesser.guess(sequence, count, &mut step.guesses)?;
        let known = step.guesses[first..].iter().take_while(|&&guess| (guess as usize) < self.vocab).count();
        let fitting = self.memory.reserve(&mut sequence.lease, 1 + known) - 1;
        let can_rewind = fitting > 0 && self.memory.save(&mut sequence.lease);
        step.guesses.truncate(if can_rewind { first + fitting } else { first });
        Ok(())
    }
}

fn insert(queue: &mut VecDeque<Sequence>, sequence: Sequence) -> usize {
    let index = queue.partition_point(|other| other.id < sequence.id);
    queue.insert(index, sequence);
    index
}
