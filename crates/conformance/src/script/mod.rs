//! The steps that a case runs, and which of their rows must be bit-identical.

mod pictures;

use celer_core::{BLOCK_TOKENS, Batch, KernelChoice, Limits, Module, Output, Span, StateCopy, Token, Want};

use crate::Level;
use crate::builder::{POISON, TOKENS};
use crate::random::Random;

/// Which steps a case runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Steps {
    /// Many sizes, several sequences at once, and forks.
    Varied,
    /// A few steps that end at this many tokens, over blocks that repeat.
    Far(usize),
    /// Decoding and short drafts across block boundaries, early and late in a sequence, alone and in a crowd.
    Decoding,
    /// As `Varied`, in blocks and slots that a failed request has filled with NaN.
    Stale,
    /// A long prompt, a short one beside a sequence that is decoding, and a token far into the context.
    Prompts,
    /// One step of several hundred rows, which ends partway through a tile of any size.
    LongPrompt,
    /// Long chunks of two prompts, whose keys together pass 8,192 and 16,384, alone and beside a sequence that is decoding.
    FarPrompts,
    /// The first tokens of a sequence, one at a time.
    OneRow,
    /// Steps of a few rows, in one sequence and in several.
    FewRows,
    /// One prompt and its reply in steps of many sizes and mixtures, whose kernels that size does not decide.
    Deterministic,
    /// Whole texts of many lengths, alone and packed together, as an encoder reads them.
    Texts,
    /// The same, with kernels that a step's size does not decide.
    DeterministicTexts,
    /// Prompts with pictures of several sizes, which the tower encodes first if there is one.
    Pictures,
}

/// All that decides a row's results, to the bit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    /// Sequences of one text have the same tokens.
    text: u64,
    position: usize,
    /// The steps so far that were too large for the device to promise batch invariance, each with the sequence fed.
    large_steps: Vec<(usize, usize)>,
}

#[derive(Clone)]
struct Sequence {
    next: Identity,
    blocks: Vec<u32>,
    slot: u32,
    /// Where the state after each of its next draft tokens goes.
    draft_slots: Vec<u32>,
}

/// One output of one of a script's steps.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) step: usize,
    pub(crate) output: usize,
}

pub(crate) struct Script {
    pub(crate) batches: Vec<Batch>,
    /// One for each output of each batch.
    pub(crate) identities: Vec<Vec<Identity>>,
    windows: Vec<Option<usize>>,
    recurrent: bool,
    adapters: usize,
    invariant_rows: usize,
    /// That of the steps that are added next.
    kernel_choice: KernelChoice,
    sequences: Vec<Sequence>,
    /// Block numbers that are still free, in no order.
    free: Vec<u32>,
    copies: Vec<StateCopy>,
}

impl Script {
    const BLOCKS: u32 = 40;
    const SLOTS: u32 = 24;

    /// `invariant_rows` is the largest step whose rows must be bit-identical to what they are alone.
    pub(crate) fn new(steps: Steps, module: &Module, level: Level, invariant_rows: usize) -> Self {
        let states = &module.states;
        let mut script = Self {
            batches: Vec::new(),
            identities: Vec::new(),
            windows: states.pools.iter().map(|pool| pool.window).collect(),
            recurrent: !states.recurrent.is_empty(),
            adapters: module.adapters,
            invariant_rows,
            kernel_choice: KernelChoice::BySize,
            sequences: Vec::new(),
            free: (0..Self::BLOCKS).map(|block| (block * 17 + 5) % Self::BLOCKS).collect(),
            copies: Vec::new(),
        };
        match steps {
            Steps::Varied => script.varied(level),
            Steps::Far(end) => script.far(end, level),
            Steps::Decoding => script.decoding(level),
            Steps::Prompts => script.prompts(),
            Steps::LongPrompt => script.long_prompt(),
            Steps::FarPrompts => script.far_prompts(),
            Steps::OneRow => script.one_row(),
            Steps::FewRows => script.few_rows(),
            Steps::Deterministic => script.deterministic(level),
            Steps::Texts => script.texts(level),
            Steps::DeterministicTexts => {
                script.kernel_choice = KernelChoice::Prefill;
                script.texts(level);
            }
            Steps::Pictures => script.pictures(module),
            Steps::Stale => {
                script.poison();
                script.varied(level);
            }
        }
        script
    }

