//! Inputs for each of celer's own parsers, and the properties that must hold for them.
//!
//! The fuzzer's bytes are never the input itself. The first picks a valid sample, and the rest are edits to
//! it, so a run needs no corpus to get past a parser's first lines. Each `check` panics if a property fails,
//! and otherwise says whether the input was accepted. `docs/limits.md` says how to run them.

mod checkpoint;
mod conversation;
mod edit;
mod environment;
mod fixtures;
mod folder;
mod gguf;
mod reply;
mod request;
mod stored;
mod template;
mod tokenizer;

pub use self::checkpoint::{Adapter, Config, Weights};
pub use self::conversation::Conversation;
pub use self::environment::Environment;
pub use self::gguf::Gguf;
pub use self::reply::Reply;
pub use self::request::Request;
pub use self::stored::{CsvLog, Trace};
pub use self::template::Template;
pub use self::tokenizer::Tokenizer;

#[cfg(test)]
mod tests {
    use arbitrary::{Arbitrary, Unstructured};

    use super::*;

    /// A target whose samples are refused would still run, and find nothing.
    fn exercise<T: for<'a> Arbitrary<'a> + std::fmt::Debug>(check: fn(&T) -> bool) {
        let draw = |bytes: &[u8]| T::arbitrary(&mut Unstructured::new(bytes)).unwrap();
        for sample in 0..2 {
            let input = draw(&[sample]);
            assert!(check(&input), "{input:?} was refused");
        }
        for seed in 0..8u8 {
            check(&draw(&Vec::from_iter(
                (1..24).map(|at: u8| (at ^ seed).wrapping_mul(at).wrapping_add(seed)),
            )));
        }
    }

    #[test]
    fn every_target_accepts_its_samples_and_survives_some_edits() {
        exercise(Adapter::check);
        exercise(Config::check);
        exercise(Conversation::check);
        exercise(CsvLog::check);
        exercise(Environment::check);
        exercise(Gguf::check);
        exercise(Reply::check);
        exercise(Request::check);
        exercise(Template::check);
        exercise(Tokenizer::check);
        exercise(Trace::check);
        exercise(Weights::check);
    }
}
