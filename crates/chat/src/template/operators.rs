//! Python's meaning for the operators where minijinja has another, swapped into the compiled template.

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, Error, State, Value, context};

use super::builtins::escape_html;
use super::jinja::invalid;
use super::repr::{MAX_DEPTH, children, to_str};

/// The filter that checks a value before a namespace keeps it.
pub(super) const BOUNDED: &str = "__bounded";

/// Tells the machine to look the filter up by name, not in a slot that the compiler assigned.
const NO_SLOT: u8 = !0;

pub(super) fn install(env: &mut Environment, program: &mut Instructions) {
    env.add_filter(BOUNDED, bounded);
    env.add_filter("~", concatenate);
    env.add_filter("%", modulo);
    env.add_filter("+", add);
    env.add_filter(".items", |value: &Value| attribute(value, "items"));
    env.add_filter(".keys", |value: &Value| attribute(value, "keys"));
    env.add_filter(".values", |value: &Value| attribute(value, "values"));

    let makes_markup = (0..)
        .map_while(|index| program.get(index))
        .any(|instruction| matches!(instruction, Instruction::ApplyFilter("safe" | "e" | "escape", ..)));
    for index in 0.. {
        let Some(instruction) = program.get_mut(index) else { break };
        let (filter, operands) = match instruction {
            Instruction::StringConcat => ("~", 2),
            Instruction::Rem => ("%", 2),
            Instruction::Add if makes_markup => ("+", 2),
            Instruction::GetAttr("items") => (".items", 1),
            Instruction::GetAttr("keys") => (".keys", 1),
            Instruction::GetAttr("values") => (".values", 1),
            _ => continue,
        };
        *instruction = Instruction::ApplyFilter(filter, Some(operands), NO_SLOT);
    }
}

/// minijinja's own answer, for the operands on which the two agree.
fn native(state: &State, expression: &'static str, a: &Value, b: &Value) -> Result<Value, Error> {
    state.env().compile_expression(expression)?.eval(context! { a => a.clone(), b => b.clone() })
}

fn concatenate(state: &State, a: &Value, b: &Value) -> Result<String, Error> {
    Ok(to_str(state, a)? + &to_str(state, b)?)
}

fn modulo(state: &mut State, a: &Value, b: &Value) -> Result<Value, Error> {
    if a.kind() != ValueKind::String {
        return native(state, "a % b", a, b);
    }
    let mut args = vec![a.clone()];
    args.extend(if b.is_tuple() { b.try_iter()?.collect() } else { vec![b.clone()] });
    state.apply_filter("format", &args)
}

/// Adding a plain string to one marked `safe` escapes the plain one, even with autoescaping off.
fn add(state: &State, operands: Rest<Value>) -> Result<Value, Error> {
    let [a, b] = &operands[..] else { return Err(invalid("+ takes two operands")) };
    let (Some(left), Some(right)) = (a.as_str(), b.as_str()) else { return native(state, "a + b", a, b) };
    if !a.is_safe() && !b.is_safe() {
        return Ok([left, right].concat().into());
    }
    let markup =
        |value: &Value, text: &str| if value.is_safe() { text.to_owned() } else { escape_html(text) };
    Ok(Value::from_safe_string(markup(a, left) + &markup(b, right)))
}

/// After a dot, a dict's method hides its key of the same name, as with `items` in a JSON schema.
fn attribute(value: &Value, name: &'static str) -> Result<Value, Error> {
    if value.kind() != ValueKind::Map || is_namespace(value) {
        return value.get_attr(name);
    }
    let dict = value.clone();
    Ok(Value::from_function(move |state: &mut State| dict.call_method(state, name, &[])))
}

pub(super) fn is_namespace(value: &Value) -> bool {
    value.as_object().is_some_and(|object| object.type_name().ends_with("::Namespace"))
}

/// Refuses a value so deep that dropping it would overflow the stack, and charges for its size.
fn bounded(state: &State, value: Value) -> Result<Value, Error> {
    fn visit(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(invalid("a value is nested too deeply"));
        }
        state.consume_fuel(1)?;
        children(value).try_for_each(|(key, item)| {
            key.iter().chain([&item]).try_for_each(|child| visit(state, child, depth + 1))
        })
    }
    visit(state, &value, 0).map(|()| value)
}