    pub(crate) fn limits(&self) -> Limits {
        let most = |size: fn(&Batch) -> usize| self.batches.iter().map(size).max().unwrap_or(1);
        Limits {
            rows: most(|batch| batch.tokens.len()),
            outputs: most(|batch| batch.outputs.len()),
            spans: most(|batch| batch.spans.len()),
            context: most(|batch| batch.rows().map(|(_, position)| position + 1).max().unwrap_or(1)),
            blocks: vec![Self::BLOCKS as usize; self.windows.len()],
            slots: Self::SLOTS as usize,
        }
    }

    /// Whether it needs a [deterministic](celer_core::Plan::deterministic) plan.
    pub(crate) fn is_deterministic(&self) -> bool {
        self.batches.iter().any(|batch| batch.kernel_choice != KernelChoice::BySize)
    }

    /// One text cut in four ways, then sequences of all ages side by side.
    fn varied(&mut self, level: Level) {
        let (small, medium, large): (&[usize], &[usize], _) = match level {
            Level::Quick => (&[1, 2, 3, 8], &[9, 24], 67),
            Level::Full => (&[1, 2, 3, 4, 5, 6, 7, 8], &[9, 17, 33, 65, 130], 301),
        };
        let [rising, falling, chunked, whole] = [0; 4].map(|text| self.start(text));
        small.iter().for_each(|&rows| self.step(&[(rising, rows)]));
        small.iter().rev().for_each(|&rows| self.step(&[(falling, rows)]));
        medium.iter().for_each(|&rows| self.step(&[(chunked, rows)]));
        self.step(&[(whole, large)]);

        let [other, twin] = [self.start(1), self.fork(whole)];
        self.step(&[(chunked, 3), (rising, 1), (other, 1), (whole, 2)]);
        self.step(&[(twin, 1)]);
        self.step(&[(falling, 1), (twin, 1)]);
        let last = self.start(2);
        self.step(&[(whole, 1), (last, 19), (other, 2), (chunked, 1), (twin, 10)]);
        if level == Level::Full {
            let young = self.fork(other);
            let mut everyone = vec![rising, falling, chunked, whole, other, twin, last, young];
            self.step(&everyone.iter().map(|&sequence| (sequence, 1)).collect::<Vec<_>>());
            everyone.extend([self.start(3), self.fork(last)]);
            self.step(&everyone.iter().map(|&sequence| (sequence, 1)).collect::<Vec<_>>());
        }
        self.step_wanting(&[(last, 5)], &[]);
        self.step_wanting(&[(last, 11), (other, 1)], &[11, 3, 10]);
        if self.recurrent {
            self.drafts(rising, other);
        }
    }

    /// Checks draft tokens, alone and beside a prompt, and goes on from the state before each of them and after the last.
    fn drafts(&mut self, sequence: usize, neighbour: usize) {
        const DRAFT_TOKENS: usize = 3;
        for accepted in 0..=DRAFT_TOKENS {
            let Sequence { next, slot, draft_slots, .. } = &mut self.sequences[sequence];
            // No sequence starts in a low slot.
            draft_slots.extend((1..).filter(|spare| spare != slot).take(DRAFT_TOKENS));
            let slots = [&[*slot], &draft_slots[..]].concat();
            let own_rows = 1 + accepted % 2;
            let position = next.position + own_rows + accepted;

            let parts = [(sequence, own_rows + DRAFT_TOKENS), (neighbour, 10)];
            self.step(if accepted == 2 { &parts } else { &parts[..1] });
            self.sequences[sequence].next.position = position;
            self.sequences[sequence].slot = slots[accepted];
        }
        self.step(&[(sequence, 2)]);
    }

    fn far(&mut self, end: usize, level: Level) {
        let (seed, rows) = (self.seed(), if level == Level::Quick { 9 } else { 33 });
        self.jump(seed, end - rows - 2);
        let first = self.fork(seed);
        self.step_wanting(&[(first, rows)], &[0, rows - 1]);
        let second = self.fork(first);
        self.step(&[(first, 2)]);
        self.step(&[(second, 1)]);
        self.step(&[(second, 1)]);
    }

    fn decoding(&mut self, level: Level) {
        let boundaries: &[usize] = if level == Level::Quick { &[256] } else { &[128, 608, 4992] };
        let (seed, mut crowd) = (self.seed(), Vec::new());
        for boundary in boundaries {
            self.jump(seed, boundary - 2);
            for cuts in [&[8][..], &[1, 1, 1, 4], &[3, 5]] {
                let sequence = self.fork(seed);
                cuts.iter().for_each(|&rows| self.step(&[(sequence, rows)]));
                crowd.push((sequence, 1));
            }
        }
        self.step(&crowd[..3]);
        crowd.extend((crowd.len() as u64..20).map(|text| (self.start(text), 1)));
        self.step(&crowd);
        crowd[1].1 = 41;
        self.step(&crowd[..5]);
    }

