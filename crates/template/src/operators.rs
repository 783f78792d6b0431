//! Python's meaning for the operators where minijinja has another, swapped into the compiled template.

use std::collections::HashSet;

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, Error, State, Value, context};

use crate::filters::escape_html;
use crate::jinja::invalid;
use crate::repr::to_str;

/// Registers the filters that [`adapt`] calls. No template can spell their names.
pub(crate) fn install(env: &mut Environment) {
    env.add_filter("~", concatenate);
    env.add_filter("%", modulo);
    env.add_filter("+", add);
    env.add_filter("(attribute)", attribute);
    env.add_filter("(each)", each);
    env.add_filter("(generator)", generator);
    // minijinja negates a backward stride, which overflows for the least one. Its neighbour picks the same items.
    env.add_filter(
        "(stride)",
        |by: Value| if by.as_i64() == Some(i64::MIN) { Value::from(-i64::MAX) } else { by },
    );
}

/// A copy of the program that calls the filters below where minijinja and Python part ways, and the
/// budget's where fuel alone would let it run away.
pub(crate) fn adapt<'a>(program: &Instructions<'a>) -> Instructions<'a> {
    use Instruction as I;
    let steps: Vec<_> = (0..).map_while(|index| program.get(index).cloned()).collect();
    let markup = steps.iter().any(|step| matches!(step, I::ApplyFilter("safe" | "e" | "escape", ..)));
    let landings: HashSet<_> = steps.iter().filter_map(|step| target(&mut step.clone()).copied()).collect();

    let mut adapted = Instructions::new(program.name(), program.source());
    let mut moved_to = vec![0];
    let mut after_word = false;
    for (index, step) in (0..).zip(steps) {
        let line = program.get_line(index).and_then(|line| line.try_into().ok()).unwrap_or(0);
        let clock = may_be_slow(&step, after_word && !landings.contains(&index))
            .then(|| [filter("(clock)", 0), I::DiscardTop]);
        after_word =
            matches!(&step, I::LoadConst(value) if value.as_str().is_some_and(|text| text.len() < 256));
        let expanded = expand(step, markup).into_iter().chain(clock.into_iter().flatten());
        moved_to.extend(expanded.fold(None, |_, step| Some(adapted.add_with_line(step, line) + 1)));
    }
    for index in 0.. {
        let Some(step) = adapted.get_mut(index) else { break };
        if let Some(target) = target(step) {
            *target = moved_to.get(*target as usize).copied().unwrap_or(*target);
        }
    }
    adapted
}

/// Where a step may go on, other than at the next.
fn target<'a>(step: &'a mut Instruction) -> Option<&'a mut u32> {
    use Instruction as I;
    match step {
        I::Iterate(target)
        | I::Jump(target)
        | I::JumpIfFalse(target)
        | I::JumpIfFalseOrPop(target)
        | I::JumpIfTrueOrPop(target)
        | I::BuildMacro(_, target, _) => Some(target),
        _ => None,
    }
}

/// Whether a step can read much more than it pays for. `with_word` says that its last operand is a short
/// string, as in most comparisons and lookups.
fn may_be_slow(step: &Instruction, with_word: bool) -> bool {
    use Instruction as I;
    match step {
        I::Eq | I::Ne | I::GetItem => !with_word,
        I::Lt | I::Lte | I::Gt | I::Gte | I::In | I::CompareAndPreserve(_) | I::Slice | I::Rem => true,
        I::PerformTest(..)
        | I::ApplyFilter(..)
        | I::CallFunction(..)
        | I::CallMethod(..)
        | I::CallObject(_) => true,
        _ => false,
    }
}

fn filter(name: &str, operands: u16) -> Instruction<'_> {
    // The last field has the machine look the filter up by name, not in a slot that the compiler assigned.
    Instruction::ApplyFilter(name, Some(operands), !0)
}

fn expand(step: Instruction<'_>, markup: bool) -> Vec<Instruction<'_>> {
    use Instruction as I;
    let bounded = filter("(bounded)", 1);
    let generator = filter("(generator)", 1);
    // With `*args` the count is not known here. The go-between then gets the name alone, and refuses.
    let through = |between, name: &str, operands: Option<u16>| {
        vec![I::LoadConst(name.into()), filter(between, operands.map_or(1, |count| count.saturating_add(1)))]
    };
    match step {
        I::StringConcat => vec![filter("~", 2)],
        I::Rem => vec![filter("%", 2)],
        I::Add if markup => vec![filter("+", 2), bounded],
        I::GetAttr(name @ ("items" | "keys" | "values")) => {
            vec![I::LoadConst(name.into()), filter("(attribute)", 2)]
        }
        I::SetAttr(_) => vec![I::Swap, filter("(stored)", 1), I::Swap, step],
        I::Slice => vec![filter("(stride)", 1), step, filter("(settled)", 1)],
        I::PushLoop(_) => vec![filter("(each)", 1), step],
        I::CallMethod(name @ ("changed" | "cycle"), operands) => through("(loop_method)", name, operands),
        I::ApplyFilter(name @ ("select" | "reject" | "selectattr" | "rejectattr"), operands, _) => {
            [through("(for_each_item)", name, operands), vec![generator]].concat()
        }
        I::ApplyFilter("map", operands, _) => {
            [through("(for_each_item)", "map", operands), vec![bounded, generator]].concat()
        }
        I::ApplyFilter(name @ ("groupby" | "sort" | "unique" | "batch" | "slice"), operands, _) => {
            [through("(for_each_item)", name, operands), vec![bounded]].concat()
        }
        I::Add
        | I::Mul
        | I::BuildList(_)
        | I::BuildTuple(_)
        | I::BuildMap(_)
        | I::ApplyFilter("zip" | "chain" | "sum", ..) => vec![step, bounded],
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

pub(crate) fn is_namespace(value: &Value) -> bool {
    value.as_object().is_some_and(|object| object.type_name().ends_with("::Namespace"))
}
