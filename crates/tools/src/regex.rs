//! Reads the regular expressions of JavaScript and Python, which can look around where ours can't.

use regex_syntax::hir::Hir;

/// An expression, with its look-arounds taken out. It matches all that it did, and perhaps more.
pub(crate) struct Relaxed {
    pub(crate) source: String,
    /// Those that stood right after a leading `^`, so that they say something about the whole text.
    pub(crate) leading: Vec<LookAhead>,
}

pub(crate) struct LookAhead {
    pub(crate) source: String,
    pub(crate) is_negative: bool,
}

/// Respells what JavaScript or Python reads in one way, and Rust's libraries in another or not at all.
pub(crate) fn portable(source: &str) -> String {
    let mut portable = String::new();
    let mut rest = source;
    while !rest.is_empty() {
        let unit;
        (unit, rest) = rest.split_at(unit_length(rest));
        match (unit, unit.strip_prefix('[')) {
            (r"\Z", _) => portable.push('$'),
            ("[^]", _) => portable.push_str(r"[\s\S]"),
            (_, Some(class)) => portable.extend(["[", &portable_class(class)]),
            _ => portable.push_str(unit),
        }
    }
    portable
}

/// A bracket opens no class inside another, and a hyphen beside `\w` makes no range.
fn portable_class(class: &str) -> String {
    let is_set = |text: &str| {
        ["\\w", "\\d", "\\s"]
            .iter()
            .any(|set| text.get(..2).is_some_and(|start| start.eq_ignore_ascii_case(set)))
    };
    let mut portable = String::new();
    let mut rest = class;
    let mut previous = "";
    while !rest.is_empty() {
        let unit;
        (unit, rest) = rest.split_at(if rest.starts_with('[') { 1 } else { unit_length(rest) });
        let is_literal = unit == "[" || (unit == "-" && (is_set(previous) || is_set(rest)));
        portable.extend([if is_literal { "\\" } else { "" }, unit]);
        previous = unit;
    }
    portable
}

pub(crate) fn relax(source: &str) -> Relaxed {
    let mut relaxed = Relaxed { source: String::new(), leading: Vec::new() };
    let source = portable(source);
    let mut rest = source.as_str();
    while !rest.is_empty() {
        let opener = ["(?=", "(?!", "(?<=", "(?<!"].into_iter().find(|opener| rest.starts_with(opener));
        let (part, after) = rest.split_at(opener.map_or_else(|| unit_length(rest), |_| group_length(rest)));
        match opener {
            Some(opener @ ("(?=" | "(?!")) if relaxed.source == "^" => {
                let source = part[opener.len()..].strip_suffix(')').unwrap_or_default().to_owned();
                relaxed.leading.push(LookAhead { source, is_negative: opener == "(?!" });
            }
            Some(_) => {}
            None => relaxed.source.push_str(part),
        }
        rest = after;
    }
    relaxed
}

pub(crate) fn parse_without_look_around(source: &str) -> Option<Hir> {
    regex_syntax::parse(&relax(source).source).ok()
}

/// The length of the character, the escape or the class that the text starts with.
fn unit_length(text: &str) -> usize {
    let mut chars = text.char_indices().map(|(at, c)| (at + c.len_utf8(), c));
    let mut end = 0;
    let mut in_class = false;
    while let Some((after, c)) = chars.next() {
        end = if c == '\\' { chars.next().map_or(after, |(after, _)| after) } else { after };
        in_class = (in_class || c == '[') && c != ']';
        if !in_class {
            break;
        }
    }
    end
}

/// The length of the group that the text starts with.
fn group_length(text: &str) -> usize {
    let mut at = 0;
    let mut depth = 0;
    while at < text.len() && (at == 0 || depth > 0) {
        depth += i32::from(text[at..].starts_with('(')) - i32::from(text[at..].starts_with(')'));
        at += unit_length(&text[at..]);
    }
    at
}