    fn prompts(&mut self) {
        /// Whole blocks, and more than the 128 rows at which backends turn to their kernels for long prompts.
        const LONG: usize = 5 * BLOCK_TOKENS;
        let [long, short] = [0, 1].map(|text| self.start(text));
        self.step_wanting(&[(long, LONG)], &Vec::from_iter((0..LONG).step_by(3)));
        let decoding = self.fork(long);
        self.step(&[(short, 19), (decoding, 1)]);
        self.jump(long, 1000);
        let far = self.fork(long);
        self.step(&[(far, 1)]);
    }

    fn long_prompt(&mut self) {
        const ROWS: usize = 451;
        let sequence = self.start(0);
        self.step_wanting(&[(sequence, ROWS)], &Vec::from_iter((0..ROWS).step_by(3)));
    }

    fn far_prompts(&mut self) {
        let seed = self.seed();
        self.jump(seed, 7800);
        let [fresh, far, decoding] = [self.start(1), self.fork(seed), self.fork(seed)];
        self.step_wanting(&[(fresh, 140), (far, 390)], &Vec::from_iter((0..530).step_by(23)));
        self.jump(seed, 16_300);
        let farther = self.fork(seed);
        self.step_wanting(&[(decoding, 1), (farther, 270)], &Vec::from_iter((0..271).step_by(27)));
    }

    fn one_row(&mut self) {
        let sequence = self.start(0);
        (0..4).for_each(|_| self.step(&[(sequence, 1)]));
    }

    fn few_rows(&mut self) {
        let first = self.start(0);
        self.step(&[(first, 5)]);
        let [twin, other] = [self.fork(first), self.start(1)];
        self.step(&[(first, 1), (other, 3), (twin, 1)]);
    }

    fn deterministic(&mut self, level: Level) {
        const CROWD: usize = 12;
        let (neighbour_rows, crowd_cuts): (_, &[usize]) = match level {
            Level::Quick => (35, &[1, 3]),
            Level::Full => (301, &[1, 2, 3, 8]),
        };
        self.kernel_choice = KernelChoice::Prefill;
        let [whole, chunked, crowded, neighbour] = [0, 0, 0, 1].map(|text| self.start(text));
        self.step(&[(whole, 3 * BLOCK_TOKENS)]);
        for rows in [1, 3, 9, 24] {
            self.step(&[(chunked, rows)]);
        }
        self.step(&[(neighbour, neighbour_rows), (crowded, 37)]);
        self.step(&[(crowded, 2), (neighbour, 1), (chunked, 30)]);

        self.kernel_choice = KernelChoice::Decode;
        self.jump(whole, 610);
        let alone = self.fork(whole);
        for rows in [1, 1, 8, 4] {
            self.step(&[(alone, rows)]);
        }
        let crowd = [whole; CROWD].map(|parent| self.fork(parent));
        for &rows in crowd_cuts {
            self.step(&crowd.map(|sequence| (sequence, rows)));
        }
    }

    /// Texts of the same length have the same tokens, so a text must give the same results wherever it stands.
    fn texts(&mut self, level: Level) {
        let mut steps: Vec<&[usize]> = vec![&[1], &[5], &[2, 5, 1], &[19], &[9, 150, 5, 19]];
        if level == Level::Full {
            steps.extend([&[64, 65, 8][..], &[300]]);
        }
        for lengths in steps {
            let parts = Vec::from_iter(lengths.iter().map(|&length| (self.start(length as u64), length)));
            self.step(&parts);
            for (sequence, _) in parts {
                self.free.append(&mut self.sequences[sequence].blocks);
            }
        }
    }

    /// A sequence of three full blocks.
    fn seed(&mut self) -> usize {
        let seed = self.start(0);
        self.step_wanting(&[(seed, 3 * BLOCK_TOKENS)], &[0, 3 * BLOCK_TOKENS - 1]);
        seed
    }

    /// Moves a seed on to `position` by repeating its blocks. Only its forks may then be fed.
    fn jump(&mut self, seed: usize, position: usize) {
        let (sequence, mut random) = (&mut self.sequences[seed], Random(position as u64));
        sequence.next.position = position;
        while sequence.blocks.len() <= position / BLOCK_TOKENS {
            sequence.blocks.push(sequence.blocks[random.below(3)]);
        }
    }

