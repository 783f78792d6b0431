//! Terminals for the text of strings, as it stands between quotes or bare.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look, Repetition};
use serde_json::Value;

use super::lark::ANY_TEXT;
use super::{cost, string_formats};
use crate::regex::relax;
use crate::schema::Shape;

/// How a string's characters are spelled.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Quoting {
    Bare,
    Json,
    /// Between these quotes, with Python's escapes as well as JSON's.
    Python(char),
}

/// What a schema asks of a string's text. Expressions are for the whole of it.
pub(super) struct Constraints {
    required: Vec<Hir>,
    forbidden: Vec<Hir>,
    pub(super) length: (u64, Option<u64>),
}

impl Constraints {
    /// What can't be enforced is left out.
    pub(super) fn of(shape: &Shape) -> Self {
        let mut constraints = Self::matching(shape.all("pattern").filter_map(Value::as_str));
        constraints.length = shape.count_range("minLength", "maxLength");
        let formats = shape.all("format").filter_map(|format| string_formats::expression(format.as_str()?));
        constraints.required.extend(formats.filter_map(|expression| regex_syntax::parse(&expression).ok()));
        if let Some(options) = shape.options() {
            let texts = options.iter().filter_map(|option| option.as_str());
            constraints
                .required
                .push(Hir::alternation(texts.map(|text| Hir::literal(text.as_bytes())).collect()));
        }
        constraints
    }

    /// Text in which each of the patterns is found.
    pub(super) fn matching<'a>(patterns: impl IntoIterator<Item = &'a str>) -> Self {
        let mut constraints = Self { required: Vec::new(), forbidden: Vec::new(), length: (0, None) };
        for pattern in patterns.into_iter().filter(|pattern| cost::is_affordable_pattern(pattern)) {
            let relaxed = relax(pattern);
            let Some(parsed) = parse(&relaxed.source) else { continue };
            constraints.required.extend(search(&parsed));
            // In one branch of several, a look-ahead says nothing of the others.
            if matches!(parsed.kind(), HirKind::Alternation(_)) {
                continue;
            }
            for look in &relaxed.leading {
                let Some(found) = parse(&format!("^(?:{})", look.source)).as_ref().and_then(search) else {
                    continue;
                };
                if look.is_negative {
                    constraints.forbidden.push(found);
                } else {
                    constraints.required.push(found);
                }
            }
        }
        constraints
    }

    /// Any text that is long enough will do.
    pub(super) fn is_free(&self) -> bool {
        self.required.is_empty() && self.forbidden.is_empty() && self.length.1.is_none()
    }

    /// Any text will do, up to a length that leaves room to quote markup.
    pub(super) fn is_roomy(&self) -> bool {
        const ROOM_CHARS: u64 = 64;
        self.required.is_empty()
            && self.forbidden.is_empty()
            && self.length.1.is_none_or(|most| most > ROOM_CHARS)
    }

    pub(super) fn expression(&self, quoting: Quoting) -> String {
        let (least, most) = self.length;
        let limit = |count: u64| count.min(i32::MAX as u64 - 1);
        let most = most.map(|most| limit(most).to_string()).unwrap_or_default();
        let mut conditions = Vec::new();
        if self.required.is_empty() || self.length != (0, None) {
            conditions.push(match (quoting, self.length) {
                (Quoting::Bare, (0, None)) => ANY_TEXT.into(),
                _ => format!("/({}){{{},{most}}}/", quoting.any_character(), limit(least)),
            });
        }
        conditions.extend(self.required.iter().map(|required| quoting.expression(required)));
        if !self.forbidden.is_empty() {
            // A character has several spellings, and a forbidden text must be known by its only one.
            conditions.push(quoting.expression(&any_text()));
        }
        conditions
            .extend(self.forbidden.iter().map(|forbidden| format!("~{}", quoting.expression(forbidden))));
        format!("({})", conditions.join(" & "))
    }
}

/// As in JSON Schema, `\d` and `\w` are ASCII.
fn parse(pattern: &str) -> Option<Hir> {
    regex_syntax::parse(&llguidance::regex_to_lark(pattern, "dw")).ok()
}

fn any_text() -> Hir {
    let any = Hir::dot(regex_syntax::hir::Dot::AnyChar);
    Hir::repetition(Repetition { min: 0, max: None, greedy: true, sub: Box::new(any) })
}

/// The whole texts in which the expression is found, unless it has an anchor anywhere but at its ends.
fn search(expression: &Hir) -> Option<Hir> {
    let whole = reach(&reach(expression, Look::Start), Look::End);
    whole.properties().look_set().is_empty().then_some(whole)
}

