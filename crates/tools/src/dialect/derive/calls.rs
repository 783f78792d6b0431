//! Finds the markup of a call and of a series of calls.

use std::ops::Range;

use serde_json::Value;

use super::Samples;
use crate::dialect::atoms::{is_blank, split_shared_end, split_shared_start, strip_end};
use crate::dialect::{Arguments, Envelope, NAME, Notation, Pattern, Syntax, plain_arguments};
use crate::probe::{ANSWER, KEYS, TOOLS, with_answer};
use crate::reply::literal;

/// Where a call's arguments stand in a sample, and how they are written.
pub(super) struct Span {
    pub(super) range: Range<usize>,
    pub(super) arguments: Arguments,
    pub(super) notation: Notation,
}

impl Samples<'_> {
    pub(in crate::dialect) fn syntax(&self) -> Option<Syntax> {
        let one = self.call(&plain_arguments())?;
        let Span { range, arguments, notation } = json_span(&one).or_else(|| self.fields_span(&one))?;
        let markup =
            |text: &str| TOOLS.iter().fold(self.without_ids(text), |text, name| text.replace(name, NAME));
        let lead = markup(&one[..range.start]);
        let trail = markup(&one[range.end..]);
        let two = self.calls(&[plain_arguments(), plain_arguments()]).filter(|two| two.contains(TOOLS[1]));
        let between =
            two.as_deref().and_then(|two| between_arguments(two, &one[range], &arguments)).map(markup);

        let mut open = "";
        let mut syntax = Syntax { separator: None, ..Syntax::new(&lead, &trail) };
        if let Some(between) = &between {
            let (tail, close) = split_shared_start(&trail, between);
            let (separator, head) = split_shared_end(split_shared_start(between, tail).1, &lead);
            open = strip_end(&lead, head)?.trim_start();
            syntax = Syntax::new(head, tail).within(open, separator, close);
        }
        syntax.opens.extend(self.bridge(&lead).map(|bridge| Pattern::new(&(bridge + open))));
        Some(Syntax { arguments, notation, ..syntax })
    }

    /// What ends the text that comes before a call, where that is a message of its own.
    fn bridge(&self, lead: &str) -> Option<String> {
        let turn = self.without_ids(&self.probe.turn(with_answer(self.caller()))?);
        let between = turn.split_once(ANSWER)?.1.split_once(TOOLS[0])?.0;
        let bridge = strip_end(between, lead.split(NAME).next()?)?;
        let ends_reasoning =
            bridge.trim() == self.frame.reasoning_close && self.frame.answer_opens.is_empty();
        if is_blank(bridge) || ends_reasoning {
            return None;
        }
        Some(bridge.trim_start().to_owned())
    }
}

/// The markup between the arguments of two calls. `written` is how the first call's stand.
fn between_arguments<'t>(two: &'t str, written: &str, arguments: &Arguments) -> Option<&'t str> {
    if let Arguments::Envelope(_) = arguments {
        let rest = &two[json_span(two)?.range.end..];
        return Some(&rest[..json_span(rest)?.range.start]);
    }
    Some(two.split_once(written)?.1.split_once(written)?.0)
}

/// Finds the first call's arguments if they are an object, and the envelope around that if there is one.
fn json_span(text: &str) -> Option<Span> {
    let mut objects = text[..text.find(KEYS[0])?].rmatch_indices('{').map(|(start, _)| {
        let (json, rest) = literal::prefix(&text[start..])?;
        Some((start..text.len() - rest.len(), serde_json::from_str::<Value>(&json).ok()?))
    });
    let (range, _) = objects.next()?.filter(|(_, object)| *object == plain_arguments())?;
    let notation = Notation { python: text[range.clone()].contains('\''), ..Notation::default() };
    Some(match objects.next().flatten().and_then(|(outer, object)| Some((outer, envelope(&object)?))) {
        Some((outer, keys)) => {
            Span { range: outer.start + 1..outer.end, arguments: Arguments::Envelope(keys), notation }
        }
        None => Span { range, arguments: Arguments::Object, notation },
    })
}

fn envelope(object: &Value) -> Option<Envelope> {
    let members = object.as_object()?;
    let name_key = members.keys().find(|key| TOOLS.iter().any(|name| object[key] == *name))?;
    let arguments_key = members.keys().find(|key| object[key] == plain_arguments())?;
    let other_keys = members.keys().filter(|&key| key != name_key && key != arguments_key).cloned().collect();
    Some(Envelope { other_keys, ..Envelope::new(name_key, arguments_key) })
}
