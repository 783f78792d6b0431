//! The rules for arguments that each have markup of their own.
//!
//! A string is bare text there, and may hold the dialect's own tags. Once it does, or once its closer is followed
//! by something else than the schema expects, no grammar can tell where it ends. The rest of the reply is then
//! left free: the reader finds the best reading of it, and a strict tool's arguments are checked at the end.

use super::lark::{ANY_TEXT, Item, any_of, is_plain, quoted};
use super::members::{Count, Member, Placed, in_any_order};
use super::number::Range;
use super::string::{Constraints, Quoting};
use super::value::{OtherKeys, ValueWriter};
use crate::dialect::{Fields, Padding, Piece, Syntax, Wrapper};
use crate::schema::{Shape, Types};

pub(super) struct FieldWriter<'f, 'w, 'l, 'a> {
    pub(super) values: &'f mut ValueWriter<'w, 'l, 'a>,
    pub(super) syntax: &'a Syntax,
    pub(super) fields: &'a Fields,
    /// Markup after a string is taken at its word, so that a missing or a made-up argument can be prevented.
    pub(super) is_strict: bool,
}

impl<'a> FieldWriter<'_, '_, '_, 'a> {
    /// The arguments, the call's tail and then `after`.
    pub(super) fn write(&mut self, shape: &Shape<'a>, name: &str, after: &str) -> String {
        let mut members = Vec::new();
        for (property, shapes) in self.values.properties(shape) {
            let count = if property.is_required { Count::Required } else { Count::Optional };
            members.push(self.member(&quoted(property.key), &shapes, count));
        }
        let unlisted: String =
            shape.properties().iter().map(|property| format!(" & ~{}", quoted(property.key))).collect();
        for OtherKeys { keys, schemas, count } in self.values.other_keys(shape, true) {
            let key = format!(r"({} & /[\w.-]{{1,64}}/{unlisted})", keys.expression(Quoting::Bare));
            members.push(self.member(&key, &self.values.shapes(&schemas), count));
        }
        let lark = &mut *self.values.lark;
        let tail = lark.markup(&self.syntax.tail, name);
        let tail = if self.is_strict { lark.lazy(&tail) } else { lark.sequence(&tail) };
        let end = format!("{tail} {after}");
        in_any_order(lark, members, Some(&end), &end)
    }

    /// What every wrapper opens with. It goes with the key, whose terminal has to end on fixed text.
    fn shared_opening(&self) -> String {
        let mut openings =
            self.fields.wrappers.iter().map(|wrapper| wrapper.open.first_text().unwrap_or_default());
        let first = openings.next().unwrap_or_default();
        let shared = |shared: &'a str, other: &str| {
            let same = shared.chars().zip(other.chars()).take_while(|(a, b)| a == b);
            &shared[..same.map(|(c, _)| c.len_utf8()).sum::<usize>()]
        };
        openings.fold(first, shared).to_owned()
    }

    fn member(&mut self, key: &str, shapes: &[Shape<'a>], count: Count) -> Member {
        let shared = self.shared_opening();
        let mut values = Vec::new();
        let mut escapes = Vec::new();
        for wrapper in &self.fields.wrappers {
            let mut opening = wrapper.open.trimmed().to_vec();
            if let Some(Piece::Text(text)) = opening.first_mut() {
                text.drain(..shared.len());
            }
            let opening = self.values.lark.pieces(&opening, "");
            self.add_values(wrapper, &opening, shapes, &mut values, &mut escapes);
        }
        if values.is_empty() {
            self.values.findings.contradiction.get_or_insert("no value fits it");
            return self.member(key, &[Shape::ANY], count);
        }
        let lark = &mut *self.values.lark;
        let mut head = lark.markup(&self.fields.open, "");
        if self.fields.open.is_blank() {
            head.push(Item::Gap);
        }
        head.push(Item::Text(key.into()));
        head.extend(lark.text(&shared));
        let later_head = [lark.markup(&self.fields.separator, ""), head.clone()].concat();
        let heads = Placed { first: lark.lazy(&head), later: lark.lazy(&later_head) };
        let mut followed_by = |options: Vec<String>| {
            let rule = lark.rule(&any_of(options));
            Placed { first: format!("{} {rule}", heads.first), later: format!("{} {rule}", heads.later) }
        };
        let Placed { first, later } = followed_by(values);
        let escape = if escapes.is_empty() { None } else { Some(followed_by(escapes)) };
        Member { first, later, count, escape }
    }

    /// Adds the ways to write a value in this wrapper, and those that leave the rest of the reply free.
    fn add_values(
        &mut self,
        wrapper: &Wrapper,
        opening: &[Item],
        shapes: &[Shape<'a>],
        values: &mut Vec<String>,
        escapes: &mut Vec<String>,
    ) {
        let close = self.values.lark.pieces(wrapper.close.trimmed(), "");
        let takes_quotes = !wrapper.holds_bare_text && self.syntax.notation.delimiters.is_none();
        let types = if takes_quotes { wrapper.types | Types::STRING } else { wrapper.types };
        let shapes: Vec<_> = shapes
            .iter()
            .map(|shape| shape.only(types))
            .filter(|shape| shape.value_types() != Types::NONE)
            .collect();
        let (strings, others): (Vec<_>, Vec<_>) = shapes
            .iter()
            .partition(|shape| wrapper.holds_bare_text && shape.value_types().has(Types::STRING));

        if strings.iter().any(|shape| shape.options().is_none() && Constraints::of(shape).is_free()) {
            // Any other value is some text too.
            let least = strings.iter().map(|shape| Constraints::of(shape).length.0).min().unwrap_or(0);
            let text = self
                .padded(wrapper, if least == 0 { ANY_TEXT.into() } else { format!("/(?s:.{{{least},}})/") });
            let value = self.values.lark.lazy(&[opening, &[text], &close].concat());
            escapes.extend(self.escapes(&value, opening, &close));
            values.push(value);
            return;
        }
        for shape in &strings {
            let text = match shape.options() {
                Some(options) => any_of(options.iter().filter_map(|option| option.as_str()).map(quoted)),
                None => Constraints::of(shape).expression(Quoting::Bare),
            };
            let text = self.padded(wrapper, text);
            let value = self.values.lark.lazy(&[opening, &[text], &close].concat());
            if Constraints::of(shape).is_roomy() {
                escapes.extend(self.escapes(&value, opening, &close));
            }
            values.push(value);
        }
        let typed = strings
            .iter()
            .map(|shape| shape.only(Types::ALL.without(Types::STRING)))
            .chain(others.into_iter().cloned());
        let typed: Vec<_> = typed.filter(|shape| shape.value_types() != Types::NONE).collect();
        if typed.is_empty() {
            return;
        }
        let value = self.values.one_of(&typed);
        let mut items = [opening, &[Item::Gap, Item::Rule(value)]].concat();
        if !close.is_empty() {
            items.push(Item::Gap);
            items.extend_from_slice(&close);
        }
        values.push(self.values.lark.sequence(&items));
        // The lexer follows a string's terminal for as long as it can, and would lose a value that starts alike.
        if strings.iter().any(|shape| shape.options().is_none()) {
            let text = self.padded(wrapper, any_of(typed.iter().flat_map(as_text)));
            values.push(self.values.lark.lazy(&[opening, &[text], &close].concat()));
        }
    }

    fn padded(&mut self, wrapper: &Wrapper, text: String) -> Item {
        Item::Text(match &wrapper.padding {
            _ if text == ANY_TEXT => text,
            Padding::Exactly { before, after } => format!("{}? {text} {}?", quoted(before), quoted(after)),
            Padding::Any => format!("{0} {text} {0}", self.values.lark.gap()),
        })
    }

    /// The ways in which a free string takes in the rest of the reply. A special token can't be mistaken for text,
    /// so there are none where one closes it.
    fn escapes(&mut self, value: &str, opening: &[Item], close: &[Item]) -> Vec<String> {
        if !is_plain(close) {
            return Vec::new();
        }
        let lark = &mut *self.values.lark;
        let more = lark
            .special_tokens(&self.syntax.texts())
            .map(|tokens| format!("({tokens} {ANY_TEXT})*"))
            .unwrap_or_default();
        let mut expected = Vec::new();
        for pattern in
            [&self.fields.open, &self.syntax.tail].into_iter().filter(|pattern| pattern.marker().is_some())
        {
            let items = lark.markup(pattern, "");
            if is_plain(&items) {
                expected.push(lark.joined(&items));
            }
        }
        let rest = if self.is_strict && !expected.is_empty() {
            lark.terminal(&format!("/(?s:.+)/ & ~({} {ANY_TEXT})", any_of(expected)))
        } else {
            lark.terminal("/(?s:.+)/")
        };
        let mut escapes = vec![format!("{value} {rest} {more}")];
        let field_open =
            self.fields.open.marker().map(|marker| lark.text(marker)).filter(|items| is_plain(items));
        if let Some(field_open) = field_open {
            let tagged = lark.lazy(&[opening, &[Item::Text(ANY_TEXT.into())], &field_open].concat());
            escapes.push(format!("{tagged} {ANY_TEXT} {more}"));
        }
        escapes
    }
}

/// Terminals for a shape's values other than strings. What is inside an array or an object is left free.
fn as_text(shape: &Shape) -> Vec<String> {
    let texts = [
        (Types::NULL, "/null|None/".to_owned()),
        (Types::BOOLEAN, "/[tT]rue|[fF]alse/".into()),
        (Types::NUMBER, format!("({})", Range::of(shape).terminal())),
        (Types::ARRAY, r"/\[(?s:.*)\]/".into()),
        (Types::OBJECT, r"/\{(?s:.*)\}/".into()),
    ];
    texts.into_iter().filter(|(types, _)| shape.value_types().has(*types)).map(|(_, text)| text).collect()
}