/// Takes the anchor off one end of an expression. Where it has none, any text may stand there.
fn reach(expression: &Hir, anchor: Look) -> Hir {
    let in_order = |inner: Vec<Hir>, outer: Hir| {
        Hir::concat(if anchor == Look::Start {
            [vec![outer], inner].concat()
        } else {
            [inner, vec![outer]].concat()
        })
    };
    let is_anchored = |part: &Hir| part.properties().look_set().contains(anchor);
    match expression.kind() {
        _ if !is_anchored(expression) => in_order(vec![expression.clone()], any_text()),
        HirKind::Look(_) => Hir::empty(),
        HirKind::Capture(group) => reach(&group.sub, anchor),
        HirKind::Alternation(branches) => {
            Hir::alternation(branches.iter().map(|branch| reach(branch, anchor)).collect())
        }
        HirKind::Concat(parts) => {
            let mut inner = parts.clone();
            let outer = inner.remove(if anchor == Look::Start { 0 } else { parts.len() - 1 });
            // An anchor may be doubled, as when a look-ahead is anchored too.
            if matches!(outer.kind(), HirKind::Look(_)) && inner.iter().any(is_anchored) {
                return reach(&Hir::concat(inner), anchor);
            }
            in_order(inner, reach(&outer, anchor))
        }
        _ => expression.clone(),
    }
}

impl Quoting {
    pub(super) fn quote(self) -> Option<char> {
        match self {
            Self::Bare => None,
            Self::Json => Some('"'),
            Self::Python(quote) => Some(quote),
        }
    }

    fn any_character(self) -> String {
        const UNICODE: &str = r"\\u([0-9a-ce-fA-CE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})";
        match self {
            Self::Bare => "(?s:.)".into(),
            Self::Json => format!(r#"[^"\\\x00-\x1F]|\\["\\\/bfnrt]|{UNICODE}"#),
            // Python takes a tab or another control character as it is, and LFM2.5 writes them so.
            Self::Python(quote) => {
                format!(
                    r#"[^{quote}\\\x00\n\r]|\\["'\\\/bfnrt]|{UNICODE}|\\x[0-9a-f]{{2}}|\\U00(0[0-9a-f]|10)[0-9a-f]{{4}}"#
                )
            }
        }
    }

    /// Exactly this text, with its characters beyond ASCII escaped or not.
    pub(super) fn text(self, text: &str) -> String {
        let plain = self.expression(&Hir::literal(text.as_bytes()));
        if self == Self::Bare || text.is_ascii() {
            return plain;
        }
        let spell = |c: char| {
            if c.is_ascii() {
                self.spelling(c)
            } else {
                c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
            }
        };
        format!("({plain} | {})", super::lark::quoted(&text.chars().map(spell).collect::<String>()))
    }

    /// The spellings of the texts that an expression matches. Each character has one.
    fn expression(self, expression: &Hir) -> String {
        let spelled = self.spelled(expression);
        match spelled.kind() {
            HirKind::Empty => super::lark::quoted(""),
            HirKind::Literal(bytes) => super::lark::quoted(&String::from_utf8_lossy(&bytes.0)),
            _ => format!("/{}/", llguidance::regex_to_lark(&spelled.to_string(), "")),
        }
    }

    fn spelled(self, expression: &Hir) -> Hir {
        let Some(quote) = self.quote() else { return expression.clone() };
        let all = |parts: &[Hir]| parts.iter().map(|part| self.spelled(part)).collect();
        match expression.kind() {
            HirKind::Literal(bytes) => Hir::literal(
                String::from_utf8_lossy(&bytes.0)
                    .chars()
                    .map(|c| self.spelling(c))
                    .collect::<String>()
                    .into_bytes(),
            ),
            HirKind::Class(Class::Unicode(class)) => {
                let ranges = [('\0', '\x1F'), (quote, quote), ('\\', '\\')];
                let mut escaped =
                    ClassUnicode::new(ranges.map(|(start, end)| ClassUnicodeRange::new(start, end)));
                let mut plain = class.clone();
                plain.difference(&escaped);
                escaped.intersect(class);
                // Only the control characters that have a letter are worth their place in every class.
                let escapes =
                    escaped.iter().flat_map(|range| range.start()..=range.end()).map(|c| self.spelling(c));
                let escapes = escapes.filter(|escape| escape.len() == 2 || plain.ranges().is_empty());
                let escapes: Vec<_> = escapes.map(|escape| Hir::literal(escape.into_bytes())).collect();
                Hir::alternation([vec![Hir::class(Class::Unicode(plain))], escapes].concat())
            }
            HirKind::Repetition(repeat) => Hir::repetition(repeat.with(self.spelled(&repeat.sub))),
            HirKind::Capture(group) => self.spelled(&group.sub),
            HirKind::Concat(parts) => Hir::concat(all(parts)),
            HirKind::Alternation(parts) => Hir::alternation(all(parts)),
            _ => expression.clone(),
        }
    }

    fn spelling(self, c: char) -> String {
        match c {
            '\\' => r"\\".into(),
            '\n' => r"\n".into(),
            '\r' => r"\r".into(),
            '\t' => r"\t".into(),
            _ if Some(c) == self.quote() => format!("\\{c}"),
            '\0'..='\x1F' => format!("\\u{:04x}", u32::from(c)),
            _ => c.into(),
        }
    }
}
