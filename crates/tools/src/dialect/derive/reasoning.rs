//! Finds the marks that a template puts around reasoning.

use super::Samples;
use crate::dialect::Frame;
use crate::dialect::atoms::{atoms, is_blank, split_shared_start, strip_end};
use crate::probe::{ANSWER, REASONING, TOOLS, answer, with_reasoning};

/// What stands around the reasoning in one turn.
struct Around {
    before: String,
    /// Up to the answer or the tool's name.
    after: String,
}

impl Samples<'_> {
    /// `before_answer` is the start of a turn that has no reasoning.
    pub(super) fn find_reasoning_marks(&mut self, before_answer: &str) {
        let around = |message, next| {
            let turn = self.probe.turn(with_reasoning(message))?;
            let (before, rest) = turn.split_once(REASONING)?;
            Some(Around { before: before.into(), after: rest.split_once(next)?.0.into() })
        };
        let answering = around(answer(), ANSWER);
        let calling = around(self.caller(), TOOLS[0]);
        let Some(sample) = answering.as_ref().or(calling.as_ref()) else { return };
        if sample.after.contains(&self.frame.reasoning_close) {
            self.frame.reasons = true;
            return;
        }
        let answer_open = split_shared_start(before_answer, &self.header).1;
        let before_answer_open = answering.as_ref().and_then(|sample| strip_end(&sample.after, answer_open));
        let close = match (before_answer_open, &answering, &calling) {
            (Some(close), ..) if !is_blank(close) && !is_blank(answer_open) => close,
            (_, Some(answering), Some(calling)) => split_shared_start(&answering.after, &calling.after).0,
            (_, Some(answering), None) => &answering.after,
            _ => atoms(&sample.after).first().filter(|atom| atom.is_tag()).map_or("", |tag| tag.text),
        };
        let open = self.reasoning_open(&sample.before, before_answer);
        if !is_blank(open) && !is_blank(close) {
            self.frame = Frame::new(open.trim(), close.trim());
        }
    }

    fn reasoning_open<'t>(&self, before: &'t str, before_answer: &str) -> &'t str {
        let own = &before[self.shared_header(before, before_answer).len()..];
        if !is_blank(own) {
            return own;
        }
        // Every turn opens its reasoning, so the mark is the shortest end of the header that stands nowhere else.
        let ends = atoms(before)
            .into_iter()
            .rev()
            .filter(|atom| atom.is_tag())
            .map(|tag| before[tag.start..].trim_end());
        ends.into_iter().find(|end| before.matches(end).count() == 1).unwrap_or_default()
    }
}
