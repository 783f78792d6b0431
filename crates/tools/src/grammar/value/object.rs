//! The rules for objects.

use serde_json::Value;

use super::{ValueWriter, repeated_after};
use crate::grammar::MAX_SCHEMA_PROPERTIES;
use crate::grammar::lark::quoted;
use crate::grammar::members::{Count, Member, in_any_order};
use crate::grammar::string::{Constraints, Quoting};
use crate::schema::{Property, Shape};

/// The keys that an object may have beyond those that it lists, with the schemas of their values.
pub(in crate::grammar) struct OtherKeys<'a> {
    pub(in crate::grammar) keys: Constraints,
    pub(in crate::grammar) schemas: Vec<&'a Value>,
    pub(in crate::grammar) count: Count,
}

impl<'a> ValueWriter<'_, '_, 'a> {
    pub(super) fn object(&mut self, shape: &Shape<'a>, is_call: bool) -> String {
        let properties = self.properties(shape);
        let mut members = Vec::new();
        for (property, shapes) in &properties {
            let key = self.key(property.key);
            let value = self.one_of(shapes);
            let count = if property.is_required { Count::Required } else { Count::Optional };
            members.push(self.member(&key, &value, count));
        }
        let listed = Vec::from_iter(shape.properties().iter().map(|property| property.key));
        for OtherKeys { keys, schemas, count } in self.other_keys(shape, is_call) {
            let key = self.other_key(&keys, &listed);
            let value = self.value(&schemas);
            members.push(self.member(&key, &value, count));
        }
        match (&members[..], shape.count_range("minProperties", "maxProperties")) {
            ([only], (least @ 1.., most)) | ([only], (least, most @ Some(1..))) if listed.is_empty() => {
                let later = repeated_after(1, &only.later, (least, most));
                let optional = if least == 0 { "?" } else { "" };
                format!(r#""{{" ({} {later}){optional} {}"#, only.first, self.bracket("}"))
            }
            _ => format!(r#""{{" {}"#, self.members(members)),
        }
    }

    /// The properties that can be written, each with its shapes.
    pub(in crate::grammar) fn properties(
        &mut self,
        shape: &Shape<'a>,
    ) -> Vec<(Property<'a>, Vec<Shape<'a>>)> {
        let properties = shape.properties();
        if self.counted.insert(shape.identity()) {
            self.findings.properties += properties.len();
        }
        if self.findings.properties > MAX_SCHEMA_PROPERTIES {
            return Vec::new();
        }
        let with_shapes = properties.into_iter().map(|property| {
            let shapes = self.shapes(&property.schemas);
            (property, shapes)
        });
        with_shapes.filter(|(property, shapes)| property.is_required || !shapes.is_empty()).collect()
    }

    /// Nobody who lists a function's parameters wants others made up, so a call has none unless its schema says so.
    /// Nor has an answer.
    pub(in crate::grammar) fn other_keys(&self, shape: &Shape<'a>, is_call: bool) -> Vec<OtherKeys<'a>> {
        let patterns = shape.all("patternProperties").filter_map(Value::as_object).flatten();
        let by_pattern = |(pattern, schema): (&String, &'a Value)| OtherKeys {
            keys: Constraints::matching([pattern.as_str()]),
            schemas: vec![schema],
            count: Count::Repeated,
        };
        let mut others: Vec<_> = patterns.map(by_pattern).collect();
        let schemas: Vec<_> = shape.all("additionalProperties").collect();
        let listed =
            shape.all("properties").filter_map(Value::as_object).map(|listed| listed.len() as u64).max();
        let least = shape.count_range("minProperties", "maxProperties").0;
        let is_complete = listed.is_some_and(|listed| is_call || (self.is_unseen && listed >= least.max(1)));
        if !(is_complete && schemas.is_empty()) {
            let count = if schemas.is_empty() { Count::RepeatedLast } else { Count::Repeated };
            for names in self.shapes(&Vec::from_iter(shape.all("propertyNames"))) {
                others.push(OtherKeys { keys: Constraints::of(&names), schemas: schemas.clone(), count });
            }
        }
        others.retain(|other| !self.shapes(&other.schemas).is_empty());
        others
    }

    pub(in crate::grammar) fn key(&mut self, key: &str) -> String {
        let in_quotes = self.quoted_text(|quoting| quoting.text(key));
        if self.notation.bare_keys {
            self.lark.rule(&format!("{} | {in_quotes}", quoted(key)))
        } else {
            in_quotes
        }
    }

    fn other_key(&mut self, keys: &Constraints, listed: &[&str]) -> String {
        let unlisted = |quoting: Quoting| {
            let excluded = listed.iter().map(|key| format!(" & ~{}", quoting.text(key)));
            format!("({}{})", keys.expression(quoting), excluded.collect::<String>())
        };
        if self.notation.bare_keys {
            return self
                .lark
                .terminal(&format!(r#"{} & /[^\s:{{}}"'][^:{{}}\n]{{0,63}}/"#, unlisted(Quoting::Bare)));
        }
        self.quoted_text(unlisted)
    }

    pub(in crate::grammar) fn member(&mut self, key: &str, value: &str, count: Count) -> Member {
        let entry = format!("{key} {} {} {value}", self.sign(":"), self.line_gap());
        self.listed(&entry, count)
    }

    /// An object's members and its closing brace.
    pub(in crate::grammar) fn members(&mut self, members: Vec<Member>) -> String {
        let end = self.bracket("}");
        in_any_order(self.lark, members, Some(&end), &end)
    }
}
