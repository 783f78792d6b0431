//! The rules for a series of calls in one syntax.

use super::fields::FieldWriter;
use super::lark::{ANY_TEXT, Item, Lark, any_of, is_plain, quoted, text_without};
use super::members::Count;
use super::value::{Findings, ValueWriter};
use crate::dialect::{Arguments, Envelope, Pattern, Piece, Syntax};
use crate::schema::{Shape, Types};
use crate::tool::Tool;

/// The text after which a tag is meant as markup. In quotes or backticks it is only being mentioned.
const BEFORE_CALL: &str = r#"/((?s:.*)[^`'"])?/"#;
/// How a sentence goes on after it has mentioned a tag.
const AFTER_MENTION: &str = r#"/([`'".,;)]| [a-z])(?s:.*)/"#;

#[derive(Clone, Copy)]
pub(super) struct Freedom {
    pub(super) several: bool,
    /// The model may write text as well as calls.
    pub(super) text: bool,
}

pub(super) struct CallWriter<'a> {
    pub(super) syntax: &'a Syntax,
    pub(super) tools: &'a [Tool],
    pub(super) freedom: Freedom,
}

/// The ways to write a series, by where it may stand.
#[derive(Default)]
pub(super) struct Series {
    /// At the start of a message.
    pub(super) alone: Vec<String>,
    /// With the text that comes before it.
    pub(super) after_text: Vec<String>,
    /// Text up to and past a special token that it only mentions.
    pub(super) mentions: Vec<String>,
}

/// What follows the head in a call to one tool.
struct Body {
    arguments: String,
    rest: String,
    after_name: Option<NamedEnvelope>,
}

/// An envelope that starts with the tool's name.
struct NamedEnvelope {
    /// Up to the end of the name.
    start: Vec<Item>,
    /// The rest of it.
    arguments: String,
}

