//! Jinja2's filters, where minijinja lacks one or gives another answer.

use minijinja::formatting::FormatStyle;
use minijinja::value::{Kwargs, Rest, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};

use crate::budget::{pay, settled};
use crate::builtins::bind;
use crate::repr::to_str;
use crate::{json, methods};

pub(crate) fn install(env: &mut Environment) {
    env.add_filter("default", default);
    env.add_filter("d", default);
    env.add_filter("dictsort", dictsort);
    env.add_filter("indent", indent);
    env.add_filter("int", int);
    env.add_filter("float", float);
    env.add_filter("format", |state: &State, text: &str, args: Rest<ValueOrKwargs>| {
        let args = args.into_values();
        methods::pay_for_format(state, text, '%', &args)?;
        minijinja::formatting::format(FormatStyle::Printf, text, &args)
    });
    env.add_filter("tojson", json::tojson);
    // transformers has no such filter. It is for the built-in template.
    env.add_filter("json_or_text", json::json_or_text);
    env.add_filter("join", join);
    env.add_filter("truncate", truncate);
    env.add_filter("reverse", |state: &mut State, value: &Value| {
        settled(state, minijinja::filters::reverse(value)?)
    });
    // Jinja2 has neither, and they make their lists before they pay.
    env.remove_filter("split");
    env.remove_filter("lines");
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
    let same_name = ["center", "upper", "lower", "capitalize"].map(|name| (name, name));
    for (filter, method) in same_name.into_iter().chain([("trim", "strip")]) {
        env.add_filter(filter, move |state: &mut State, value: &Value, args: Rest<ValueOrKwargs>| {
            let text = Value::from(to_str(state, value)?);
            methods::call(state, &text, method, &args.into_values())
        });
    }
}

fn is_set(flag: Option<Value>) -> bool {
    flag.is_some_and(|flag| flag.is_true())
}

fn default(value: Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let args = args.into_values();
    let [fallback, if_false] = bind(&args, ["default_value", "boolean"])?;
    if !value.is_undefined() && (value.is_true() || !is_set(if_false)) {
        return Ok(value);
    }
    // Here `none` is a real argument.
    Ok(fallback.or_else(|| args.into_iter().next().filter(Value::is_none)).unwrap_or_else(|| "".into()))
}

fn dictsort(state: &State, dict: &Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let names = ["case_sensitive", "by", "reverse"];
    let given = names.into_iter().zip(bind(&args.into_values(), names)?);
    state.consume_fuel(8 * dict.len().unwrap_or(0) as u64)?;
    minijinja::filters::dictsort(
        dict,
        given.filter_map(|(name, value)| Some((name, value?))).collect::<Kwargs>(),
    )
}

fn indent(state: &State, text: &str, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [width, first, blank] = bind(&args.into_values(), ["width", "first", "blank"])?;
    let width = width.unwrap_or(4.into());
    let first = is_set(first);
    let blank = is_set(blank);
    let (unit, count) = width.as_str().map_or((" ", width.as_usize().unwrap_or(0)), |text| (text, 1));
    let text = format!("{text}\n");
    let lines = methods::lines(state, &text, false)?;
    pay(state, lines.len(), unit.len().saturating_mul(count))?;
    let lines = lines.into_iter().enumerate().map(|(index, line)| {
        let indented = if index == 0 { first } else { blank || !line.is_empty() };
        unit.repeat(if indented { count } else { 0 }) + line
    });
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

fn number(value: &Value) -> Option<f64> {
    value.as_str().map_or_else(
        || value.as_i64().map(|whole| whole as f64).or(value.clone().try_into().ok()),
        |text| text.trim().parse().ok(),
    )
}

fn int(value: &Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let [fallback, base] = bind(&args.into_values(), ["default", "base"])?;
    let base = base.and_then(|base| u32::try_from(base).ok()).filter(|base| (2..=36).contains(base));
    let exact = match value.as_str() {
        Some(text) => i128::from_str_radix(text.trim(), base.unwrap_or(10)).ok(),
        None => value.clone().try_into().ok(),
    };
    let whole =
        exact.or_else(|| number(value).filter(|number| number.is_finite()).map(|number| number as i128));
    Ok(whole.map(Value::from).or(fallback).unwrap_or(0.into()))
}

fn float(value: &Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let [fallback] = bind(&args.into_values(), ["default"])?;
    Ok(number(value).map(Value::from).or(fallback).unwrap_or(0.0.into()))
}

pub(crate) fn escape_html(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    entities.iter().fold(text.to_owned(), |text, &(c, entity)| text.replace(c, entity))
}

fn escape(state: &State, value: &Value) -> Result<Value, Error> {
    if value.is_safe() {
        return Ok(value.clone());
    }
    Ok(Value::from_safe_string(escape_html(&to_str(state, value)?)))
}

pub(crate) fn join(state: &State, items: &Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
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
        pay(state, 1, 64 + separator.len() + text.len() + path.as_ref().map_or(0, String::len))?;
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
    if !is_set(cut_words)
        && let Some(space) = kept.rfind(' ')
    {
        kept.truncate(space);
    }
    Ok(kept + end)
}
