//! Chooses among the ways to read a call whose values hold the dialect's own tags.
//!
//! Each place where a value could end is tried. A reading has a cost for whatever is odd about it, and the
//! cheapest wins; of two that cost the same, the one whose values end first.

use super::cursor::Cursor;
use super::fields::{End, FieldReader, Next, skip_padding, without_padding};
use crate::dialect::{Pattern, Wrapper};

/// A value opens more tags than it closes, or closes more than it opens.
const UNBALANCED_VALUE: usize = 1;
/// The model forgot a closer. A reading that the template would render as it stands is likelier.
const FORGOTTEN_CLOSER: usize = 2;
/// An argument is missing, repeated or forbidden, or closers are left over in the text after the call.
const INVALID_CALL: usize = 4;

/// The number of readings can double with each tag, so the search has a budget, in bytes that it looks at.
const BUDGET: usize = 16 << 20;
/// What trying one place counts for, besides the text before it.
const PLACE_COST: usize = 256;
const MAX_FIELDS: usize = 128;

pub(super) struct Reading<'a> {
    pub(super) first_value: &'a str,
    /// Keys, and their values as JSON.
    pub(super) later_fields: Vec<(&'a str, String)>,
    /// The place after the call's tail.
    pub(super) end: usize,
}

/// Reads the rest of a call, from the start of the text value of the last of the `used` keys. The reply is over.
pub(super) fn best<'a>(
    reader: &FieldReader<'a>,
    start: Cursor<'a>,
    wrapper: &'a Wrapper,
    used: &[&'a str],
) -> Option<Reading<'a>> {
    let mut search = Search { reader, keys: used.to_vec(), values: Vec::new(), best: None, budget: BUDGET };
    search.text_value(start, wrapper, 0);
    search.best.map(|(_, reading)| reading)
}

enum Value<'a> {
    Text(&'a str),
    Json(String),
}

struct Search<'r, 'a> {
    reader: &'r FieldReader<'a>,
    /// The reading so far. The last keys are those of the values.
    keys: Vec<&'a str>,
    values: Vec<Value<'a>>,
    best: Option<(usize, Reading<'a>)>,
    budget: usize,
}

impl<'a> Search<'_, 'a> {
    fn can_win(&self, cost: usize) -> bool {
        self.budget > 0 && self.best.as_ref().is_none_or(|(best, _)| cost < *best)
    }

    fn spend(&mut self, bytes: usize) {
        self.budget = self.budget.saturating_sub(bytes);
    }

    /// Tries each end for the text value that starts here.
    fn text_value(&mut self, start: Cursor<'a>, wrapper: &'a Wrapper, cost: usize) {
        let reader = self.reader;
        let tags = reader.tags(wrapper);
        let mut balance = Balance::new(reader, wrapper);
        let mut cursor = start;
        while self.can_win(cost) {
            let from = cursor.at;
            let tag = cursor.seek(&tags).unwrap_or_default();
            self.spend(PLACE_COST + cursor.at - from);
            let Some(tag) = tag else { return };
            let text = without_padding(&start.text[start.at..cursor.at], wrapper);
            let mut after = cursor;
            let (next, slip) = match tag {
                0 => (reader.after_value(&mut after, wrapper), 0),
                _ => (reader.next(&mut after, &Pattern::default()), FORGOTTEN_CLOSER),
            };
            if let Ok(next) = next {
                let unbalanced = if balance.is_even() { 0 } else { UNBALANCED_VALUE };
                self.go_on(Value::Text(text), after, next, wrapper, cost + slip + unbalanced);
            }
            balance.count(tags[tag]);
            cursor.at += tags[tag].len();
        }
    }

    /// Takes a value, and reads on from what follows it. `wrapper` is that of the latest text value.
    fn go_on(
        &mut self,
        value: Value<'a>,
        cursor: Cursor<'a>,
        next: Next<'a>,
        wrapper: &'a Wrapper,
        cost: usize,
    ) {
        self.values.push(value);
        match next {
            Next::End(end) => self.end(cursor, end, wrapper, cost),
            Next::Field { key, wrapper: own } if self.values.len() < MAX_FIELDS => {
                let is_invalid = self.keys.contains(&key) || self.reader.forbids(key);
                self.keys.push(key);
                self.field(cursor, own, wrapper, cost + if is_invalid { INVALID_CALL } else { 0 });
                self.keys.pop();
            }
            Next::Field { .. } => {}
        }
        self.values.pop();
    }

    fn field(&mut self, mut cursor: Cursor<'a>, own: &'a Wrapper, latest: &'a Wrapper, cost: usize) {
        if !self.can_win(cost) {
            return;
        }
        let key = self.keys[self.keys.len() - 1];
        let mut after = cursor;
        let typed = self.reader.typed_value(&mut after, key, own);
        self.spend(after.at - cursor.at);
        match typed {
            Ok((json, next)) => self.go_on(Value::Json(json), after, next, latest, cost),
            Err(_) if own.holds_bare_text && skip_padding(&mut cursor, own).is_ok() => {
                let is_mistyped = self
                    .reader
                    .signature
                    .parameter(key)
                    .is_some_and(|parameter| !parameter.types.has(crate::schema::Types::STRING));
                self.text_value(cursor, own, cost + if is_mistyped { INVALID_CALL } else { 0 });
            }
            Err(_) => {}
        }
    }

    fn end(&mut self, cursor: Cursor<'a>, end: End, wrapper: &Wrapper, mut cost: usize) {
        cost += INVALID_CALL * self.reader.missing(&self.keys);
        cost += if end == End::Unclosed { FORGOTTEN_CLOSER } else { 0 };
        if self.can_win(cost) && self.reader.stray_closer_follows(cursor, wrapper, end) == Ok(true) {
            cost += INVALID_CALL;
        }
        let (true, [Value::Text(first_value), later @ ..]) = (self.can_win(cost), &self.values[..]) else {
            return;
        };
        let json = |value: &Value| match value {
            Value::Text(text) => serde_json::Value::from(*text).to_string(),
            Value::Json(json) => json.clone(),
        };
        let keys = self.keys[self.keys.len() - later.len()..].iter().copied();
        let later_fields = keys.zip(later.iter().map(json)).collect();
        self.best = Some((cost, Reading { first_value, later_fields, end: cursor.at }));
    }
}

/// Counts the fields that a value opens and closes. A quoted example of a call closes as many as it opens.
struct Balance<'a> {
    open: Option<&'a str>,
    close: Option<&'a str>,
    depth: isize,
}

impl<'a> Balance<'a> {
    fn new(reader: &FieldReader<'a>, wrapper: &'a Wrapper) -> Self {
        Self { open: reader.fields.open.marker(), close: wrapper.close.first_text(), depth: 0 }
    }

    fn count(&mut self, tag: &str) {
        self.depth += isize::from(self.open == Some(tag)) - isize::from(self.close == Some(tag));
    }

    fn is_even(&self) -> bool {
        // Where one sign both opens and closes a string, they come in pairs.
        if self.open.is_some() { self.depth == 0 } else { self.depth % 2 == 0 }
    }
}
