//! Works a dialect out from what the chat template renders for sample turns.
//!
//! The samples hold words that no template does. What lies between those words is markup, and comparing samples
//! shows which of it belongs to the turn, the series of calls, one call or one argument.

mod calls;
mod fields;
mod reasoning;

use celer_template::Message;
use celer_tokenizer::Tokenizer;
use serde_json::{Value, json};

use super::atoms::{atoms, is_blank, split_shared_end, split_shared_start, strip_end, strip_start};
use super::{Frame, ID, Pattern};
use crate::probe::{ANSWER, IdForm, KEYS, Probe, RESULT, TOOLS, VALUES, answer, with_answer};

/// More than this after an answer is something else, such as a turn that the template adds.
const MAX_BREAK_ATOMS: usize = 8;

pub(super) struct Samples<'a> {
    probe: &'a Probe<'a>,
    tokenizer: &'a Tokenizer,
    /// What follows the user's words in a prompt.
    invitation: String,
    /// What follows them before the model's own text, in any kind of turn.
    header: String,
    /// What follows the model's own text.
    turn_end: String,
    pub(super) frame: Frame,
}

impl<'a> Samples<'a> {
    /// `spelled` is the frame to keep unless the template shows another.
    pub(super) fn new(probe: &'a Probe<'a>, tokenizer: &'a Tokenizer, spelled: Frame) -> Self {
        let invitation = probe.after_question(&[], true).unwrap_or_default();
        let mut samples = Self {
            probe,
            tokenizer,
            invitation,
            header: String::new(),
            turn_end: String::new(),
            frame: spelled,
        };
        let answered = probe.turn(answer()).unwrap_or_default();
        let Some((before, after)) = answered.split_once(ANSWER) else { return samples };
        let called = probe.turn(samples.caller()).filter(|turn| turn.contains(TOOLS[0]));
        samples.header = samples.shared_header(before, called.as_deref().unwrap_or(before)).to_owned();
        samples.find_reasoning_marks(before);
        samples.find_answer_opens(before);
        samples.find_turn_end(after);
        samples.find_message_break();
        samples
    }

    fn caller(&self) -> Message {
        self.probe.caller(&[json!({KEYS[0]: VALUES[0]})])
    }

