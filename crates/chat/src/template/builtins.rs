//! The functions that transformers gives templates, and Jinja2's filters and tests where minijinja differs.

use std::fmt;

use jiff::civil::DateTime;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};

use super::jinja::invalid;
use super::operators::is_namespace;
use super::repr::to_str;
use super::{json, methods};

/// The text of a template's `raise_exception`.
#[derive(Debug)]
pub(super) struct Refusal(String);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

pub(super) fn install(env: &mut Environment, now: Option<DateTime>) {
    env.set_formatter(|out, state, value| Ok(out.write_str(&to_str(state, value)?)?));
    env.set_unknown_method_callback(methods::call);

    env.remove_global("debug");
    env.add_function("raise_exception", |state: &State, message: &Value| -> Result<Value, Error> {
        Err(invalid("raise_exception").with_source(Refusal(to_str(state, message)?)))
    });
    env.add_function("strftime_now", move |format: &str| {
        strftime(now.unwrap_or_else(|| jiff::Zoned::now().datetime()), format)
    });
    env.add_function("joiner", minijinja_contrib::globals::joiner);
    env.add_function("cycler", |items: Rest<Value>| minijinja_contrib::globals::cycler(items.0));

    env.add_filter("tojson", json::tojson);
    env.add_filter("join", join);
    env.add_filter("truncate", truncate);
    env.add_filter("striptags", minijinja_contrib::filters::striptags);
    env.add_filter("string", |state: &State, value: &Value| {
        if value.is_safe() { Ok(value.clone()) } else { to_str(state, value).map(Value::from) }
    });
    env.add_filter("safe", |state: &State, value: &Value| to_str(state, value).map(Value::from_safe_string));
    env.add_filter("e", escape);
    env.add_filter("escape", escape);
    env.add_filter("wordcount", |state: &State, value: &Value| -> Result<usize, Error> {
        let text = to_str(state, value)?;
        Ok(text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty()).count())
    });
    for (filter, method) in [("trim", "strip"), ("center", "center")] {
        env.add_filter(filter, move |state: &mut State, value: &Value, args: Rest<ValueOrKwargs>| {
            let text = Value::from(to_str(state, value)?);
            methods::call(state, &text, method, &args.into_values())
        });
    }

    env.add_test("iterable", |value: &Value| {
        !value.is_none() && !is_namespace(value) && value.try_iter().is_ok()
    });
    env.add_test("sequence", |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), String | Seq | Iterable | Map | Undefined) && !is_namespace(value)
    });
    env.add_test("mapping", |value: &Value| value.kind() == ValueKind::Map && !is_namespace(value));
    env.add_test("callable", |value: &Value| {
        let name = value.as_object().map_or("", |object| object.type_name());
        value.is_undefined() || name.ends_with("::Macro") || name.ends_with("::BoxedFunction")
    });
}

/// Matches positional and keyword arguments to parameters, as Python does. `None` counts as not given.
pub(super) fn bind<const N: usize>(args: &[Value], names: [&str; N]) -> Result<[Option<Value>; N], Error> {
    let (positional, keywords) = match args.split_last() {
        Some((last, rest)) if last.is_kwargs() => (rest, Some(Kwargs::try_from(last.clone())?)),
        _ => (args, None),
    };
    if positional.len() > N {
        return Err(invalid(format!("{} arguments were given where {N} are taken", positional.len())));
    }
    let bound = std::array::from_fn(|index| {
        let by_name = || keywords.as_ref()?.get::<Value>(names[index]).ok();
        positional.get(index).cloned().or_else(by_name).filter(|value| !value.is_none())
    });
    keywords.map_or(Ok(()), |keywords| keywords.assert_all_used())?;
    Ok(bound)
}

fn strftime(now: DateTime, format: &str) -> Result<String, Error> {
    // Python's `now()` has no zone, so these two print nothing.
    let parts: Vec<_> = format.split("%%").map(|part| part.replace("%z", "").replace("%Z", "")).collect();
    let config = Config::new().custom(PosixCustom::new()).lenient(true);
    let text =
        BrokenDownTime::from(now).to_string_with_config(&config, parts.join("%%").replace("%f", "%6f"));
    text.map_err(|error| invalid(error.to_string()))
}

pub(super) fn escape_html(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    entities.iter().fold(text.to_owned(), |text, &(c, entity)| text.replace(c, entity))
}

fn escape(state: &State, value: &Value) -> Result<Value, Error> {
    if value.is_safe() {
        return Ok(value.clone());
    }
    Ok(Value::from_safe_string(escape_html(&to_str(state, value)?)))
}

fn join(state: &State, items: &Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [separator, attribute] = bind(&args.into_values(), ["d", "attribute"])?;
    let separator = to_str(state, &separator.unwrap_or_default())?;
    let path = attribute.map(|attribute| attribute.to_string());
    let mut joined = String::new();
    for (index, mut item) in items.try_iter()?.enumerate() {
        for step in path.iter().flat_map(|path| path.split('.')) {
            item =
                step.parse().map_or_else(|_| item.get_attr(step), |index| item.get_item_by_index(index))?;
        }
        let text = to_str(state, &item)?;
        state.consume_fuel(1 + (separator.len() + text.len()) as u64 / 64)?;
        joined.extend([if index > 0 { separator.as_str() } else { "" }, &text]);
    }
    Ok(joined)
}

fn truncate(text: &str, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [length, cut_words, end, leeway] =
        bind(&args.into_values(), ["length", "killwords", "end", "leeway"])?;
    let length = length.map_or(Ok(255), usize::try_from)?;
    let end = end.as_ref().and_then(Value::as_str).unwrap_or("...");
    if text.chars().count() <= length.saturating_add(leeway.map_or(Ok(5), usize::try_from)?) {
        return Ok(text.to_owned());
    }
    let mut kept: String = text.chars().take(length.saturating_sub(end.chars().count())).collect();
    if let Some(space) = kept.rfind(' ').filter(|_| !cut_words.is_some_and(|flag| flag.is_true())) {
        kept.truncate(space);
    }
    Ok(kept + end)
}
