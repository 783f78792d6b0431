//! Whatever the load, the memory and the drafter, each request gets what it would get alone.

use celer_core::{Limits, Sampling};
use celer_engine::{Drafter, FinishReason, Repeatability, Request, RequestId, ScoreRequest};
use proptest::prelude::*;
use proptest::sample::select;

use crate::constraints::{Afterwards, Alternating};
use crate::fake_head::HeadKind;
use crate::fake_model::{FakeModel, draw, prompt};
use crate::harness::{Harness, Outcome, run_alone_in_context};

/// What sets a client's request apart from a plain greedy one.
#[derive(Clone, Copy, Debug)]
enum Style {
    Greedy,
    Sampled,
    Penalized,
    WithLogprobs,
    Constrained,
    ConstrainedAtFirst(Afterwards),
    /// It is sampled and constrained, with every penalty, biases and log-probabilities.
    Everything,
    WithEndTokens,
    Uncached,
    Salted,
    Scoring {
        chunk_size: usize,
    },
}

#[derive(Clone, Debug)]
struct Client {
    prompt: Vec<u32>,
    max_tokens: usize,
    style: Style,
    group: Option<u64>,
    /// The steps that pass before it arrives.
    steps_before: usize,
    /// Picks one of the requests so far, which is cancelled when this one has been added.
    cancels: Option<usize>,
}

impl Client {
    fn prompt(&self, context: usize) -> Vec<u32> {
        self.prompt.iter().copied().take(context - 1).collect()
    }

    fn request(&self, context: usize) -> Request {
        let mut request = Request::new(self.prompt(context), self.max_tokens);
        request.sampling.seed = Some(7);
        request.group = self.group;
        match self.style {
            Style::Sampled => request.sampling.temperature = 0.8,
            Style::Penalized => request.sampling.frequency_penalty = 0.1,
            Style::WithLogprobs => request.logprobs = Some(1),
            Style::Constrained => request.constraint = Some(Alternating::for_ever()),
            Style::ConstrainedAtFirst(then) => request.constraint = Some(Alternating::boxed(5, then)),
            Style::Everything => {
                request.sampling.temperature = 0.5;
                request.sampling.repetition_penalty = 1.2;
                request.sampling.presence_penalty = 0.7;
                request.sampling.frequency_penalty = 0.05;
                request.sampling.logit_bias = vec![(4, 1.0), (3, f32::NEG_INFINITY), (4, -0.5)];
                request.logprobs = Some(3);
                request.constraint = Some(Alternating::boxed(20, Afterwards::KeepsItsMask));
            }
            Style::WithEndTokens => request.end_tokens = vec![7, 9],
            Style::Uncached => request.reuse_prefix = false,
            Style::Salted => request.cache_salt = "salt".into(),
            Style::Greedy | Style::Scoring { .. } => {}
        }
        request
    }

    fn add_to(&self, harness: &mut Harness) -> RequestId {
        let context = harness.engine.context();
        match self.style {
            Style::Scoring { chunk_size } => harness.add_scoring(ScoreRequest {
                tokens: self.prompt(context),
                chunk_size,
                group: self.group,
            }),
            _ => harness.add(self.request(context)),
        }
    }

    fn expected(&self, model: &FakeModel, context: usize) -> Outcome {
        match self.style {
            Style::Scoring { .. } => Outcome {
                logits: model.logits(&self.prompt(context)),
                end: Some(Ok(FinishReason::Length)),
                ..Outcome::default()
            },
            _ => run_alone_in_context(model, self.request(context), context),
        }
    }
}

fn style() -> impl Strategy<Value = Style> {
    let rare_styles = vec![
        Style::Sampled,
        Style::Penalized,
        Style::WithLogprobs,
        Style::Constrained,
        Style::ConstrainedAtFirst(Afterwards::KeepsItsMask),
        Style::ConstrainedAtFirst(Afterwards::Fails),
        Style::Everything,
        Style::Uncached,
        Style::Salted,
    ];
    prop_oneof![
        4 => Just(Style::Greedy),
        2 => Just(Style::WithEndTokens),
        9 => select(rare_styles),
        2 => select(vec![1, 5, usize::MAX]).prop_map(|chunk_size| Style::Scoring { chunk_size }),
    ]
}

prop_compose! {
    fn client()(
        shared_family in 0..2u8,
        shared_length in 1..140usize,
        own_family in 2..14u8,
        own_length in select(vec![0, 0, 3, 40]),
        max_tokens in 0..70usize,
        style in style(),
        group in prop::option::weighted(0.6, 0..2u64),
        steps_before in select(vec![0, 0, 1, 5, 80]),
        cancels in prop::option::weighted(0.2, 0..8usize),
    ) -> Client {
        let prompt = [prompt(shared_family, shared_length), prompt(own_family, own_length)].concat();
        Client { prompt, max_tokens, style, group, steps_before, cancels }
    }
}

prop_compose! {
    fn model()(
        windows in select(vec![
            vec![], vec![None], vec![Some(1)], vec![Some(8)], vec![Some(33), None], vec![None, Some(64)],
        ]),
        recurrent in any::<bool>(),
        short_limit in prop::option::weighted(0.3, 20..150usize),
        samples_on_device in prop::bool::weighted(0.8),
        predictable in 0..4u64,
        asynchronous in prop::bool::weighted(0.8),
    ) -> FakeModel {
        FakeModel { windows, recurrent, short_limit, samples_on_device, predictable, asynchronous, ..FakeModel::plain() }
    }
}

/// A model with limits that are often far too tight for it.
#[derive(Clone, Debug)]
pub(crate) struct Setup {
    model: FakeModel,
    limits: Limits,
}