impl CallWriter<'_> {
    /// Adds to `series`, and gives what was found in each tool's schema.
    pub(super) fn write(&self, lark: &mut Lark, series: &mut Series) -> Vec<Findings> {
        // The head's start is the same for every tool, and goes with what comes before it.
        let head = self.syntax.head.trimmed();
        let fixed = head.iter().take_while(|piece| !has_name(piece)).count();
        let shared = head[..fixed]
            .iter()
            .rposition(|piece| matches!(piece, Piece::Text(_)))
            .map_or(0, |last| last + 1);
        let head_start = Pattern(head[..shared].to_vec());
        let head_end = &head[shared..];

        let call = lark.reserve("call");
        let after = lark.reserve("after");
        let mut bodies = Vec::new();
        let mut findings = Vec::new();
        for tool in self.tools {
            let mut values = ValueWriter::new(lark, &tool.schema, &self.syntax.notation);
            // An envelope may stand in a list.
            values.depth = if let Arguments::Envelope(_) = self.syntax.arguments { 2 } else { 0 };
            let (arguments, rest) = self.body(&mut values, tool, &after);
            let after_name = self.after_name(&mut values, tool).filter(|_| self.freedom.text);
            bodies.push(Body { arguments, rest, after_name });
            findings.push(values.finish());
        }
        let named = self.tools.iter().zip(&bodies).map(|(tool, body)| {
            let mut items = if shared == 0 { vec![Item::Gap] } else { Vec::new() };
            items.extend(lark.pieces(head_end, &tool.name));
            format!("{} {} {}", lark.sequence(&items), body.arguments, body.rest)
        });
        let named = any_of(named);
        lark.define(&call, &named);
        let next = self.after_call(lark, &head_start, &call);
        lark.define(&after, &next);

        for open in &self.syntax.opens {
            let lead = open.clone() + &Pattern::gap() + &head_start;
            let items = lark.markup(&lead, "");
            if lead.marker().is_none() {
                series.alone.extend(self.told_by_name(lark, &items, head_end, &bodies));
            } else if !self.freedom.text {
                series.alone.push(format!("{} {call}", lark.sequence(&items)));
            } else {
                // A special token that was refused here could not be written at all.
                let before = if is_plain(&items) { BEFORE_CALL } else { ANY_TEXT };
                let after_text = [&[Item::Text(before.into())], &items[1..]].concat();
                series.after_text.push(format!("{} {call}", lark.lazy(&after_text)));
                if let Item::Rule(token) = &items[1] {
                    series.mentions.push(format!("{ANY_TEXT} {token} {AFTER_MENTION}"));
                }
            }
        }
        findings
    }

    /// Calls with no marker. Until a tool's name has been written, the text may still be an answer.
    fn told_by_name(
        &self,
        lark: &mut Lark,
        lead: &[Item],
        head_end: &[Piece],
        bodies: &[Body],
    ) -> Vec<String> {
        let option = |(tool, body): (&Tool, &Body)| {
            let mut head = [&[Item::Gap], lead, &lark.pieces(head_end, &tool.name)].concat();
            // One name may be the start of another.
            let is_spaced =
                matches!(&self.syntax.head.0[..], [.., Piece::Name, Piece::Gap(space)] if !space.is_empty());
            if is_spaced {
                head.push(Item::Text(r"/[ \n]/".into()));
            }
            if !self.freedom.text {
                return format!("{} {} {}", lark.sequence(&head), body.arguments, body.rest);
            }
            match &body.after_name {
                Some(NamedEnvelope { start, arguments }) if is_plain(&head) => {
                    format!("{} {arguments} {}", lark.lazy(&[&head[..], start].concat()), body.rest)
                }
                _ => format!("{} {} {}", lark.lazy(&head), body.arguments, body.rest),
            }
        };
        self.tools.iter().zip(bodies).map(option).collect()
    }

    /// The envelope that starts with the tool's name, if a call may start with no marker.
    fn after_name<'a>(
        &'a self,
        values: &mut ValueWriter<'_, '_, 'a>,
        tool: &'a Tool,
    ) -> Option<NamedEnvelope> {
        let Arguments::Envelope(keys) = &self.syntax.arguments else { return None };
        self.syntax.leads().find(|lead| lead.marker().is_none())?;
        let text = |text: &str| [Item::Gap, Item::Text(quoted(text))];
        let start = [text(&quoted(&keys.name_key)), text(":"), text(&quoted(&tool.name))].concat();
        let key = values.key(&keys.arguments_key);
        let arguments = arguments(values, tool);
        let member = values.member(&key, &arguments, Count::Required);
        Some(NamedEnvelope { start, arguments: format!("{} {}", member.later, values.bracket("}")) })
    }

    /// A call's arguments, and then its tail and all that follows.
    fn body<'a>(
        &'a self,
        values: &mut ValueWriter<'_, '_, 'a>,
        tool: &'a Tool,
        after: &str,
    ) -> (String, String) {
        let syntax = self.syntax;
        let arguments = match &syntax.arguments {
            Arguments::Object => {
                let gap = values.lark.gap();
                let arguments = arguments(values, tool);
                values.lark.rule(&format!("{gap} {arguments}"))
            }
            Arguments::Envelope(keys) => envelope(values, keys, tool),
            Arguments::Fields(fields) => {
                let shapes = object_shapes(values, tool);
                let mut writer = FieldWriter { values, syntax, fields, is_strict: tool.strict };
                return (
                    any_of(shapes.iter().map(|shape| writer.write(shape, &tool.name, after))),
                    String::new(),
                );
            }
        };
        let tail = values.lark.markup(&syntax.tail, &tool.name);
        (arguments, format!("{} {after}", values.lark.sequence(&tail)))
    }

    /// Another call, or the end of the series. The reply may end anywhere in that, since the last of the
    /// template's closers may be one that stops the model.
    fn after_call(&self, lark: &mut Lark, head_start: &Pattern, call: &str) -> String {
        let Syntax { separator, close, .. } = self.syntax;
        let mut options = Vec::new();
        if self.freedom.several
            && let Some(separator) = separator
        {
            let lead = lark.markup(&(separator.clone() + &Pattern::gap() + head_start), "");
            options.push(format!("{} {call}", lark.lazy(&lead)));
        }
        let close = lark.markup(close, "");
        let ends = (0..=close.len()).filter(|&end| close.get(end).is_none_or(|next| *next == Item::Gap));
        options.extend(ends.map(|end| lark.sequence(&[&close[..end], &[Item::Gap]].concat())));
        let lead = self.syntax.leads().next().unwrap_or_default();
        if self.freedom.text
            && self.freedom.several
            && let Some(marker) = lead.marker()
        {
            let words = format!(r"/[^\s<\[\]{{}},;`]/ {}", text_without(&quoted(marker)));
            options.push(lark.sequence(&[&close[..], &[Item::Gap, Item::Text(words)]].concat()));
        }
        any_of(options)
    }
}

fn has_name(piece: &Piece) -> bool {
    match piece {
        Piece::Either(options) => options.iter().any(|option| option.0.iter().any(has_name)),
        piece => *piece == Piece::Name,
    }
}

fn object_shapes<'a>(values: &mut ValueWriter<'_, '_, 'a>, tool: &'a Tool) -> Vec<Shape<'a>> {
    let mut shapes = values.shapes(&[&tool.schema]);
    shapes.retain(|shape| shape.types.has(Types::OBJECT));
    if shapes.is_empty() {
        values.findings.contradiction = Some("no object fits it");
        shapes.push(Shape::ANY);
    }
    shapes
}

fn arguments<'a>(values: &mut ValueWriter<'_, '_, 'a>, tool: &'a Tool) -> String {
    any_of(object_shapes(values, tool).iter().map(|shape| values.composite(shape.only(Types::OBJECT), true)))
}

/// The members of the object that holds a call, and its closing brace.
fn envelope<'a>(values: &mut ValueWriter<'_, '_, 'a>, keys: &Envelope, tool: &'a Tool) -> String {
    let name = values.key(&tool.name);
    let arguments = arguments(values, tool);
    let word = values.lark.terminal(r#"/"[A-Za-z0-9_-]{0,64}"|0|[1-9][0-9]{0,5}/"#);
    let mut member = |key: &str, value: &str, count| {
        let key = values.key(key);
        values.member(&key, value, count)
    };
    let mut members = vec![
        member(&keys.name_key, &name, Count::Required),
        member(&keys.arguments_key, &arguments, Count::Required),
    ];
    for key in &keys.other_keys {
        members.push(member(key, &word, Count::Optional));
    }
    values.members(members)
}