    fn poison(&mut self) {
        let span =
            Span { rows: 0..BLOCK_TOKENS, tables: vec![vec![0]; self.windows.len()], ..Span::default() };
        let tokens = vec![Token::Id(POISON); BLOCK_TOKENS];
        self.batches.push(Batch { tokens, spans: vec![span], ..Batch::default() });
        self.identities.push(Vec::new());
        (1..Self::BLOCKS).for_each(|block| self.copy_block(0, block));
        (1..Self::SLOTS).for_each(|slot| self.copy_slot(0, slot));
    }

    fn start(&mut self, text: u64) -> usize {
        let slot = Self::SLOTS - 1 - self.sequences.len() as u32;
        self.sequences.push(Sequence {
            next: Identity { text, ..Identity::default() },
            blocks: Vec::new(),
            slot,
            draft_slots: Vec::new(),
        });
        self.sequences.len() - 1
    }

    /// A sequence that shares the full blocks of `parent`, and has copies of the rest of its state.
    fn fork(&mut self, parent: usize) -> usize {
        let (child, mut copy) = (self.start(0), self.sequences[parent].clone());
        if let Some(partial) = copy.blocks.get_mut(copy.next.position / BLOCK_TOKENS) {
            let from = std::mem::replace(partial, self.free.remove(0));
            self.copy_block(from, *partial);
        }
        let slot = self.sequences[child].slot;
        self.copy_slot(copy.slot, slot);
        self.sequences[child] = Sequence { slot, ..copy };
        child
    }

    fn copy_block(&mut self, from: u32, to: u32) {
        self.copies.extend((0..self.windows.len()).map(|pool| StateCopy::Block { pool, from, to }));
    }

    fn copy_slot(&mut self, from: u32, to: u32) {
        self.copies.extend(self.recurrent.then_some(StateCopy::Slot { from, to }));
    }

    /// Feeds each sequence that many tokens, and asks for every row.
    fn step(&mut self, parts: &[(usize, usize)]) {
        self.step_wanting(parts, &Vec::from_iter(0..parts.iter().map(|(_, rows)| rows).sum()));
    }

    fn step_wanting(&mut self, parts: &[(usize, usize)], wanted: &[usize]) {
        let kernel_choice = self.kernel_choice;
        let step_rows: usize = parts.iter().map(|(_, rows)| rows).sum();
        let large = kernel_choice == KernelChoice::BySize && step_rows > self.invariant_rows;
        let mut batch = Batch { copies: std::mem::take(&mut self.copies), kernel_choice, ..Batch::default() };
        let mut identities = Vec::new();
        for &(sequence, rows) in parts {
            let Sequence { next, blocks, slot, draft_slots } = &mut self.sequences[sequence];
            next.large_steps.extend(large.then_some((self.batches.len(), sequence)));
            blocks.extend(
                self.free.drain(..(next.position + rows).div_ceil(BLOCK_TOKENS).saturating_sub(blocks.len())),
            );
            let tables = self.windows.iter().map(|window| {
                // As the engine does, give up the blocks that have left the window.
                let gone =
                    window.map_or(0, |window| (next.position + 1).saturating_sub(window) / BLOCK_TOKENS);
                [&vec![Self::BLOCKS - 1; gone], &blocks[gone..]].concat()
            });
            batch.spans.push(Span {
                rows: batch.tokens.len()..batch.tokens.len() + rows,
                position: next.position,
                tables: tables.collect(),
                slot: *slot,
                draft_slots: std::mem::take(draft_slots),
                long: next.text % 2 == 1,
                second_text: Some(3),
                // The texts take the adapters in turn, and then none.
                adapter: Some(next.text as usize % (self.adapters + 1))
                    .filter(|&place| place < self.adapters),
                first_pooled: next.text as usize % 3,
                ..Span::default()
            });
            for _ in 0..rows {
                batch
                    .tokens
                    .push(Token::Id(Random(next.text << 32 | next.position as u64).below(TOKENS) as u32));
                identities.push(next.clone());
                next.position += 1;
            }
        }
        batch.outputs = wanted.iter().map(|&row| Output { row, want: Want::Logits }).collect();
        self.identities.push(wanted.iter().map(|&row| identities[row].clone()).collect());
        self.batches.push(batch);
    }

    /// Where an output is, in words.
    pub(crate) fn describe(&self, Place { step, output }: Place) -> String {
        let (batch, position) = (&self.batches[step], self.identities[step][output].position);
        let (row, rows, spans) = (batch.outputs[output].row, batch.tokens.len(), batch.spans.len());
        format!("step {step}, row {row} of {rows} in {spans} spans, position {position}")
    }
}