    /// What two turns both start with, as far as a prompt holds it. The model has to write the rest.
    fn shared_header<'t>(&self, turn: &'t str, other: &str) -> &'t str {
        // A header may end in the middle of what looks like one word.
        let shared = if other.starts_with(turn) { turn } else { split_shared_start(turn, other).0 };
        strip_start(shared, &self.invitation).map_or(shared, |rest| &shared[..shared.len() - rest.len()])
    }

    /// The start of a turn, less its header and any empty reasoning.
    fn own_start<'t>(&self, start: &'t str) -> &'t str {
        let own =
            start.strip_prefix(&self.header).unwrap_or_else(|| split_shared_start(start, &self.header).1);
        match own.rsplit_once(&self.frame.reasoning_close) {
            Some((_, rest)) => rest,
            None => strip_start(own, &self.frame.reasoning_open).unwrap_or(own),
        }
    }

    /// The end of a turn, less what the model does not write.
    fn own_end<'t>(&self, end: &'t str) -> &'t str {
        let own = strip_end(end, &self.turn_end).unwrap_or_else(|| split_shared_end(end, &self.turn_end).0);
        self.before_end_token(own).unwrap_or(own)
    }

    fn before_end_token<'t>(&self, text: &'t str) -> Option<&'t str> {
        let spellings = self.tokenizer.end_tokens().iter().map(|&id| self.tokenizer.token_bytes(id));
        let places = spellings.filter_map(|spelling| text.find(str::from_utf8(spelling).ok()?));
        places.min().map(|at| &text[..at])
    }

    fn find_answer_opens(&mut self, before_answer: &str) {
        let with_call = self.probe.turn(with_answer(self.caller())).unwrap_or_default();
        let before_preamble = with_call.split_once(ANSWER).map(|(before, _)| before);
        let before_preamble = before_preamble.filter(|before| !before.contains(TOOLS[0]));
        // What an answer could start with by chance must not be taken off it.
        let is_markup = |open: &str| open.contains('<') || (open.ends_with('\n') && !is_blank(open));
        let is_header = |open: &&str| is_markup(open) && atoms(open).len() <= MAX_BREAK_ATOMS;
        let opens = before_preamble.into_iter().chain([before_answer]).map(|before| self.own_start(before));
        let opens: Vec<_> = opens.filter(is_header).map(|open| Pattern::new(open.trim_end())).collect();
        self.frame.answer_opens.extend(opens);
        self.frame.answer_opens.dedup();
    }

    /// Splits what follows an answer into markup that the model writes, and the end of its turn.
    fn find_turn_end(&mut self, after_answer: &str) {
        let before_last_tag = || {
            let last = atoms(after_answer).into_iter().rfind(|atom| atom.is_tag());
            &after_answer[..last.map_or(0, |tag| tag.start)]
        };
        // Some templates invite a reply after every turn.
        let before_invitation =
            || if is_blank(&self.invitation) { None } else { strip_end(after_answer, &self.invitation) };
        let own =
            self.before_end_token(after_answer).or_else(before_invitation).unwrap_or_else(before_last_tag);
        let is_break = own.trim_start().starts_with(['<', '[']) && atoms(own).len() <= MAX_BREAK_ATOMS;
        if is_break {
            self.frame.breaks.push(own.trim().to_owned());
            self.turn_end = after_answer[own.len()..].to_owned();
        } else {
            self.turn_end = after_answer.to_owned();
        }
    }

    /// Where the reasoning ends by starting the model's turn afresh, a reply is a series of messages, and any other
    /// message may end in the same way. The template need not show that, as when it drops the text before a call.
    fn find_message_break(&mut self) {
        let Frame { reasoning_open, reasoning_close, answer_opens, breaks, .. } = &mut self.frame;
        let role = atoms(&self.header).into_iter().rfind(|atom| atom.is_tag());
        let restarts =
            role.is_some_and(|tag| strip_end(reasoning_close, &self.header[tag.start..]).is_some());
        if !restarts || answer_opens.is_empty() || !breaks.is_empty() {
            return;
        }
        breaks.push(reasoning_close.clone());
        // A message whose header names no recipient is the answer too.
        if let [_recipient, .., header_end] = atoms(reasoning_open)[..]
            && header_end.is_tag()
            && answer_opens[0].texts().last() == Some(&header_end.text)
        {
            answer_opens.push(Pattern::new(header_end.text));
        }
    }

    /// What the model writes for one call with these arguments, if the template shows it.
    pub(super) fn call(&self, arguments: &Value) -> Option<String> {
        self.calls(std::slice::from_ref(arguments))
    }

    fn calls(&self, arguments: &[Value]) -> Option<String> {
        let caller = self.probe.caller(arguments);
        let last = self.probe.turn(caller.clone())?;
        let (start, rest) = last.split_at(last.find(TOOLS[0])?);
        let end = rest.rfind("probe_").unwrap_or(0);
        // A template may treat a last turn as one to go on with, and wrap it in more.
        let results = (0..arguments.len()).map(|number| self.probe.result(number, RESULT));
        let answered = self.probe.after_question(&Vec::from_iter([caller].into_iter().chain(results)), true);
        let earlier_start = answered.as_deref().and_then(|turn| Some(turn.split_once(TOOLS[0])?.0));
        let starts = earlier_start.into_iter().chain([start]).map(|start| self.own_start(start));
        let start = starts
            .filter(|own| strip_end(self.own_start(start), own).is_some())
            .min_by_key(|own| own.len())?;
        Some([start, &rest[..end], self.own_end(&rest[end..])].concat())
    }

    /// The text with a placeholder for each id, and with every number the same.
    fn without_ids(&self, text: &str) -> String {
        let mut text = text.to_owned();
        if self.probe.form.ids != IdForm::Named {
            for number in 0..TOOLS.len() {
                text = text.replace(&self.probe.id(number), ID);
            }
        }
        let numbers = atoms(&text).into_iter().filter(|atom| ["1", "2"].contains(&atom.text));
        for start in Vec::from_iter(numbers.map(|atom| atom.start)) {
            text.replace_range(start..=start, "0");
        }
        text
    }
}
