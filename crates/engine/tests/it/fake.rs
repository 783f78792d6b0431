//! A program that keeps real block and slot contents, and the same model written with no cache at all.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::Result;
use celer_core::{
    BLOCK_TOKENS, Batch, Limits, Paged, Program, Sampling, Span, StateCopy, States, StepResult, Token,
    Values, Want,
};
use celer_engine::{EngineCore, FinishReason, Options, Request, RequestId, Update, Usage};

pub(crate) const VOCAB: usize = 12;
/// The logits after this token are NaN, and the model never chooses it.
pub(crate) const POISON: u32 = VOCAB as u32 - 1;

#[derive(Clone, Debug)]
pub(crate) struct Model {
    /// One pool for each.
    pub(crate) windows: Vec<Option<usize>>,
    pub(crate) recurrent: bool,
    pub(crate) short_limit: Option<usize>,
    pub(crate) on_device: bool,
    pub(crate) samples_on_device: bool,
    /// At how many positions in four it just counts on from the last token, so that guesses can be right.
    pub(crate) predictable: u64,
}

impl Model {
    pub(crate) fn plain() -> Self {
        Self {
            windows: vec![None],
            recurrent: false,
            short_limit: None,
            on_device: true,
            samples_on_device: true,
            predictable: 0,
        }
    }

    pub(crate) fn limits(&self, rows: usize, spans: usize, blocks: usize) -> Limits {
        let blocks = vec![blocks; self.windows.len()];
        Limits { rows, outputs: spans.max(8), spans, context: 512, blocks, slots: spans + 2 }
    }

    pub(crate) fn engine(&self, limits: Limits, prefix_cache: bool) -> EngineCore {
        let mut states = States { short_limit: self.short_limit, ..States::default() };
        for &window in &self.windows {
            states.add_paged(Paged { heads: 1, key_dim: 1, values: Values::Own(1), window });
        }
        if self.recurrent {
            states.add_recurrent(1);
        }
        let program = Fake {
            model: self.clone(),
            pools: limits.blocks.iter().map(|&count| vec![[u64::MAX; BLOCK_TOKENS]; count]).collect(),
            slots: vec![u64::MAX; limits.slots],
            limits: limits.clone(),
            chosen: Vec::new(),
            results: VecDeque::new(),
        };
        EngineCore::new(
            Box::new(program),
            Options {
                states,
                limits,
                vocab: VOCAB,
                prefix_cache,
                uncommitted_bytes: 0,
                asynchronous: self.on_device,
            },
        )
        .unwrap()
    }

    /// Writes one token's state and gives its logits. Each pool's entry depends on all that the pools before
    /// it read, as a layer's does.
    fn forward(&self, token: u32, at: usize, span: &Span, pools: &mut [Pool], slots: &mut [u64]) -> Vec<f32> {
        let mut x = hash((token, at, span.long));
        if self.recurrent {
            let slot = &mut slots[span.slot as usize];
            *slot = hash((if at == 0 { 0 } else { *slot }, x));
            x = *slot;
        }
        for ((window, pool), table) in self.windows.iter().zip(pools).zip(&span.tables) {
            pool[table[at / BLOCK_TOKENS] as usize][at % BLOCK_TOKENS] = x;
            let first = window.map_or(0, |window| (at + 1).saturating_sub(window));
            let read = (first..=at).map(|at| pool[table[at / BLOCK_TOKENS] as usize][at % BLOCK_TOKENS]);
            x = hash(read.fold(0, |sum: u64, entry| sum.rotate_left(7) ^ entry));
        }
        let mut logits: Vec<_> = (0..VOCAB).map(|id| f32::from((x >> (5 * id)) as u8) / 64.0).collect();
        logits[POISON as usize] = if token == POISON { f32::NAN } else { -1000.0 };
        if x % 4 < self.predictable {
            logits[(token as usize + 1) % 5] = 9.0;
        }
        logits
    }

    /// The logits at every position, with no sharing or reuse of anything.
    pub(crate) fn logits(&self, tokens: &[u32]) -> Vec<Vec<f32>> {
        let blocks = tokens.len().div_ceil(BLOCK_TOKENS);
        let tables = vec![(0..blocks as u32).collect(); self.windows.len()];
        let long = self.short_limit.is_some_and(|limit| tokens.len() > limit);
        let span = Span { tables, long, ..Span::default() };
        let (mut pools, mut slots) = (vec![vec![[0; BLOCK_TOKENS]; blocks]; self.windows.len()], [0]);
        tokens
            .iter()
            .enumerate()
            .map(|(at, &id)| self.forward(id, at, &span, &mut pools, &mut slots))
            .collect()
    }

    /// The reply that a request gets alone, with plenty of room and every draw on the host.
    pub(crate) fn alone(&self, request: Request, context: usize) -> Reply {
        let model = Self { samples_on_device: false, ..self.clone() };
        run(&mut model.engine(Limits { context, ..model.limits(512, 1, 16) }, false), request)
    }
}

type Pool = Vec<[u64; BLOCK_TOKENS]>;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A draw with no truncation, straight from its definition.
pub(crate) fn draw(logits: &[f32], sampling: &Sampling) -> Option<u32> {
    let score = |token: u32| match sampling.temperature {
        0.0 => logits[token as usize],
        temperature => logits[token as usize] / temperature + sampling.noise(token),
    };
    let finite = logits.iter().all(|logit| logit.is_finite());
    let allowed = (0..VOCAB as u32).filter(|&token| finite && sampling.allows(token));
    allowed.min_by(|&a, &b| score(b).total_cmp(&score(a)))
}

