//! Reads a request's JSON so that each complaint names its field. Null is the same as absent.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// A place in a body, which may hold nothing.
#[derive(Clone)]
pub(crate) struct Field<'a> {
    pub(crate) value: &'a Value,
    path: String,
    /// A member was asked of this value, which is no object. Any reading says so.
    lacks_members: bool,
}

/// What a field can be read as.
pub(crate) trait Kind<'a>: Sized {
    const NAME: &'static str;

    fn of(value: &'a Value) -> Option<Self>;
}

macro_rules! kinds {
    ($($type:ty: $name:literal = $read:expr;)*) => {$(
        impl<'a> Kind<'a> for $type {
            const NAME: &'static str = $name;

            fn of(value: &'a Value) -> Option<Self> {
                $read(value)
            }
        }
    )*};
}

kinds! {
    bool: "true or false" = Value::as_bool;
    &'a str: "a string" = Value::as_str;
    &'a Map<String, Value>: "an object" = Value::as_object;
    &'a Vec<Value>: "a list" = Value::as_array;
    f32: "a number" = |value: &Value| value.as_f64().map(|number| number as f32);
    i128: "a whole number" = whole;
    usize: "a whole number, zero or more" = |value| whole(value)?.try_into().ok();
    u32: "a whole number from 0 to 4294967295" = |value| whole(value)?.try_into().ok();
}

/// Some clients write every number with a point.
fn whole(value: &Value) -> Option<i128> {
    let rounded = || value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
    value.as_number()?.as_i128().or_else(rounded)
}

impl<'a> Field<'a> {
    pub(crate) fn root(value: &'a Value) -> Self {
        Self { value, path: String::new(), lacks_members: false }
    }

    pub(crate) fn get(&self, name: &str) -> Self {
        if self.is_set() && !self.value.is_object() {
            return Self { lacks_members: true, ..self.clone() };
        }
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { value: &self.value[name], path: format!("{}{dot}{name}", self.path), lacks_members: false }
    }

    /// The first of these spellings that is set.
    pub(crate) fn any(&self, names: &[&str]) -> Self {
        let set = names.iter().map(|name| self.get(name)).find(Self::is_set);
        set.unwrap_or_else(|| self.get(names[0]))
    }

    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    pub(crate) fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    pub(crate) fn optional<T: Kind<'a>>(&self) -> Result<Option<T>> {
        if self.is_set() { self.required().map(Some) } else { Ok(None) }
    }

    pub(crate) fn required<T: Kind<'a>>(&self) -> Result<T> {
        T::of(self.value).filter(|_| !self.lacks_members).ok_or_else(|| self.expected(T::NAME))
    }

    pub(crate) fn or<T: Kind<'a>>(&self, default: T) -> Result<T> {
        Ok(self.optional()?.unwrap_or(default))
    }

    pub(crate) fn within<T>(&self, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: Kind<'a> + PartialOrd + Display,
    {
        match self.optional()? {
            Some(number) if !range.contains(&number) => {
                Err(self.expected(format!("from {} to {}", range.start(), range.end())))
            }
            number => Ok(number),
        }
    }

    pub(crate) fn one_of(&self, names: &[&str]) -> Result<&'a str> {
        let name = self.required().ok().filter(|name| names.contains(name));
        name.ok_or_else(|| self.expected(format!("one of {}", names.join(", "))))
    }

    pub(crate) fn item(&self, index: usize) -> Self {
        Self { path: format!("{}[{index}]", self.path), ..Self::root(&self.value[index]) }
    }

    /// The items of a list, or none if it is absent.
    pub(crate) fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let (count, list) = (self.optional::<&Vec<_>>()?.map_or(0, Vec::len), self.clone());
        Ok((0..count).map(move |index| list.item(index)))
    }

    pub(crate) fn at_most(&self, limit: usize) -> Result<impl Iterator<Item = Self> + use<'a>> {
        match self.value.as_array().map_or(0, Vec::len) {
            count if count > limit => {
                Err(self.error(format!("has {count} items, over the limit of {limit}")))
            }
            _ => self.items(),
        }
    }

    /// Refuses a standard field that can't be honoured, unless it holds one of the values that do nothing.
    pub(crate) fn unsupported(&self, harmless: &[Value], advice: &str) -> Result<()> {
        let is_same = |other: &Value| match (self.value.as_f64(), other.as_f64()) {
            (Some(a), Some(b)) => a == b,
            _ => self.value == other,
        };
        if self.lacks_members {
            return Err(self.expected("an object"));
        }
        if self.is_set() && !harmless.iter().any(is_same) {
            return Err(self.error(format!("is not supported; {advice}")));
        }
        Ok(())
    }

    pub(crate) fn expected(&self, what: impl Display) -> Error {
        let what = if self.lacks_members { "an object".into() } else { what.to_string() };
        let found = match self.value {
            Value::Null => return self.error(format!("is missing; it must be {what}")),
            Value::String(text) if text.len() > 40 => "a long string".into(),
            Value::Array(items) if !items.is_empty() => "this list".into(),
            Value::Object(_) => "this object".into(),
            short => short.to_string(),
        };
        self.error(format!("must be {what}, not {found}"))
    }

    pub(crate) fn error(&self, complaint: impl Display) -> Error {
        Error::in_field(&self.path, complaint)
    }
}
