//! Writes the rules for the values that a JSON schema allows.
//!
//! llguidance has a compiler for schemas, but it fixes the order of an object's members, lets a number run on and
//! knows only JSON's notation. What this one can't enforce it leaves to the [check](super::check) at the end.

mod array;
mod object;

use std::collections::{HashMap, HashSet};

use serde_json::Value;

pub(super) use self::object::OtherKeys;
use super::lark::{Item, Lark, any_of, quoted};
use super::members::{Count, Member};
use super::number::Range;
use super::string::{Constraints, Quoting};
use crate::dialect::Notation;
use crate::schema::{Identity, Shape, Types, shapes};

/// The spaces that a level of nesting may add to a line.
const INDENT: usize = 4;
/// Values that are nested deeper share their rules, and may be indented by the most.
const MAX_DEPTH: usize = 5;
const MAX_INDENT: usize = 64;

/// An array or an object in one place.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    depth: usize,
    /// It is a tool's arguments.
    is_call: bool,
}

/// An array or an object whose rule has a name, but no body yet.
struct Unwritten<'a> {
    name: String,
    shape: Shape<'a>,
    place: Place,
}

pub(super) struct ValueWriter<'w, 'l, 'a> {
    pub(super) lark: &'w mut Lark<'l>,
    root: &'a Value,
    notation: &'a Notation,
    /// The rule of each array and object. It is named before it is written, since a schema may refer to itself.
    rules: HashMap<(Identity, Place), String>,
    unwritten: Vec<Unwritten<'a>>,
    /// How many arrays and objects are open, counting the one that is being written.
    pub(super) depth: usize,
    /// The objects whose properties have been counted.
    counted: HashSet<Identity>,
    /// The model is not shown the schema, so it would make keys up for ever wherever that is allowed.
    pub(super) is_unseen: bool,
    pub(super) findings: Findings,
}

#[derive(Default)]
pub(super) struct Findings {
    pub(super) properties: usize,
    /// Why a part of the schema fits no value. The grammar admits any value there.
    pub(super) contradiction: Option<&'static str>,
}

impl<'w, 'l, 'a> ValueWriter<'w, 'l, 'a> {
    pub(super) fn new(lark: &'w mut Lark<'l>, root: &'a Value, notation: &'a Notation) -> Self {
        Self {
            lark,
            root,
            notation,
            rules: HashMap::new(),
            unwritten: Vec::new(),
            is_unseen: false,
            depth: 0,
            counted: HashSet::new(),
            findings: Findings::default(),
        }
    }

    /// Writes the rules that have only been named.
    pub(super) fn finish(mut self) -> Findings {
        while !self.lark.is_full()
            && let Some(Unwritten { name, shape, place }) = self.unwritten.pop()
        {
            self.depth = place.depth;
            let body = if shape.types == Types::ARRAY {
                self.array(&shape)
            } else {
                self.object(&shape, place.is_call)
            };
            self.lark.define(&name, &body);
        }
        self.findings
    }