prop_compose! {
    fn setup()(
        model in model(),
        rows in select(vec![1, 3, 8, 32, 50, 300]),
        outputs in 1..12usize,
        spans in 1..6usize,
        slots in 1..8usize,
        blocks in prop::collection::vec(1..14usize, 2),
    ) -> Setup {
        let blocks = blocks[..model.windows.len()].to_vec();
        Setup { model, limits: Limits { rows, outputs, spans, context: 200, blocks, slots } }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Speculation {
    Off,
    PromptLookup,
    DraftModel(Box<Setup>),
    Head(HeadKind),
}

pub(crate) fn speculation() -> impl Strategy<Value = Speculation> {
    prop_oneof![
        2 => Just(Speculation::Off),
        1 => Just(Speculation::PromptLookup),
        1 => setup().prop_map(|setup| Speculation::DraftModel(setup.into())),
        2 => select(vec![HeadKind::WithCache, HeadKind::WithoutCache]).prop_map(Speculation::Head),
    ]
}

impl Speculation {
    pub(crate) fn harness(self, model: &FakeModel, limits: Limits, prefix_cache: bool) -> Harness {
        let head = if let Self::Head(kind) = self { Some(kind) } else { None };
        let harness = Harness::with_prefix_cache(&FakeModel { head, ..model.clone() }, limits, prefix_cache);
        match self {
            Self::Off | Self::Head(_) => harness,
            Self::PromptLookup => harness.with_drafter(Drafter::prompt_lookup()),
            Self::DraftModel(draft) => {
                harness.with_drafter(Harness::uncached(&draft.model, draft.limits).into_drafter())
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn every_request_gets_its_own_results_and_nothing_leaks(
        Setup { model, limits } in setup(),
        repeatability in select(vec![Repeatability::Inherent, Repeatability::Deterministic]),
        prefix_cache in prop::bool::weighted(0.8),
        speculation in speculation(),
        clients in prop::collection::vec(client(), 1..8),
    ) {
        let model = FakeModel { repeatability, ..model };
        let mut harness = speculation.harness(&model, limits, prefix_cache);
        let mut ids = Vec::new();
        let mut cancelled = Vec::new();
        for client in &clients {
            harness.steps(client.steps_before);
            ids.push(client.add_to(&mut harness));
            if let Some(choice) = client.cancels {
                let id = ids[choice % ids.len()];
                harness.engine.cancel(id);
                cancelled.push(id);
            }
        }
        harness.finish();

        for (client, id) in clients.iter().zip(ids) {
            let expected = client.expected(&model, harness.engine.context());
            let outcome = harness.outcome(id);
            if cancelled.contains(&id) {
                prop_assert!(expected.tokens.starts_with(&outcome.tokens));
                prop_assert!(expected.logits.starts_with(&outcome.logits));
            } else {
                prop_assert_eq!(&outcome.tokens, &expected.tokens);
                prop_assert_eq!(&outcome.logprobs, &expected.logprobs);
                prop_assert_eq!(&outcome.logits, &expected.logits);
                prop_assert_eq!(&outcome.end, &expected.end);
                prop_assert!(outcome.usage.cached_tokens < outcome.usage.prompt_tokens);
            }
        }
        prop_assert_eq!(harness.stats().blocks_used, 0);
        prop_assert_eq!(harness.stats().slots_used, 0);
    }

    #[test]
    fn a_request_that_is_repeated_on_an_idle_engine_gets_the_same_tokens(
        model in model(),
        rows in select(vec![8, 50, 300]),
        speculation in speculation(),
        clients in prop::collection::vec(client(), 1..5),
    ) {
        // There is room for all their state, so nothing leaves the prefix cache.
        let limits = Limits { slots: 40, ..model.limits(rows, 2, 80) };
        let model = FakeModel { repeatability: Repeatability::WhenAlone, ..model };
        let mut harness = speculation.harness(&model, limits, true);
        let context = harness.engine.context();
        let mut replies = || Vec::from_iter(clients.iter().map(|client| harness.run(client.request(context)).tokens));
        prop_assert_eq!(replies(), replies());
    }

    #[test]
    fn a_greedy_reply_is_that_of_a_model_with_no_cache(model in model(), length in 1..150usize) {
        let mut tokens = prompt(0, length);
        let outcome = Harness::new(&model, model.limits(32, 2, 8)).run(Request::new(tokens.clone(), 6));
        for _ in 0..6 {
            tokens.extend(draw(&model.next_logits(&tokens), &Sampling::GREEDY));
        }
        prop_assert_eq!(&outcome.tokens[..], &tokens[length..]);
    }

    #[test]
    fn scoring_at_any_width_gives_the_logits_of_one_pass(
        model in model(),
        width in 1..50usize,
        lengths in prop::collection::vec(0..120usize, 1..3),
    ) {
        let mut harness = Harness::new(&model, Limits { outputs: 100, ..model.limits(100, 2, 8) });
        // This leaves blocks in the prefix cache, which scoring must not use.
        harness.run(Request::new(prompt(0, 70), 3));
        let sequences: Vec<_> = (0..).zip(lengths).map(|(family, length)| prompt(family, length)).collect();
        let slices: Vec<_> = sequences.iter().map(Vec::as_slice).collect();

        let mut found = vec![Vec::new(); sequences.len()];
        let scored = harness.engine.score(&slices, width, |sequence, position, logits| {
            assert_eq!(position, found[sequence].len());
            found[sequence].push(logits);
            Ok(())
        });
        scored.unwrap();
        let expected: Vec<_> = sequences.iter().map(|tokens| model.logits(tokens)).collect();
        prop_assert_eq!(found, expected);
        prop_assert_eq!(harness.stats().blocks_used, 0);
    }
}
