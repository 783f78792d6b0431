//! Python's meaning for the operators where minijinja has another, swapped into the compiled template.

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, Error, State, Value, context};

use super::filters::escape_html;
use super::jinja::invalid;
use super::repr::{MAX_DEPTH, children, to_str};

/// Registers the filters that [`adapt`] calls. No template can spell their names.
pub(super) fn install(env: &mut Environment) {
    env.add_filter("~", concatenate);
    env.add_filter("%", modulo);
    env.add_filter("+", add);
    env.add_filter("(attribute)", attribute);
    env.add_filter("(each)", each);
    env.add_filter("(generator)", generator);
    env.add_filter("(bounded)", bounded);
}

/// A copy of the program that calls the filters below where minijinja and Python part ways.
pub(super) fn adapt<'a>(program: &Instructions<'a>) -> Instructions<'a> {
    use Instruction as I;
    let instructions = || (0..).map_while(|index| Some((program.get(index)?, program.get_line(index))));
    let markup = instructions().any(|(step, _)| matches!(step, I::ApplyFilter("safe" | "e" | "escape", ..)));

    let mut adapted = Instructions::new(program.name(), program.source());
    let mut moved_to = vec![0];
    for (instruction, line) in instructions() {
        let line = line.and_then(|line| line.try_into().ok()).unwrap_or(0);
        let added =
            expand(instruction.clone(), markup).into_iter().map(|step| adapted.add_with_line(step, line));
        moved_to.extend(added.fold(None, |_, at| Some(at + 1)));
    }
    for index in 0.. {
        match adapted.get_mut(index) {
            Some(
                I::Iterate(target)
                | I::Jump(target)
                | I::JumpIfFalse(target)
                | I::JumpIfFalseOrPop(target)
                | I::JumpIfTrueOrPop(target)
                | I::BuildMacro(_, target, _),
            ) => *target = moved_to.get(*target as usize).copied().unwrap_or(*target),
            Some(_) => {}
            None => break,
        }
    }
    adapted
}

fn expand(step: Instruction<'_>, markup: bool) -> Vec<Instruction<'_>> {
    use Instruction as I;
    // The last field has the machine look the filter up by name, not in a slot that the compiler assigned.
    let filter = |name, operands| I::ApplyFilter(name, Some(operands), !0);
    let (bounded, generator) = (filter("(bounded)", 1), filter("(generator)", 1));
    match step {
        I::StringConcat => vec![filter("~", 2)],
        I::Rem => vec![filter("%", 2)],
        I::Add if markup => vec![filter("+", 2), bounded],
        I::GetAttr(name @ ("items" | "keys" | "values")) => {
            vec![I::LoadConst(name.into()), filter("(attribute)", 2)]
        }
        I::PushLoop(_) => vec![filter("(each)", 1), step],
        I::ApplyFilter("select" | "reject" | "selectattr" | "rejectattr", ..) => vec![step, generator],
        I::ApplyFilter("map", ..) => vec![step, bounded, generator],
        // Everything that can make a container larger or deeper than its operands.
        I::Add
        | I::Mul
        | I::BuildList(_)
        | I::BuildTuple(_)
        | I::BuildMap(_)
        | I::CallFunction("dict" | "namespace", _)
        | I::ApplyFilter("batch" | "slice" | "zip" | "chain" | "groupby" | "sum", ..) => vec![step, bounded],
        _ => vec![step],
    }
}

/// minijinja's own answer, for the operands on which the two agree.
fn native(state: &State, expression: &'static str, a: &Value, b: &Value) -> Result<Value, Error> {
    state.env().compile_expression(expression)?.eval(context! { a => a.clone(), b => b.clone() })
}

/// A generator has no length, and so is true even when it yields nothing.
fn generator(items: Value) -> Value {
    Value::make_iterable(move || {
        let mut items = items.try_iter().ok();
        std::iter::from_fn(move || items.as_mut()?.next())
    })
}

/// `loop.last` and its kin need a length, which minijinja has for neither a string nor a generator.
fn each(state: &mut State, value: Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::None => Err(invalid("cannot loop over None")),
        ValueKind::Iterable if value.len().is_some() => Ok(value),
        ValueKind::String | ValueKind::Iterable => state.apply_filter("list", &[value]),
        _ => Ok(value),
    }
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
fn attribute(value: &Value, name: String) -> Result<Value, Error> {
    if value.kind() != ValueKind::Map || is_namespace(value) {
        return value.get_attr(&name);
    }
    let dict = value.clone();
    Ok(Value::from_function(move |state: &mut State| dict.call_method(state, &name, &[])))
}

pub(super) fn is_namespace(value: &Value) -> bool {
    value.as_object().is_some_and(|object| object.type_name().ends_with("::Namespace"))
}

/// Charges for a new container as if its parts were not shared, since printing or comparing it visits
/// each, and refuses one so deep that dropping it would overflow the stack.
fn bounded(state: &State, value: Value) -> Result<Value, Error> {
    fn visit(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(invalid("a value is nested too deeply"));
        }
        state.consume_fuel(1 + value.as_str().map_or(0, str::len) as u64 / 64)?;
        children(value).try_for_each(|(key, item)| {
            key.iter().chain([&item]).try_for_each(|child| visit(state, child, depth + 1))
        })
    }
    if value.as_object().is_some() {
        visit(state, &value, 0)?;
    }
    Ok(value)
}
