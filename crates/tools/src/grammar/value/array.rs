//! The rules for arrays.

use serde_json::Value;

use super::{ValueWriter, repeated_after};
use crate::grammar::members::{Count, Member, in_any_order};
use crate::schema::Shape;

impl<'a> ValueWriter<'_, '_, 'a> {
    pub(super) fn array(&mut self, shape: &Shape<'a>) -> String {
        // Drafts before 2020 list the first items under `items`, and call the rest additional.
        let lists = shape.all("prefixItems").chain(shape.all("items")).filter_map(Value::as_array);
        let leading = lists.max_by_key(|list| list.len()).map_or(&[][..], Vec::as_slice);
        let is_old_tuple = shape.all("items").any(Value::is_array);
        let rest =
            self.shapes(&Vec::from_iter(shape.all(if is_old_tuple { "additionalItems" } else { "items" })));
        let (least, mut most) = shape.count_range("minItems", "maxItems");
        if rest.is_empty() {
            // No value fits after the leading items.
            most = Some(most.unwrap_or(u64::MAX).min(leading.len() as u64));
        }
        if most.is_some_and(|most| most < least) {
            self.findings.contradiction = Some("its minItems is above its maxItems");
            return self.array(&Shape::ANY);
        }
        let end = self.bracket("]");
        if let Some(set) = self.set(shape, &rest)
            && leading.is_empty()
            && least <= 1
            && most.is_none()
        {
            let empty_end = if least == 0 { Some(end.as_str()) } else { None };
            return format!(r#""[" {}"#, in_any_order(self.lark, set, empty_end, &end));
        }

        // It is built from the last item back, since each optional item holds those that follow it.
        let spelled = (leading.len().max(1) as u64).min(most.unwrap_or(u64::MAX));
        let mut items = String::new();
        if most.is_none_or(|most| most > spelled) {
            let item = self.one_of(&rest);
            items = repeated_after(spelled, &self.listed(&item, Count::Repeated).later, (least, most));
        }
        for index in (0..spelled).rev() {
            let value = match leading.get(index as usize) {
                Some(schema) => self.value(&[schema]),
                None => self.one_of(&rest),
            };
            let entry = self.listed(&value, Count::Optional);
            let entry = if index == 0 { entry.first } else { entry.later };
            items = self.lark.rule(&format!("({entry} {items}){}", if index < least { "" } else { "?" }));
        }
        format!(r#""[" {items} {end}"#)
    }

    /// The items of an array in which each of some listed values may stand once.
    fn set(&mut self, array: &Shape, items: &[Shape]) -> Option<Vec<Member>> {
        let [item] = items else { return None };
        let values = item.options()?;
        if values.is_empty() || !array.all("uniqueItems").any(|unique| unique == true) {
            return None;
        }
        let member = |value: &&Value| {
            let value = self.constant(value);
            self.listed(&value, Count::Optional)
        };
        Some(values.iter().map(member).collect())
    }
}
