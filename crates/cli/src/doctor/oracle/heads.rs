//! Checks a draft head. A wrong head changes no token, so its own logits are compared with the reference's.

use std::collections::VecDeque;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use celer::{Device, LoadOptions, Loader, Logprobs, Precision, Speculation};
use celer_core::ops::UNLISTED_LOGIT;
use celer_core::{Batch, DraftHead, GraphId, Program, Sampling, StepResult};
use celer_engine::{Drafter, EngineCore, Repeatability, Request, Update};

use super::{Case, LogitError};
use crate::formats::Logits;

/// The logits of a draft's first and second token, after each position.
pub(super) const EXPECTED: [&str; 2] = ["draft_1.safetensors", "draft_2.safetensors"];
/// A head that has a checkpoint of its own names its model's case in this file.
const MODEL_FILE: &str = "model.txt";
const PROMPT_TOKENS: usize = 13;
/// The dictated drafts are wrong at each multiple of this position, so that some are cut short.
const WRONG_EVERY: usize = 5;

type Reply = Vec<(u32, Option<Logprobs>)>;

pub(super) fn check(case: &Case, device: &Device, mut options: LoadOptions) -> Result<LogitError> {
    let folder = &case.folder;
    let (mut model, mut speculation) = (case.model.clone(), Speculation::OwnHead);
    if folder.join(MODEL_FILE).is_file() {
        model = folder.join("../../tiny").join(std::fs::read_to_string(folder.join(MODEL_FILE))?.trim());
        speculation = Speculation::DraftModel { model: folder.into(), quantize: None };
    }
    let expected = [Logits::read(&folder.join(EXPECTED[0]))?, Logits::read(&folder.join(EXPECTED[1]))?];
    let tokens = &expected[0].tokens;
    ensure!(tokens.len() > 2 * PROMPT_TOKENS, "the case has too few tokens");
    options.sequences = 2;
    let open = |speculation| {
        let mut options = options.clone();
        options.speculation = speculation;
        anyhow::Ok(Loader::open_on(device, &model, options)?.for_length(tokens.len()))
    };

    let drafts = dictate(&open(Some(speculation.clone()))?, tokens)?;
    let error = compare(drafts, &expected, options.precision)?;

    let (with_head, drafted) = replies(open(Some(speculation))?, tokens)?;
    ensure!(drafted > 0, "no token was drafted");
    ensure!(
        with_head == replies(open(None)?, tokens)?.0,
        "the replies are not bit-identical without the head"
    );
    Ok(error)
}

/// The logits that a head gave for one draft token.
struct DraftLogits {
    /// That of the model's last computed token.
    position: usize,
    /// How many draft tokens came before.
    depth: usize,
    logits: Vec<f32>,
}

/// Takes the model and its head through `tokens`, as the engine does when it generates.
fn dictate(loader: &Loader, tokens: &[u32]) -> Result<Vec<DraftLogits>> {
    let plan = loader.plan()?;
    let head = DraftHead::of(&plan.module).context("the model has no draft head")?;
    let options = celer_engine::Options {
        adapters: 0,
        states: plan.module.states.clone(),
        limits: plan.limits.clone(),
        vocab: loader.vocab(),
        prefix_cache: false,
        asynchronous: false,
        uncommitted_bytes: 0,
        pooled: None,
        vision: None,
        repeatability: Repeatability::Inherent,
    };
    let (sender, drafts) = mpsc::channel();
    let dictation = Dictation {
        program: loader.device().as_ref().load(plan)?,
        first_graph: head.first,
        tokens: tokens.into(),
        uncollected: VecDeque::new(),
        draft: (0, 0),
        is_draft_right: true,
        sender,
    };
    let mut engine = EngineCore::new(Box::new(dictation), options)?.with_drafter(Drafter::head(head));
    // The last positions are left out, since the reference lacks the tokens after them.
    engine
        .add(Request::new(tokens[..PROMPT_TOKENS].into(), tokens.len() - PROMPT_TOKENS - EXPECTED.len()))?;
    while !engine.is_idle() {
        engine.step(&mut Vec::new())?;
    }
    Ok(drafts.try_iter().collect())
}

/// A program that reports a head's logits, and gives the engine others that choose the reference's tokens.
struct Dictation {
    program: Box<dyn Program>,
    first_graph: GraphId,
    tokens: Vec<u32>,
    /// Each step's graph and first position.
    uncollected: VecDeque<(GraphId, usize)>,
    /// The position and the depth of the next draft token.
    draft: (usize, usize),
    is_draft_right: bool,
    sender: mpsc::Sender<DraftLogits>,
}