    pub(super) fn shapes(&self, schemas: &[&'a Value]) -> Vec<Shape<'a>> {
        // Once the grammar is too large to use, reading more of the schema would only take time.
        if self.lark.is_full() { vec![Shape::ANY.only(Types::NULL)] } else { shapes(schemas, self.root) }
    }

    /// A value that fits all of the schemas.
    pub(super) fn value(&mut self, schemas: &[&'a Value]) -> String {
        self.one_of(&self.shapes(schemas))
    }

    pub(super) fn one_of(&mut self, shapes: &[Shape<'a>]) -> String {
        let mut options = Vec::new();
        for shape in shapes {
            match shape.options() {
                Some(values) => options.extend(self.constants(&values)),
                None => self.add_types(shape, &mut options),
            }
        }
        if options.is_empty() {
            self.findings.contradiction.get_or_insert("no value fits it");
            return self.one_of(&[Shape::ANY]);
        }
        self.lark.rule(&options.join(" | "))
    }

    fn add_types(&mut self, shape: &Shape<'a>, options: &mut Vec<String>) {
        let words = [Value::Null, true.into(), false.into()];
        let words = words.iter().filter(|word| shape.types.has(Types::of(word)));
        options.extend(words.map(|word| self.constant(word)));
        if shape.types.has(Types::NUMBER) {
            options.extend(self.number(shape));
        }
        if shape.types.has(Types::STRING) {
            options.extend(self.string(&Constraints::of(shape)));
        }
        for types in [Types::ARRAY, Types::OBJECT].into_iter().filter(|&types| shape.types.has(types)) {
            options.push(self.composite(shape.only(types), false));
        }
    }

    /// The rule for a shape that is only an array or only an object. `is_call` says that it is a tool's arguments.
    pub(super) fn composite(&mut self, shape: Shape<'a>, is_call: bool) -> String {
        let place = Place { depth: MAX_DEPTH.min(self.depth + 1), is_call };
        let name = self.rules.entry((shape.identity(), place)).or_insert_with(|| {
            let name = self.lark.reserve("value");
            self.unwritten.push(Unwritten { name: name.clone(), shape, place });
            name
        });
        name.clone()
    }

    fn number(&mut self, shape: &Shape) -> Option<String> {
        let range = Range::of(shape);
        if range.is_empty() {
            self.findings.contradiction = Some("its minimum is above its maximum");
            return None;
        }
        Some(match range.multiples(shape) {
            Some(mut schema) => {
                schema["x-guidance"]["whitespace_flexible"] = false.into();
                self.lark.rule(&format!("%json {schema}"))
            }
            None => self.lark.terminal(&range.terminal()),
        })
    }

    fn string(&mut self, constraints: &Constraints) -> Option<String> {
        if constraints.length.1.is_some_and(|most| most < constraints.length.0) {
            self.findings.contradiction = Some("its minLength is above its maxLength");
            return None;
        }
        Some(self.quoted_text(|quoting| constraints.expression(quoting)))
    }

    /// A string in each of the notation's kinds of quotes.
    fn quoted_text(&mut self, text: impl Fn(Quoting) -> String) -> String {
        if let Some((open, close)) = &self.notation.delimiters {
            let items = [self.lark.text(open), vec![Item::Text(text(Quoting::Bare))], self.lark.text(close)];
            return self.lark.lazy(&items.concat());
        }
        let python = [Quoting::Python('"'), Quoting::Python('\'')];
        let quotings = if self.notation.python { &python[..] } else { &[Quoting::Json] };
        let options = quotings.iter().map(|&quoting| {
            let quote = quoted(&String::from_iter(quoting.quote()));
            format!("{quote} {} {quote}", text(quoting))
        });
        self.lark.terminal(&any_of(options))
    }

    /// The strings among the values share one terminal.
    fn constants(&mut self, values: &[&Value]) -> Vec<String> {
        let texts: Vec<_> = values.iter().filter_map(|value| value.as_str()).collect();
        let strings = |quoting: Quoting| any_of(texts.iter().map(|text| quoting.text(text)));
        let mut options = Vec::new();
        if !texts.is_empty() {
            options.push(self.quoted_text(strings));
        }
        options.extend(values.iter().filter(|value| !value.is_string()).map(|value| self.constant(value)));
        options
    }

    fn constant(&mut self, value: &Value) -> String {
        match value {
            Value::Null if self.notation.python => "/null|None/".into(),
            Value::Bool(true) if self.notation.python => "/[tT]rue/".into(),
            Value::Bool(false) if self.notation.python => "/[fF]alse/".into(),
            Value::String(text) => self.quoted_text(|quoting| quoting.text(text)),
            Value::Array(items) => {
                let entries = items.iter().enumerate().map(|(index, item)| {
                    let item = self.constant(item);
                    let entry = self.listed(&item, Count::Required);
                    if index == 0 { entry.first } else { entry.later }
                });
                format!(r#""[" {} {}"#, Vec::from_iter(entries).join(" "), self.bracket("]"))
            }
            Value::Object(members) => {
                let members = members.iter().map(|(key, value)| {
                    let key = self.key(key);
                    let value = self.constant(value);
                    self.member(&key, &value, Count::Required)
                });
                let members = members.collect();
                format!(r#""{{" {}"#, self.members(members))
            }
            scalar => quoted(&scalar.to_string()),
        }
    }

    /// Spacing before an entry of the array or object that is being written. It grows with the depth, so that a
    /// model that has lost its way in white space is soon out of it.
    fn line_gap(&mut self) -> String {
        self.indented_gap(self.depth)
    }

    fn indented_gap(&mut self, depth: usize) -> String {
        let indent = if self.depth < MAX_DEPTH { INDENT * (depth + 1) } else { MAX_INDENT };
        self.lark.terminal(&format!(r"/[ \t]{{0,4}}| ?(\r?\n){{1,2}}[ \t]{{0,{indent}}}/"))
    }

    /// A comma or a colon.
    fn sign(&mut self, sign: &str) -> String {
        format!("{} {}", self.lark.terminal(r"/[ \t]{0,2}/"), quoted(sign))
    }

    /// The bracket that closes the array or object that is being written.
    pub(super) fn bracket(&mut self, bracket: &str) -> String {
        format!("{} {}", self.indented_gap(self.depth.saturating_sub(1)), quoted(bracket))
    }

    /// An entry in a list that commas part.
    fn listed(&mut self, entry: &str, count: Count) -> Member {
        let gap = self.line_gap();
        let first = self.lark.rule(&format!("{gap} {entry}"));
        Member { later: format!("{} {first}", self.sign(",")), first, count, escape: None }
    }
}

/// The entries of a list that follow its first `written`, given the range of its length.
fn repeated_after(written: u64, entry: &str, (least, most): (u64, Option<u64>)) -> String {
    let rest = |count: u64| count.saturating_sub(written).min(i32::MAX as u64 - 1);
    match most.map(|most| rest(most.max(least))) {
        Some(0) => String::new(),
        most => {
            format!("({entry}){{{},{}}}", rest(least), most.map(|most| most.to_string()).unwrap_or_default())
        }
    }
}
