//! What keeps a template from looping or allocating without bound, beyond minijinja's own fuel.
//!
//! Fuel pays for every value as it is made, as if none of its parts were shared. So no single step costs much
//! more than the budget, whatever it prints or compares. Such steps are not paid for in full, and a clock
//! stops a template that repeats them.

use std::time::{Duration, Instant};

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use serde_json::Map;

use crate::jinja::invalid;
use crate::repr::{MAX_DEPTH, children};

/// A unit of fuel pays for one instruction or this many bytes of new data.
const FUEL_BYTES: usize = 64;
const BASE_FUEL: u64 = 2_000_000;
const MAX_FUEL: u64 = 200_000_000;
const BASE_TIME: Duration = Duration::from_secs(30);

pub(crate) struct Budget {
    fuel: u64,
    time: Duration,
}

impl Budget {
    /// It grows with the request. Several published templates rescan the history for each message.
    pub(crate) fn of(variables: &Map<String, serde_json::Value>) -> anyhow::Result<Self> {
        let bytes = serde_json::to_vec(variables)?.len() as u64;
        let messages = variables.get("messages").and_then(|list| list.as_array()).map_or(0, Vec::len) as u64;
        let fuel = (BASE_FUEL + 8 * bytes + messages * (32 * messages + bytes / 16)).min(MAX_FUEL);
        Ok(Self { fuel, time: BASE_TIME + Duration::from_micros(fuel) })
    }

    /// Starts the clock, and registers the filters that the adapted program calls.
    pub(crate) fn install(&self, env: &mut Environment) {
        env.set_fuel(Some(self.fuel));
        env.set_recursion_limit(200);
        let deadline = Instant::now() + self.time;
        env.add_filter("(clock)", move || {
            if Instant::now() < deadline && celer_allowance::check().is_ok() {
                Ok(())
            } else {
                Err(Error::from(ErrorKind::OutOfFuel))
            }
        });
        env.add_filter("(bounded)", bounded);
        env.add_filter("(settled)", settled);
        env.add_filter("(stored)", |state: &State, value: Value| weigh(state, &value, 1).map(|_| value));
        env.add_filter("(for_each_item)", for_each_item);
        env.add_filter("(loop_method)", loop_method);

        // By value and not by name, since a template can give these other names.
        let is_maker = |(name, _): &(&str, Value)| ["cycler", "dict", "namespace"].contains(name);
        let makers =
            Vec::from_iter(env.globals().filter(is_maker).map(|(name, make)| (name.to_owned(), make)));
        for (name, make) in makers {
            env.add_function(name, move |state: &mut State, args: Rest<ValueOrKwargs>| {
                let args = args.into_values();
                args.iter().try_for_each(|arg| weigh(state, arg, 1).map(drop))?;
                make.call(state, &args)
            });
        }
    }
}

/// Pays for `count` pieces of `bytes` each, before they are made or read.
pub(crate) fn pay(state: &State, count: usize, bytes: usize) -> Result<(), Error> {
    let bytes = count.saturating_mul(bytes);
    celer_allowance::afford(bytes).map_err(|_| Error::from(ErrorKind::OutOfFuel))?;
    state.consume_fuel((bytes / FUEL_BYTES) as u64)
}

/// Pays for a value and all its parts, and gives that cost in bytes. It refuses a value so deep that dropping
/// it would overflow the stack, and a part that could hide more depth or close a cycle.
fn weigh(state: &State, value: &Value, depth: usize) -> Result<usize, Error> {
    if depth > MAX_DEPTH {
        return Err(invalid("a value is nested too deeply"));
    }
    if depth > 0 && !is_data(value) {
        return Err(invalid("a list, a dict or a namespace can't hold a namespace, a loop or a function"));
    }
    let own = FUEL_BYTES + value.as_str().map_or(0, str::len);
    pay(state, 1, own)?;
    if value.as_object().is_none() {
        return Ok(own);
    }
    let mut parts = children(value).flat_map(|(key, item)| key.into_iter().chain([item]));
    parts.try_fold(own, |sum, part| Ok(sum + weigh(state, &part, depth + 1)?))
}

fn is_data(value: &Value) -> bool {
    let name = value.as_object().map_or("", |object| object.type_name());
    value.kind() != ValueKind::Plain
        && !["::Namespace", "::Loop", "::Macro"].iter().any(|end| name.ends_with(end))
}

/// For the result of a step that can make a container larger or deeper than its operands.
fn bounded(state: &mut State, value: Value) -> Result<Value, Error> {
    if value.as_object().is_some() {
        weigh(state, &value, 0)?;
    }
    settled(state, value)
}

/// Makes a list of a lazy sequence, as each one in a chain of those would take a frame of the stack.
pub(crate) fn settled(state: &mut State, value: Value) -> Result<Value, Error> {
    if value.kind() == ValueKind::Iterable { state.apply_filter("list", &[value]) } else { Ok(value) }
}

/// Applies the filter that is named last, which reads its arguments again for each item.
fn for_each_item(state: &mut State, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    /// Arguments up to this weight cost no more than the item's own fuel covers.
    const LIGHT: usize = 32 * FUEL_BYTES;
    let args = args.into_values();
    let [items, options @ .., name] = &args[..] else { return Err(invalid("this filter takes no *args")) };
    let weight = options.iter().map(|option| weigh(state, option, 0)).sum::<Result<usize, _>>()?;
    if weight > LIGHT {
        let count = items
            .as_str()
            .map_or_else(|| Ok(weigh(state, items, 0)? / FUEL_BYTES), |text| Ok::<_, Error>(text.len()))?;
        pay(state, count, weight / 16)?;
    }
    state.apply_filter(name.as_str().unwrap_or_default(), &args[..args.len() - 1])
}

/// Calls the method that is named last. `loop.changed` keeps its arguments, and `loop.cycle` needs some.
fn loop_method(state: &mut State, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let args = args.into_values();
    let [receiver, given @ .., name] = &args[..] else { return Err(invalid("this method takes no *args")) };
    if given.is_empty() {
        return Err(invalid(format!("{name} needs a value")));
    }
    given.iter().try_for_each(|value| weigh(state, value, 1).map(drop))?;
    receiver.call_method(state, name.as_str().unwrap_or_default(), given)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jinja::run;

    #[test]
    fn the_clock_is_read_after_each_step_that_fuel_does_not_cover() {
        let late = Budget { fuel: BASE_FUEL, time: Duration::ZERO };
        let render =
            |step| run(&format!("{{% set a = 'a' %}}{{{{ {step} }}}}"), Value::UNDEFINED, &late, None);
        for step in [
            "a == a",
            "a == (a or 'b')",
            "a < a < a",
            "a in a",
            "a[0]",
            "a is lower",
            "a | trim",
            "a.strip()",
        ] {
            assert_eq!(render(step).unwrap_err().kind(), ErrorKind::OutOfFuel, "{step}");
        }
        assert_eq!(render("a == 'a'").unwrap(), "True");
    }
}
