//! Whatever the load, the memory and the drafter, each request gets the reply that it would get alone.

use std::sync::Arc;

use anyhow::Result;
use celer_core::{Limits, Sampling};
use celer_engine::{Constraint, Drafter, Request};
use proptest::prelude::*;
use proptest::sample::select;

use crate::fake::{Model, Replies, draw, finish, prompt, run, step};

/// Allows even and odd tokens in turn.
struct Alternate(u32);

impl Constraint for Alternate {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        Ok(Some([0x155 << self.0].into()))
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        assert_eq!(token % 2, self.0);
        self.0 ^= 1;
        Ok(())
    }
}

#[derive(Clone, Debug)]
struct Client {
    prompt: Vec<u32>,
    max_tokens: usize,
    style: u8,
    group: Option<u64>,
    steps_before: usize,
    cancels: Option<usize>,
}

impl Client {
    fn request(&self, context: usize) -> Request {
        let mut request =
            Request::new(self.prompt[..self.prompt.len().min(context - 1)].into(), self.max_tokens);
        request.sampling.seed = Some(7);
        request.group = self.group;
        match self.style {
            0 => request.sampling.temperature = 0.8,
            1 => request.sampling.frequency_penalty = 0.1,
            2 => request.logprobs = Some(1),
            3 => request.constraint = Some(Box::new(Alternate(0))),
            4 | 5 => request.end_tokens = vec![7, 9],
            6 => request.reuse_prefix = false,
            7 => request.cache_salt = "salt".into(),
            _ => {}
        }
        request
    }
}

prop_compose! {
    fn client()(
        (family, shared, own) in (0..2u8, 1..140usize, select(vec![0, 0, 3, 40])),
        (max_tokens, style, steps_before) in (0..70usize, 0..12u8, select(vec![0, 0, 1, 5, 80])),
        group in prop::option::weighted(0.6, 0..2u64),
        cancels in prop::option::weighted(0.2, 0..8usize),
    ) -> Client {
        let prompt = [prompt(family, shared), prompt(style + 2, own)].concat();
        Client { prompt, max_tokens, style, group, steps_before, cancels }
    }
}

prop_compose! {
    fn model()(
        windows in select(vec![
            vec![None], vec![Some(1)], vec![Some(8)], vec![Some(33), None], vec![None, Some(64)], vec![],
        ]),
        short_limit in prop::option::weighted(0.3, 20..150usize),
        (recurrent, samples_on_device, predictable) in (any::<bool>(), prop::bool::weighted(0.8), 0..4u64),
    ) -> Model {
        Model { windows, recurrent, short_limit, on_device: true, samples_on_device, predictable }
    }
}

prop_compose! {
    fn limits()(
        rows in select(vec![1, 3, 8, 32, 50, 300]),
        (outputs, spans, slots) in (1..12usize, 1..6usize, 1..8usize),
        blocks in prop::collection::vec(1..14usize, 2),
    ) -> Limits {
        Limits { rows, outputs, spans, context: 200, blocks, slots }
    }
}

fn fitted(limits: &Limits, model: &Model) -> Limits {
    Limits { blocks: limits.blocks[..model.windows.len()].into(), ..limits.clone() }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn every_request_gets_its_own_reply_and_nothing_leaks(
        (model, limits, prefix_cache) in (model(), limits(), prop::bool::weighted(0.8)),
        (drafting, small, small_limits) in (0..4u8, model(), limits()),
        clients in prop::collection::vec(client(), 1..8),
    ) {
        let engine = model.engine(fitted(&limits, &model), prefix_cache);
        let mut engine = match drafting {
            0 => engine.with_drafter(Drafter::prompt_lookup()),
            1 => engine.with_drafter(Drafter::model(small.engine(fitted(&small_limits, &small), false))),
            _ => engine,
        };
        let (context, mut ids, mut cancelled, mut replies) = (engine.context(), vec![], vec![], Replies::new());
        for client in &clients {
            (0..client.steps_before).for_each(|_| step(&mut engine, &mut replies));
            ids.push(engine.add(client.request(context)).unwrap());
            if let Some(pick) = client.cancels {
                engine.cancel(ids[pick % ids.len()]);
                cancelled.push(ids[pick % ids.len()]);
            }
        }
        finish(&mut engine, &mut replies);

        for (client, id) in clients.iter().zip(ids) {
            let expected = model.alone(client.request(context), context);
            let reply = replies.remove(&id).unwrap_or_default();
            if cancelled.contains(&id) {
                prop_assert!(expected.tokens.starts_with(&reply.tokens));
            } else {
                prop_assert_eq!(reply.tokens, expected.tokens);
                prop_assert_eq!((reply.logprobs, reply.end), (expected.logprobs, expected.end));
                prop_assert!(reply.usage.cached_tokens < reply.usage.prompt_tokens);
            }
        }
        let stats = engine.stats();
        prop_assert_eq!((stats.blocks_used, stats.slots_used), (0, 0));
    }

    #[test]
    fn a_greedy_reply_is_that_of_a_model_with_no_cache(model in model(), length in 1..150usize) {
        let mut tokens = prompt(0, length);
        let reply = run(&mut model.engine(model.limits(32, 2, 8), true), Request::new(tokens.clone(), 6));
        for _ in 0..6 {
            tokens.extend(draw(model.logits(&tokens).last().unwrap(), &Sampling::GREEDY));
        }
        prop_assert_eq!(&reply.tokens[..], &tokens[length..]);
    }

    #[test]
    fn scoring_at_any_width_gives_the_logits_of_one_pass(
        (model, width) in (model(), 1..50usize),
        lengths in prop::collection::vec(0..120usize, 1..3),
    ) {
        let mut engine = model.engine(Limits { outputs: 100, ..model.limits(100, 2, 8) }, true);
        run(&mut engine, Request::new(prompt(0, 70), 3));
        let sequences: Vec<_> = (0..).zip(lengths).map(|(family, length)| prompt(family, length)).collect();
        let mut found = vec![Vec::new(); sequences.len()];
        let slices: Vec<_> = sequences.iter().map(Vec::as_slice).collect();
        engine.score(&slices, width, |sequence, position, logits| {
            assert_eq!(position, found[sequence].len());
            found[sequence].push(logits);
            Ok(())
        }).unwrap();
        prop_assert_eq!(found, sequences.iter().map(|tokens| model.logits(tokens)).collect::<Vec<_>>());
        prop_assert_eq!(engine.stats().blocks_used, 0);
    }
}