impl Dictation {
    /// Reports a head's logits, unless they follow a wrong token, and gives the token that they are to choose.
    fn draft_token(&mut self, logits: &[f32]) -> u32 {
        let (position, depth) = self.draft;
        if self.is_draft_right && depth < EXPECTED.len() {
            _ = self.sender.send(DraftLogits { position, depth, logits: logits.into() });
        }
        self.draft.1 += 1;
        let drafted = position + 2 + depth;
        self.is_draft_right &= !drafted.is_multiple_of(WRONG_EVERY);
        self.tokens.get(drafted).copied().filter(|_| self.is_draft_right).unwrap_or(0)
    }
}

impl Program for Dictation {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        let first_row = batch.outputs.first().map_or(0, |output| output.row);
        self.uncollected.push_back((batch.graph, batch.spans[0].position + first_row));
        self.program.submit(batch)
    }

    fn collect(&mut self) -> Result<Vec<StepResult>> {
        let (graph, first_position) = self.uncollected.pop_front().context("no step was submitted")?;
        if graph == self.first_graph {
            (self.draft, self.is_draft_right) = ((first_position, 0), true);
        }
        let mut results = self.program.collect()?;
        for (result, position) in results.iter_mut().zip(first_position..) {
            let StepResult::Logits(logits) = result else { continue };
            let token =
                if graph == GraphId::MAIN { self.tokens[position + 1] } else { self.draft_token(logits) };
            logits.fill(0.0);
            logits[token as usize] = 1.0;
        }
        Ok(results)
    }

    fn can_sample(&self, _: &Sampling) -> bool {
        false
    }
}

fn compare(drafts: Vec<DraftLogits>, expected: &[Logits], precision: Precision) -> Result<LogitError> {
    let has_each_depth = (0..expected.len()).all(|depth| drafts.iter().any(|draft| draft.depth == depth));
    ensure!(has_each_depth, "the head drafted too few tokens");
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for DraftLogits { position, depth, logits } in drafts {
        let reference = &expected[depth].rows[position];
        let listed = reference.iter().filter(|&&logit| logit != UNLISTED_LOGIT).count();
        let pairs = logits.into_iter().zip(reference.iter().copied());
        let (shared, others): (Vec<_>, Vec<_>) =
            pairs.partition(|&(a, b)| a != UNLISTED_LOGIT && b != UNLISTED_LOGIT);
        // Rounding may swap the last cluster on a shortlist for the next.
        let allowed = if precision == Precision::F32 { 0 } else { listed / 2 };
        let differing = others.iter().filter(|(a, b)| a != b).count();
        ensure!(differing <= allowed, "after position {position}, the head scores other tokens");
        ours.push(shared.iter().map(|pair| pair.0).collect());
        theirs.push(shared.iter().map(|pair| pair.1).collect());
    }
    let error = LogitError::between(&ours, &theirs);
    ensure!(error.is_within(LogitError::limit(precision, false)), "the head's error is {error}");
    Ok(error)
}

/// The tokens and log-probabilities of a greedy reply and a sampled one that share their steps, and how many tokens were
/// drafted.
fn replies(loader: Loader, tokens: &[u32]) -> Result<(Vec<Reply>, u64)> {
    let mut engine = EngineCore::from(loader.engine()?);
    let greedy = Request { logprobs: Some(1), ..Request::new(tokens[..PROMPT_TOKENS].into(), 6) };
    let mut sampled = Request { logprobs: Some(1), ..Request::new(tokens[..PROMPT_TOKENS].into(), 6) };
    sampled.sampling.temperature = 0.7;
    sampled.sampling.presence_penalty = 1.5;
    sampled.sampling.seed = Some(1);
    let ids = [engine.add(greedy)?, engine.add(sampled)?];

    let mut events = Vec::new();
    while !engine.is_idle() {
        engine.step(&mut events)?;
    }
    let mut replies = vec![Vec::new(); ids.len()];
    for event in events {
        match event.update {
            Update::Token { token, logprobs } => {
                replies[usize::from(event.id == ids[1])].push((token, logprobs))
            }
            Update::Failed(error) => return Err(error),
            _ => {}
        }
    }
    Ok((replies, engine.stats().drafted_tokens))
}
