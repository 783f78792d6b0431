//! Reads a JSON schema as a list of alternative shapes, with its references and combinators worked out.
//!
//! A shape may admit more than the schema does, as when that uses `not`, but never less.

use std::collections::{HashMap, HashSet};
use std::ops::{BitAnd, BitOr};

use serde_json::{Map, Value};

/// A schema can refer to itself and multiply its alternatives, so only this many of its parts are read.
const MAX_PARTS: usize = 4096;
const MAX_DEPTH: usize = 32;

/// The keywords that a shape is read from. A part with none of them only annotates or combines others.
const KEYWORDS: [&str; 25] = [
    "type",
    "enum",
    "const",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "items",
    "prefixItems",
    "additionalItems",
    "minItems",
    "maxItems",
    "uniqueItems",
    "properties",
    "required",
    "additionalProperties",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
];

/// A set of JSON types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Types(u8);

impl Types {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const NULL: Self = Self(1);
    pub(crate) const BOOLEAN: Self = Self(1 << 1);
    pub(crate) const INTEGER: Self = Self(1 << 2);
    pub(crate) const FRACTION: Self = Self(1 << 3);
    pub(crate) const STRING: Self = Self(1 << 4);
    pub(crate) const ARRAY: Self = Self(1 << 5);
    pub(crate) const OBJECT: Self = Self(1 << 6);
    pub(crate) const NUMBER: Self = Self(Self::INTEGER.0 | Self::FRACTION.0);
    pub(crate) const ALL: Self = Self((1 << 7) - 1);

    pub(crate) fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(_) => Self::NUMBER,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// What a `type` keyword allows. A name that JSON Schema lacks rules nothing out.
    fn named(name: &Value) -> Self {
        if let Value::Array(names) = name {
            return names.iter().map(Self::named).fold(Self::NONE, BitOr::bitor);
        }
        match name.as_str() {
            Some("null") => Self::NULL,
            Some("boolean") => Self::BOOLEAN,
            Some("integer") => Self::INTEGER,
            Some("number") => Self::NUMBER,
            Some("string") => Self::STRING,
            Some("array") => Self::ARRAY,
            Some("object") => Self::OBJECT,
            _ => Self::ALL,
        }
    }

    pub(crate) fn has(self, any_of: Self) -> bool {
        self & any_of != Self::NONE
    }

    pub(crate) fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Types {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

/// One alternative of a schema: a value of these types that fits all of these parts.
#[derive(Clone, Debug)]
pub(crate) struct Shape<'a> {
    pub(crate) types: Types,
    parts: Vec<&'a Map<String, Value>>,
}

/// Tells shapes apart by the places in the schema that they come from.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Identity(Types, Vec<usize>);

/// A member that an object's schema lists or requires.
pub(crate) struct Property<'a> {
    pub(crate) key: &'a str,
    /// Its value fits all of them.
    pub(crate) schemas: Vec<&'a Value>,
    pub(crate) is_required: bool,
}

/// The shapes of a value that fits all of `schemas`; none if no value can. `root` holds what they refer to.
pub(crate) fn shapes<'a>(schemas: &[&'a Value], root: &'a Value) -> Vec<Shape<'a>> {
    let mut reader = Reader { root, parts_left: MAX_PARTS };
    let mut shapes = vec![Shape::ANY];
    for schema in schemas {
        let more = reader.read(schema, 0);
        shapes = reader.intersect(shapes, &more);
    }
    shapes
}

struct Reader<'a> {
    root: &'a Value,
    parts_left: usize,
}

impl<'a> Reader<'a> {
    fn read(&mut self, schema: &'a Value, depth: usize) -> Vec<Shape<'a>> {
        let part = match schema {
            Value::Bool(false) => return Vec::new(),
            Value::Object(part) if self.parts_left > 0 && depth < MAX_DEPTH => part,
            _ => return vec![Shape::ANY],
        };
        self.parts_left -= 1;
        let mut shapes = vec![Shape::of(part)];
        let target = schema["$ref"].as_str().and_then(|path| self.root.pointer(path.strip_prefix('#')?));
        let list = |key: &str| schema[key].as_array().into_iter().flatten();
        for other in target.into_iter().chain(list("allOf").take(self.parts_left)) {
            let more = self.read(other, depth + 1);
            shapes = self.intersect(shapes, &more);
        }
        for key in ["anyOf", "oneOf"] {
            if (1..=self.parts_left).contains(&list(key).count()) {
                let options: Vec<_> = list(key).flat_map(|option| self.read(option, depth + 1)).collect();
                shapes = self.intersect(shapes, &options);
            }
        }
        // OpenAPI's spelling.
        if schema["nullable"] == true {
            shapes.push(Shape { types: Types::NULL, ..Shape::ANY });
        }
        shapes
    }

    fn intersect(&mut self, left: Vec<Shape<'a>>, right: &[Shape<'a>]) -> Vec<Shape<'a>> {
        if left.len() > 1 {
            match self.parts_left.checked_sub(left.len() * right.len()) {
                Some(parts_left) => self.parts_left = parts_left,
                None => return left,
            }
        }
        let pairs = left.iter().flat_map(|left| right.iter().map(move |right| left.and(right)));
        pairs.filter(|shape| shape.types != Types::NONE).collect()
    }
}

