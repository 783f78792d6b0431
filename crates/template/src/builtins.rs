//! The functions that transformers gives templates, and Jinja2's tests where minijinja differs.

use std::fmt;

use jiff::civil::DateTime;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{Environment, Error, State, Value};

use crate::jinja::invalid;
use crate::operators::is_namespace;
use crate::repr::to_str;
use crate::{filters, methods};

/// A field of a few bytes can print hundreds.
const MAX_DATE_FORMAT: usize = 4096;

/// The text of a template's `raise_exception`.
#[derive(Debug)]
pub(crate) struct Refusal(String);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

pub(crate) fn install(env: &mut Environment, now: Option<DateTime>) {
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

    filters::install(env);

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
pub(crate) fn bind<const N: usize>(args: &[Value], names: [&str; N]) -> Result<[Option<Value>; N], Error> {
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
    if format.len() > MAX_DATE_FORMAT {
        return Err(invalid(format!("a date's format may have {MAX_DATE_FORMAT} bytes at most")));
    }
    // Python's `now()` has no zone, so these two print nothing.
    let parts: Vec<_> = format.split("%%").map(|part| part.replace("%z", "").replace("%Z", "")).collect();
    let config = Config::new().custom(PosixCustom::new()).lenient(true);
    let text =
        BrokenDownTime::from(now).to_string_with_config(&config, parts.join("%%").replace("%f", "%6f"));
    text.map_err(|error| invalid(error.to_string()))
}
