//! Python's methods on strings, lists and dicts, beyond those that minijinja's `pycompat` has right.
//!
//! None of them changes its receiver: transformers' sandbox forbids `append`, `update` and the like.

use minijinja::value::{Rest, Tuple, ValueKind};
use minijinja::{Error, State, Value};

use crate::budget::pay;
use crate::builtins::bind;
use crate::filters;
use crate::jinja::invalid;
use crate::repr::to_str;

/// What one part of a split string takes, beside its text.
const PART_BYTES: usize = 64;
/// Rust's own formatting panics at a precision over 65,535.
const MAX_FIELD_WIDTH: usize = 10_000;

pub(crate) fn call(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    use ValueKind::{Iterable, Map, Seq};
    let answer = match (value.as_str(), value.kind(), method) {
        (Some(text), ..) => string_method(state, text, method, args)?,
        (_, Map | Seq | Iterable, "copy") => Some(value.clone()),
        (_, Seq | Iterable, "index" | "count") => {
            let [wanted] = bind(args, ["value"])?;
            let wanted = wanted.unwrap_or(Value::from(()));
            state.consume_fuel(value.len().unwrap_or(0) as u64)?;
            let mut places = value.try_iter()?.enumerate().filter(|(_, item)| *item == wanted);
            let found =
                if method == "count" { Some(places.count()) } else { places.next().map(|(at, _)| at) };
            Some(found.ok_or_else(|| invalid("the value is not in the list"))?.into())
        }
        _ => None,
    };
    answer
        .map_or_else(|| minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args), Ok)
}

fn string_method(state: &State, text: &str, method: &str, args: &[Value]) -> Result<Option<Value>, Error> {
    pay(state, 1, text.len())?;
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => {
            let [chars] = bind(args, ["chars"])?;
            let chars = chars.as_ref().map(string).transpose()?;
            pay(state, text.len(), chars.map_or(0, str::len) / 64)?;
            let strips = |c| chars.map_or(is_space(c), |chars| chars.contains(c));
            let text = if method == "rstrip" { text } else { text.trim_start_matches(strips) };
            if method == "lstrip" { text } else { text.trim_end_matches(strips) }.into()
        }
        "split" | "rsplit" => {
            let [separator, most] = bind(args, ["sep", "maxsplit"])?;
            let most = most.and_then(|most| most.as_usize()).unwrap_or(usize::MAX);
            let separator = separator.as_ref().map(string).transpose()?;
            let cuts =
                separator.map_or_else(|| text.matches(is_space).count(), |cut| text.matches(cut).count());
            pay(state, cuts.min(most), PART_BYTES)?;
            split(text, separator, most, method == "rsplit")?.into_iter().collect()
        }
        "splitlines" => {
            let [keep_ends] = bind(args, ["keepends"])?;
            lines(state, text, keep_ends.is_some_and(|flag| flag.is_true()))?.into_iter().collect()
        }
        "partition" | "rpartition" => {
            let separator = only_string(args)?;
            let (parts, missing) = match method {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            Tuple::from(parts.map_or(missing, |(head, tail)| [head, separator, tail]).map(Value::from)).into()
        }
        "removeprefix" => text.strip_prefix(only_string(args)?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(only_string(args)?).unwrap_or(text).into(),
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => {
            search(text, method, args)?
        }
        "ljust" | "rjust" | "center" | "zfill" => pad(state, text, method, args)?.into(),
        "join" => {
            let [items] = bind(args, ["iterable"])?;
            filters::join(state, &items.unwrap_or_default(), Rest(vec![Value::from(text).into()]))?.into()
        }
        "format" => {
            pay_for_format(state, text, '{', args)?;
            return Ok(None);
        }
        "title" => title(text).into(),
        "casefold" => text.to_lowercase().replace('ß', "ss").into(),
        _ => return Ok(None),
    }))
}

/// Pays for the most that formatting could write: every field as long as the longest argument or width.
pub(crate) fn pay_for_format(state: &State, text: &str, opener: char, args: &[Value]) -> Result<(), Error> {
    if !has_ascii_keys(text, opener) {
        return Err(invalid("a key in a format must be ASCII"));
    }
    let specifications = text.char_indices().filter_map(|(at, c)| match (opener, c) {
        ('%', '%' | ')') => Some(printf_flags(&text[at + 1..])),
        ('{', ':') => brace_specification(&text[at + 1..]),
        _ => None,
    });
    let numbers = specifications.flat_map(|text| text.split(|c: char| !c.is_ascii_digit()));
    let mut longest = numbers.filter_map(|digits| digits.parse().ok()).max().unwrap_or(0);
    if longest > MAX_FIELD_WIDTH {
        return Err(invalid(format!("a field's width and precision may be {MAX_FIELD_WIDTH} at most")));
    }
    for arg in args {
        longest = to_str(state, arg)?.len().max(longest);
        pay(state, 1, longest)?;
    }
    pay(state, text.matches(opener).count(), longest)
}

/// minijinja steps through the key of `%(key)s` or `{0[key]}` by bytes, and panics within a wider character.
fn has_ascii_keys(text: &str, opener: char) -> bool {
    let mut chars = text.chars().peekable();
    let mut in_field = false;
    while let Some(c) = chars.next() {
        let closer = match (opener, c) {
            _ if c == opener && chars.next_if_eq(&opener).is_some() => continue,
            ('%', '%') if chars.peek() == Some(&'(') => ')',
            ('{', '[') if in_field => ']',
            ('{', '{' | '}' | ':') => {
                in_field = c == '{';
                continue;
            }
            _ => continue,
        };
        if !chars.by_ref().take_while(|&c| c != closer).all(|c| c.is_ascii()) {
            return false;
        }
    }
    true
}

