//! Replies as a program sees them: streams, stops, cancellation and failure.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Waker};

use celer::{Constraint, Finish, Model, Piece, Request, Result};

use crate::{ids, options, prompt, tiny};

fn model() -> Model {
    Model::load_with(tiny("llama"), options()).unwrap()
}

fn sampled(model: &Model, seed: u64) -> Request {
    let mut request = model.prompter().tokens(prompt(0, 5));
    request.max_tokens = 60;
    request.ignore_eos = true;
    request.sampling.temperature = 3.0;
    request.sampling.seed = Some(seed);
    request
}

/// Allows exactly these tokens, in order, and then none.
struct Script(Vec<u32>);

impl Constraint for Script {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        let word =
            |index| self.0.first().filter(|&token| token / 32 == index).map_or(0, |token| 1 << (token % 32));
        Ok(Some((0..10).map(word).collect()))
    }

    fn accept(&mut self, _: u32) -> Result<()> {
        self.0.remove(0);
        Ok(())
    }
}

/// The pieces of a reply that is made to say `text` and then end.
fn saying(model: &Model, text: &str, stop: &[&str]) -> Vec<Piece> {
    let mut request = model.prompter().tokens(vec![5]);
    let script =
        [model.prompter().tokenizer.encode(text).unwrap(), vec![model.prompter().end_tokens[0]]].concat();
    request.constraint = Some(Box::new(Script(script)));
    request.stop = stop.iter().map(ToString::to_string).collect();
    model.generate(request).unwrap().map(Result::unwrap).collect()
}

fn outcome(pieces: &[Piece]) -> (String, Finish) {
    (pieces.iter().map(|piece| piece.text.as_str()).collect(), pieces.last().unwrap().finish.clone().unwrap())
}

#[test]
fn a_character_split_across_tokens_arrives_whole() {
    let pieces = saying(&model(), "社区 ď 🙂", &[]);
    assert_eq!(outcome(&pieces), ("社区 ď 🙂".into(), Finish::EndToken));
    assert_eq!(pieces[..3].iter().map(|piece| &piece.text).collect::<Vec<_>>(), ["", "", "社"]);
}

#[test]
fn a_stop_string_cuts_the_text_and_a_near_miss_is_released() {
    let model = model();
    let stopped = saying(&model, "ABCDEFGHIJKLM", &["DEFGHIJ"]);
    assert_eq!(outcome(&stopped), ("ABC".into(), Finish::StopString("DEFGHIJ".into())));
    assert_eq!(outcome(&saying(&model, "ABCDEF", &["DEFGHIJ"])), ("ABCDEF".into(), Finish::EndToken));
}

#[test]
fn a_loop_is_ended_only_on_request_and_its_tokens_are_not_changed() {
    let mut options = options();
    options.context = Some(1600);
    let model = Model::load_with(tiny("llama"), options).unwrap();
    let tokenizer = &model.prompter().tokenizer;
    let longest = (0..model.vocab() as u32).filter(|&token| !tokenizer.is_special(token));
    let longest = longest.max_by_key(|&token| tokenizer.token_bytes(token).len()).unwrap();
    let reply = |stop_loops| {
        let mut request = model.prompter().tokens(vec![5]);
        request.sampling.logit_bias = vec![(longest, 100.0)];
        request.stop_loops = stop_loops;
        outcome(&Vec::from_iter(model.generate(request).unwrap().map(Result::unwrap)))
    };
    let ((whole, unguarded), (start, guarded)) = (reply(false), reply(true));
    assert_eq!((unguarded, guarded), (Finish::Length, Finish::Loop));
    assert!(start.len() < whole.len() && whole.starts_with(&start));
}

#[test]
fn threads_share_a_model_and_each_seed_keeps_its_reply() {
    let model = model();
    let reply = |seed| ids(&mut model.generate(sampled(&model, seed)).unwrap());
    let alone: Vec<_> = (0..12).map(reply).collect();
    std::thread::scope(|scope| {
        for (seed, expected) in (0..).zip(&alone) {
            scope.spawn(move || assert_eq!(&reply(seed), expected));
        }
    });
    assert_ne!(alone[0], alone[1]);
}

#[test]
fn a_reply_can_be_awaited() {
    let model = model();
    let mut reply = model.generate(sampled(&model, 1)).unwrap();
    let mut text = String::new();
    loop {
        // Each future is dropped after one poll, as a `select!` would drop it.
        match pin!(reply.next_async()).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Some(piece)) => text += &piece.unwrap().text,
            Poll::Ready(None) => break,
            Poll::Pending => std::thread::yield_now(),
        }
    }
    assert_eq!(text, model.generate(sampled(&model, 1)).unwrap().text().unwrap());
}

/// Holds the engine after each token until it is told to go on, and panics if nobody is left to tell it.
struct Gate(mpsc::Receiver<()>);

impl Constraint for Gate {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        Ok(None)
    }

    fn accept(&mut self, _: u32) -> Result<()> {
        self.0.recv().unwrap();
        Ok(())
    }
}

fn gated(model: &Model) -> (celer::Reply, mpsc::Sender<()>) {
    let (open, gate) = mpsc::channel();
    let mut request = sampled(model, 1);
    request.constraint = Some(Box::new(Gate(gate)));
    (model.generate(request).unwrap(), open)
}

#[test]
fn dropping_a_reply_cancels_it_within_a_step() {
    let model = model();
    let (mut reply, open) = gated(&model);
    reply.next().unwrap().unwrap();
    drop(reply);
    (0..60).for_each(|_| _ = open.send(()));

    assert_eq!(ids(&mut model.generate(sampled(&model, 2)).unwrap()).len(), 60);
    let stats = model.stats();
    assert!(stats.generated_tokens <= 62 && stats.blocks_used == 0 && model.is_alive(), "{stats:?}");
}

#[test]
fn a_dead_engine_fails_every_request_rather_than_hanging() {
    let model = model();
    let (mut reply, open) = gated(&model);
    let queued = model.generate(sampled(&model, 2)).unwrap();
    drop(open);
    assert!(reply.next().unwrap().is_ok());
    assert!(reply.next().unwrap().is_err() && !model.is_alive() && reply.next().is_none());
    assert!(queued.text().is_err() && model.generate(sampled(&model, 3)).unwrap().text().is_err());
}

#[test]
fn a_constraint_that_allows_nothing_fails_only_its_request() {
    let model = model();
    let mut request = sampled(&model, 1);
    request.constraint = Some(Box::new(Script(vec![40])));
    assert!(model.generate(request).unwrap().text().unwrap_err().to_string().contains("allow no token"));
    assert!(model.generate(sampled(&model, 1)).unwrap().text().is_ok());
}