impl<'a> Shape<'a> {
    pub(crate) const ANY: Self = Self { types: Types::ALL, parts: Vec::new() };

    fn of(part: &'a Map<String, Value>) -> Self {
        let constrains = KEYWORDS.iter().any(|&keyword| part.contains_key(keyword));
        let types = part.get("type").map_or(Types::ALL, Types::named);
        Self { types, parts: if constrains { vec![part] } else { Vec::new() } }
    }

    fn and(&self, other: &Self) -> Self {
        let is_new = |part: &&&Map<_, _>| !self.parts.iter().any(|own| std::ptr::eq(*own, **part));
        let parts = self.parts.iter().chain(other.parts.iter().filter(is_new)).copied().collect();
        Self { types: self.types & other.types, parts }
    }

    /// The same shape, less the types that are not among these.
    pub(crate) fn only(&self, types: Types) -> Self {
        Self { types: self.types & types, parts: self.parts.clone() }
    }

    pub(crate) fn identity(&self) -> Identity {
        Identity(self.types, self.parts.iter().map(|&part| std::ptr::from_ref(part).addr()).collect())
    }

    /// The keyword's value in each part that has it.
    pub(crate) fn all(&self, keyword: &'static str) -> impl Iterator<Item = &'a Value> + use<'a, '_> {
        self.parts.iter().filter_map(move |part| part.get(keyword))
    }

    /// The tightest of the lower and of the upper limits on a count.
    pub(crate) fn count_range(&self, least: &'static str, most: &'static str) -> (u64, Option<u64>) {
        let counts = |keyword| self.all(keyword).filter_map(Value::as_u64);
        (counts(least).max().unwrap_or(0), counts(most).min())
    }

    /// The only values that fit, if the schema lists them.
    pub(crate) fn options(&self) -> Option<Vec<&'a Value>> {
        let enums = self.all("enum").filter_map(|list| Some(list.as_array()?.as_slice()));
        let mut lists = self.all("const").map(std::slice::from_ref).chain(enums);
        let mut options: Vec<_> = lists.next()?.iter().collect();
        for list in lists {
            let listed: HashSet<_> = list.iter().collect();
            options.retain(|option| listed.contains(option));
        }
        options.retain(|option| self.types.has(Types::of(option)));
        Some(options)
    }

    /// The types that its values really have, which a list of options narrows.
    pub(crate) fn value_types(&self) -> Types {
        let of_all =
            |options: Vec<&Value>| options.into_iter().map(Types::of).fold(Types::NONE, BitOr::bitor);
        self.options().map_or(self.types, of_all)
    }

    /// In the schema's order.
    pub(crate) fn properties(&self) -> Vec<Property<'a>> {
        let listed = self.all("properties").filter_map(Value::as_object).flatten();
        let listed = listed.map(|(key, schema)| (key.as_str(), Some(schema)));
        let required = self.all("required").filter_map(Value::as_array).flatten().filter_map(Value::as_str);
        let mut properties = Vec::new();
        let mut places = HashMap::new();
        for (key, schema) in listed.chain(required.map(|key| (key, None))) {
            let place = *places.entry(key).or_insert_with(|| {
                properties.push(Property { key, schemas: Vec::new(), is_required: false });
                properties.len() - 1
            });
            properties[place].schemas.extend(schema);
            properties[place].is_required |= schema.is_none();
        }
        properties
    }

    /// Whether it forbids members that it does not list.
    pub(crate) fn is_closed(&self) -> bool {
        self.all("additionalProperties").any(|schema| schema == false)
            && self.all("patternProperties").next().is_none()
    }
}
