//! Brings the spellings of JSON Schema's older drafts to the latest.

use serde_json::{Map, Value};

use crate::regex::portable;

/// These keywords hold data, and not schemas.
pub(super) const DATA: [&str; 3] = ["const", "enum", "dependentRequired"];

/// Schemas seldom say which draft they follow, and often mix them, so older spellings are brought to the latest.
/// A property that has a keyword's name is told apart by its value, which is a schema.
pub(super) fn modernize(schema: &mut Value) {
    /// These constrain nothing, so one of the wrong type is no reason to refuse.
    const ANNOTATIONS: [&str; 5] = ["$schema", "$comment", "title", "description", "examples"];
    let part = match schema {
        Value::Array(items) => return items.iter_mut().for_each(modernize),
        Value::Object(part) => part,
        _ => return,
    };
    part.retain(|key, value| !ANNOTATIONS.contains(&key.as_str()) || value.is_object() || value.is_boolean());
    if let Some(Value::String(pattern)) = part.get_mut("pattern") {
        *pattern = portable(pattern);
    }
    if part.get("items").is_some_and(Value::is_array) {
        rename(part, "items", "prefixItems");
        rename(part, "additionalItems", "items");
    }
    for (bound, exclusive) in [("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")] {
        if part.get(exclusive).is_some_and(Value::is_boolean)
            && part.shift_remove(exclusive) == Some(true.into())
        {
            rename(part, bound, exclusive);
        }
    }
    part.iter_mut().filter(|(key, _)| !DATA.contains(&key.as_str())).for_each(|(_, value)| modernize(value));
}

fn rename(part: &mut Map<String, Value>, old: &str, new: &str) {
    if let Some(value) = part.shift_remove(old) {
        part.insert(new.into(), value);
    }
}