struct Fake {
    model: Model,
    limits: Limits,
    pools: Vec<Pool>,
    slots: Vec<u64>,
    chosen: Vec<StepResult>,
    results: VecDeque<Vec<StepResult>>,
}

impl Fake {
    /// A device runs a step's rows together, so no sequence may write what another uses.
    fn assert_disjoint(&self, spans: &[Span]) {
        let mut written = HashMap::new();
        for (index, span) in spans.iter().enumerate() {
            let last = (span.position + span.rows.len() - 1) / BLOCK_TOKENS;
            for (pool, table) in span.tables.iter().enumerate() {
                let own = &table[span.position / BLOCK_TOKENS..=last];
                own.iter().for_each(|&block| assert_eq!(written.insert((pool, block), index), None));
            }
            assert!(!self.model.recurrent || spans[..index].iter().all(|other| other.slot != span.slot));
        }
        for span in spans {
            for (pool, (table, window)) in span.tables.iter().zip(&self.model.windows).enumerate() {
                let first = window.map_or(0, |window| (span.position + 1).saturating_sub(window));
                let read = &table[first / BLOCK_TOKENS..span.position / BLOCK_TOKENS];
                assert!(read.iter().all(|&block| !written.contains_key(&(pool, block))));
            }
        }
    }
}

impl Program for Fake {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        assert!(self.results.len() < 2, "at most two steps may wait for collection");
        assert!((1..=self.limits.rows).contains(&batch.tokens.len()));
        assert!(batch.outputs.len() <= self.limits.outputs && batch.spans.len() <= self.limits.spans);
        self.assert_disjoint(&batch.spans);
        for &copy in &batch.copies {
            match copy {
                StateCopy::Slot { from, to } => self.slots[to as usize] = self.slots[from as usize],
                StateCopy::Block { pool, from, to } => {
                    self.pools[pool][to as usize] = self.pools[pool][from as usize];
                }
            }
        }
        let mut logits = Vec::new();
        for ((span, at), token) in batch.rows().zip(&batch.tokens) {
            assert!(at < self.limits.context && span.rows.contains(&logits.len()));
            let id = match *token {
                Token::Id(id) => id,
                Token::Chosen(output) => match self.chosen[output] {
                    StepResult::Token(id) => id,
                    StepResult::NoToken => 0,
                    StepResult::Logits(_) => panic!("output {output} chose no token"),
                },
            };
            logits.push(self.model.forward(id, at, span, &mut self.pools, &mut self.slots));
        }
        let results = batch.outputs.iter().map(|output| match &output.want {
            Want::Logits => StepResult::Logits(logits[output.row].clone()),
            Want::Token(sampling) => {
                assert!(self.can_sample(sampling));
                draw(&logits[output.row], sampling).map_or(StepResult::NoToken, StepResult::Token)
            }
        });
        self.chosen = results.collect();
        self.results.push_back(self.chosen.clone());
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<StepResult>> {
        Ok(self.results.pop_front().expect("a step was submitted"))
    }

    fn can_sample(&self, sampling: &Sampling) -> bool {
        self.model.samples_on_device && (sampling.top_k, sampling.top_p, sampling.min_p) == (0, 1.0, 0.0)
    }
}

/// All that one request has reported.
#[derive(Debug, Default)]
pub(crate) struct Reply {
    pub(crate) tokens: Vec<u32>,
    pub(crate) logprobs: Vec<f32>,
    pub(crate) end: Option<Result<FinishReason, String>>,
    pub(crate) usage: Usage,
}

pub(crate) type Replies = HashMap<RequestId, Reply>;

pub(crate) fn step(engine: &mut EngineCore, replies: &mut Replies) {
    let mut events = Vec::new();
    engine.step(&mut events).unwrap();
    for event in events {
        let reply = replies.entry(event.id).or_default();
        assert_eq!(reply.end, None, "an event came after the end");
        match event.update {
            Update::Token { token, logprobs } => {
                reply.tokens.push(token);
                reply.logprobs.extend(logprobs.map(|logprobs| logprobs.chosen));
            }
            Update::Logits { .. } => panic!("a reply gave logits"),
            Update::Finished(reason) => (reply.end, reply.usage) = (Some(Ok(reason)), event.usage),
            Update::Failed(error) => reply.end = Some(Err(error.to_string())),
        }
    }
}

pub(crate) fn finish(engine: &mut EngineCore, replies: &mut Replies) {
    for _ in 0..100_000 {
        if engine.is_idle() {
            return;
        }
        step(engine, replies);
    }
    panic!("the engine makes no progress: {:?}", engine.stats());
}

pub(crate) fn run(engine: &mut EngineCore, request: Request) -> Reply {
    let (id, mut replies) = (engine.add(request).unwrap(), Replies::new());
    finish(engine, &mut replies);
    replies.remove(&id).unwrap()
}

/// Tokens with no pattern. Two prompts of one `family` share all of the shorter.
pub(crate) fn prompt(family: u8, length: usize) -> Vec<u32> {
    (0..length).map(|at| (hash((family, at)) % u64::from(POISON)) as u32).collect()
}
