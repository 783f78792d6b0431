//! The dialects that are written by hand, because their templates show no call, or only one of the forms that
//! the model writes. Each file registers one.

mod deepseek;
mod granite;
mod harmony;
mod hermes;
mod kimi;
mod lfm2;
mod llama3;
mod mistral;

pub(super) use self::hermes::HERMES;
use super::{Frame, Syntax};

pub(super) struct Known {
    pub(super) name: &'static str,
    /// A template may speak the dialect if all of these are in its source or in what it renders.
    pub(super) signs: &'static [&'static str],
    /// The first is the one that is written.
    pub(super) syntaxes: fn() -> Vec<Syntax>,
    /// `None` leaves the frame to the template.
    pub(super) frame: Option<fn() -> Frame>,
}

inventory::collect!(Known);

impl Known {
    pub(super) fn is_seen_in(&self, evidence: &str) -> bool {
        self.signs.iter().all(|sign| evidence.contains(sign))
    }

    /// Those whose signs are there, the most particular first.
    pub(super) fn candidates(evidence: &str) -> Vec<&'static Self> {
        let mut found: Vec<_> =
            inventory::iter::<Self>().filter(|known| known.is_seen_in(evidence)).collect();
        found.sort_by_key(|known| (std::cmp::Reverse(known.signs.len()), known.name));
        found
    }
}
