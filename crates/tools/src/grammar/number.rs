//! Terminals for numbers within a schema's bounds. Every part of a number has a longest form, so each can end.

use std::cmp::Ordering;

use serde_json::{Number, Value, json};

use super::lark::any_of;
use crate::schema::{Shape, Types};

const MAX_DIGITS: usize = 40;
const WHOLE: &str = "/0|[1-9][0-9]{0,39}/";
const DECIMAL: &str = r"/(0|[1-9][0-9]{0,39})(\.[0-9]{1,40})?/";
/// With any decimal before it, the number stays within the range of a 64-bit float.
const EXPONENT: &str = r"/[eE](-[0-9]{1,3}|\+?[0-9]{1,2})/";
/// Scientific notation as Python prints it, for what is below 0.1 and for what is 1e16 or more.
const TINY: &str = r"/[1-9](\.[0-9]{1,40})?[eE]-(0?[2-9]|[1-9][0-9]|[12][0-9]{2})/";
const HUGE: &str = r"/[1-9](\.[0-9]{1,40})?[eE]\+?(1[6-9]|[2-9][0-9]|[12][0-9]{2}|30[0-7])/";

#[derive(Clone)]
struct Bound {
    value: f64,
    /// The value without its sign, with all of its digits.
    digits: String,
    is_exclusive: bool,
}

impl Bound {
    fn new(number: &Number, is_exclusive: bool) -> Option<Self> {
        let value = number.as_f64()?;
        let digits =
            number.as_i128().map_or_else(|| value.abs().to_string(), |whole| whole.abs().to_string());
        Some(Self { value, digits, is_exclusive })
    }

    fn negated(&self) -> Self {
        Self { value: -self.value, ..self.clone() }
    }

    /// The unsigned decimals that are above its size, or also equal to it.
    fn above(&self, or_equal: bool) -> String {
        let (whole, fraction) = self.digits.split_once('.').unwrap_or((&self.digits, ""));
        let fraction = &fraction[..fraction.len().min(MAX_DIGITS + 1)];
        let higher = |digits: &str, at: usize| {
            let digit = digits.as_bytes()[at];
            (digit < b'9').then(|| format!("{}[{}-9]", &digits[..at], char::from(digit + 1)))
        };
        let mut options = vec![format!(r"[0-9]{{{},}}(\.[0-9]+)?", whole.len() + 1)];
        if whole.len() <= MAX_DIGITS {
            for at in 0..whole.len() {
                let rest = whole.len() - at - 1;
                options.extend(higher(whole, at).map(|start| format!(r"{start}[0-9]{{{rest}}}(\.[0-9]+)?")));
            }
        }
        options.extend(
            (0..fraction.len())
                .filter_map(|at| higher(fraction, at))
                .map(|start| format!(r"{whole}\.{start}[0-9]*")),
        );
        options.push(format!(r"{whole}\.{fraction}0*[1-9][0-9]*"));
        if or_equal {
            options.push(if fraction.is_empty() {
                format!(r"{whole}(\.0+)?")
            } else {
                format!(r"{whole}\.{fraction}0*")
            });
        }
        format!("/{}/", options.join("|"))
    }
}

pub(super) struct Range {
    lower: Option<Bound>,
    upper: Option<Bound>,
    is_whole: bool,
}

impl Range {
    pub(super) fn of(shape: &Shape) -> Self {
        // Draft 4 has a flag where later drafts have a number.
        let bounds = |inclusive: &'static str, exclusive: &'static str| -> Vec<Bound> {
            let is_flagged = shape.all(exclusive).any(|flag| flag == true);
            let read = |keyword, is_exclusive| {
                shape.all(keyword).filter_map(move |bound| Bound::new(bound.as_number()?, is_exclusive))
            };
            read(inclusive, is_flagged).chain(read(exclusive, true)).collect()
        };
        let tighter =
            |a: &Bound, b: &Bound| a.value.total_cmp(&b.value).then(a.is_exclusive.cmp(&b.is_exclusive));
        Self {
            lower: bounds("minimum", "exclusiveMinimum").into_iter().max_by(tighter),
            upper: bounds("maximum", "exclusiveMaximum")
                .into_iter()
                .max_by(|a, b| tighter(&a.negated(), &b.negated())),
            is_whole: !shape.types.has(Types::FRACTION),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        let (Some(lower), Some(upper)) = (&self.lower, &self.upper) else { return false };
        match lower.value.total_cmp(&upper.value) {
            Ordering::Less => false,
            Ordering::Equal => lower.is_exclusive || upper.is_exclusive,
            Ordering::Greater => true,
        }
    }

    /// The body of a terminal.
    pub(super) fn terminal(&self) -> String {
        if !self.is_whole && self.lower.is_none() && self.upper.is_none() {
            return format!(r#""-"? ({DECIMAL} {EXPONENT}? | {HUGE})"#);
        }
        let mirrored = Self {
            lower: self.upper.as_ref().map(Bound::negated),
            upper: self.lower.as_ref().map(Bound::negated),
            is_whole: self.is_whole,
        };
        let negative = mirrored.unsigned().map(|sizes| format!(r#""-" ({sizes} & ~/[0.]*/)"#));
        any_of(self.unsigned().into_iter().chain(negative))
    }

    /// The part of the range that is zero or more.
    fn unsigned(&self) -> Option<String> {
        let mut conditions = vec![if self.is_whole { WHOLE } else { DECIMAL }.to_owned()];
        if let Some(lower) = self.lower.as_ref().filter(|lower| lower.value >= 0.0) {
            conditions.push(lower.above(!lower.is_exclusive));
        }
        if let Some(upper) = &self.upper {
            if upper.value < 0.0 {
                return None;
            }
            conditions.push(format!("~{}", upper.above(upper.is_exclusive)));
        }
        let least = self.lower.as_ref().map_or(0.0, |lower| lower.value);
        let most = self.upper.as_ref().map_or(f64::INFINITY, |upper| upper.value);
        let mut options = vec![conditions.join(" & ")];
        if !self.is_whole && least <= 0.0 && most >= 0.1 {
            options.push(TINY.into());
        }
        if !self.is_whole && least < 1e16 && most >= 1e308 {
            options.push(HUGE.into());
        }
        Some(any_of(options))
    }

    /// A schema for llguidance's own compiler, which can keep count of a remainder where Lark can't.
    pub(super) fn multiples(&self, shape: &Shape) -> Option<Value> {
        /// Its bounds go through 64-bit floats.
        const LARGEST: f64 = 1e15;
        let step =
            shape.all("multipleOf").filter_map(Value::as_f64).find(|step| (1e-4..=1e6).contains(step))?;
        let mut schema =
            json!({"type": if self.is_whole { "integer" } else { "number" }, "multipleOf": step});
        let mut set_bound =
            |bound: &Option<Bound>, inclusive: &str, exclusive: &str, furthest: f64| match bound {
                Some(bound) if bound.value.abs() < LARGEST => {
                    let keyword = if bound.is_exclusive { exclusive } else { inclusive };
                    schema[keyword] = bound.value.into();
                }
                _ => schema[inclusive] = furthest.into(),
            };
        set_bound(&self.lower, "minimum", "exclusiveMinimum", -LARGEST);
        set_bound(&self.upper, "maximum", "exclusiveMaximum", LARGEST);
        Some(schema)
    }
}