/// The flags, width and precision at the start of the text.
fn printf_flags(text: &str) -> &str {
    &text[..text.len() - text.trim_start_matches(|c: char| c.is_ascii_digit() || "#- +.".contains(c)).len()]
}

/// The text up to the brace that closes its field, if all of that could be a format specification.
fn brace_specification(text: &str) -> Option<&str> {
    // The first character may be a fill, and so anything.
    let rest = text.get(text.chars().next()?.len_utf8()..)?;
    let rest = rest.trim_start_matches(|c: char| c.is_ascii_digit() || "<>=^+- z#,_.".contains(c));
    let closes = rest.chars().take(2).any(|c| c == '}');
    if closes { Some(&text[..text.len() - rest.len()]) } else { None }
}

fn string(value: &Value) -> Result<&str, Error> {
    value.as_str().ok_or_else(|| invalid(format!("expected a string, not {}", value.kind())))
}

fn only_string(args: &[Value]) -> Result<&str, Error> {
    let [value] = args else { return Err(invalid("expected one argument")) };
    string(value)
}

/// Python counts the four separator controls as white space too.
fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

fn split<'a>(text: &'a str, separator: Option<&str>, most: usize, back: bool) -> Result<Vec<&'a str>, Error> {
    let mut parts = Vec::new();
    match separator {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if back => parts.extend(text.rsplitn(most.saturating_add(1), separator)),
        Some(separator) => parts.extend(text.splitn(most.saturating_add(1), separator)),
        None => {
            let mut rest = text;
            loop {
                rest = if back { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
                let cut = if back {
                    rest.rsplit_once(is_space).map(|(a, b)| (b, a))
                } else {
                    rest.split_once(is_space)
                };
                let Some((word, others)) = cut else { break };
                if parts.len() >= most {
                    break;
                }
                parts.push(word);
                rest = others;
            }
            parts.extend(Some(rest).filter(|rest| !rest.is_empty()));
        }
    }
    if back {
        parts.reverse();
    }
    Ok(parts)
}

pub(crate) fn lines<'a>(state: &State, mut text: &'a str, keep_ends: bool) -> Result<Vec<&'a str>, Error> {
    let ends_line = |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while let Some((at, ending)) = text.match_indices(ends_line).next() {
        pay(state, 1, PART_BYTES)?;
        let next = at + if text[at..].starts_with("\r\n") { 2 } else { ending.len() };
        lines.push(&text[..if keep_ends { next } else { at }]);
        text = &text[next..];
    }
    lines.extend(Some(text).filter(|rest| !rest.is_empty()));
    Ok(lines)
}

/// The methods that look for a string between two optional positions, which count characters.
fn search(text: &str, method: &str, args: &[Value]) -> Result<Value, Error> {
    let [wanted, start, end] = bind(args, ["sub", "start", "end"])?;
    let wanted = wanted.unwrap_or_default();
    let offset = |position: Value| -> Result<usize, Error> {
        let position = i64::try_from(position)?;
        let mut starts = text.char_indices().map(|(at, _)| at);
        Ok(match usize::try_from(position) {
            Ok(position) => starts.nth(position).unwrap_or(text.len()),
            Err(_) => starts.nth_back(position.unsigned_abs() as usize - 1).unwrap_or(0),
        })
    };
    let start = start.map_or(Ok(0), offset)?;
    let window = text.get(start..end.map_or(Ok(text.len()), offset)?).unwrap_or_default();

    let found = match method {
        "startswith" | "endswith" => {
            let options = if wanted.is_tuple() { wanted.try_iter()?.collect() } else { vec![wanted] };
            let options: Vec<&str> = options.iter().map(string).collect::<Result<_, _>>()?;
            let test = |option| {
                if method == "endswith" { window.ends_with(option) } else { window.starts_with(option) }
            };
            return Ok(options.into_iter().any(test).into());
        }
        "count" => return Ok(window.matches(string(&wanted)?).count().into()),
        "find" | "index" => window.find(string(&wanted)?),
        _ => window.rfind(string(&wanted)?),
    };
    match found {
        Some(at) => Ok(text[..start + at].chars().count().into()),
        None if method.ends_with("find") => Ok((-1).into()),
        None => Err(invalid("the substring was not found")),
    }
}

fn pad(state: &State, text: &str, method: &str, args: &[Value]) -> Result<String, Error> {
    let [width, fill] = bind(args, ["width", "fillchar"])?;
    let width = width.map_or(Ok(80), i64::try_from)?.max(0) as usize;
    let fill = fill.as_ref().map_or(Ok(" "), string)?;
    let missing = width.saturating_sub(text.chars().count());
    pay(state, missing, fill.len().max(1))?;
    let left = match method {
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            return Ok([sign, &"0".repeat(missing), digits].concat());
        }
        "ljust" => 0,
        "rjust" => missing,
        // CPython puts the odd space on the left when the width is odd too.
        _ => missing / 2 + (missing & width & 1),
    };
    Ok([&fill.repeat(left), text, &fill.repeat(missing - left)].concat())
}

/// Unlike Jinja's filter, the method starts a word after anything that has no case.
fn title(text: &str) -> String {
    let mut titled = String::new();
    let mut in_word = false;
    for c in text.chars() {
        if in_word {
            titled.extend(c.to_lowercase())
        } else {
            titled.extend(c.to_uppercase())
        }
        in_word = c.is_lowercase() || c.is_uppercase();
    }
    titled
}
