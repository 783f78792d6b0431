//! Finds the markup of arguments that are written one by one.

use serde_json::{Value, json};

use super::Samples;
use super::calls::Span;
use crate::dialect::atoms::{is_blank, split_shared_start, strip_end, strip_start};
use crate::dialect::{Arguments, Fields, Notation, Pattern, Wrapper};
use crate::probe::{KEYS, TOOLS, VALUES};
use crate::schema::Types;

const NUMBER: u32 = 7351;

impl Samples<'_> {
    /// `call` has two string arguments. A call with none shows which of its markup is theirs.
    pub(super) fn fields_span(&self, call: &str) -> Option<Span> {
        let empty = self.call(&json!({}))?;
        let (before_key, rest) = call.split_once(KEYS[0])?;
        let after_name = before_key.rsplit_once(TOOLS[0])?.1;
        let after_empty_name = empty.rsplit_once(TOOLS[0])?.1;
        let (head_end, open) = split_shared_start(after_name, after_empty_name);
        let trail = strip_start(after_empty_name, head_end)?;

        let (before_value, rest) = rest.split_once(VALUES[0])?;
        let (between, rest) = rest.split_once(KEYS[1])?;
        let after_value = rest.split_once(VALUES[1])?.1;
        let close = strip_end(after_value, trail)?.trim_end();
        let separator = strip_end(strip_start(between, close)?, open)?;
        let fields = Fields {
            open: Pattern::new(open),
            separator: Pattern::new(if is_blank(separator) && !is_blank(open) { "" } else { separator }),
            wrappers: self.wrappers(Wrapper::new(Types::STRING, before_value, close), trail)?,
        };
        let range = before_key.len() - open.len()..call.len() - after_value.len() + close.len();
        Some(Span {
            range,
            arguments: Arguments::Fields(fields),
            notation: self.notation(trail).unwrap_or_default(),
        })
    }

    /// All that the template writes after the key of a call's only argument.
    fn wrapped(&self, value: &Value, trail: &str) -> Option<String> {
        let call = self.call(&json!({KEYS[0]: value}))?;
        Some(strip_end(call.split_once(KEYS[0])?.1, trail)?.trim_end().to_owned())
    }

    /// The wrapper of a value, which starts with one of the `spellings` and ends with `end`.
    fn wrapper(&self, value: &Value, spellings: &[&str], end: &str, trail: &str) -> Option<Wrapper> {
        let text = self.wrapped(value, trail)?;
        let (open, rest) = spellings.iter().find_map(|spelling| text.rsplit_once(spelling))?;
        Some(Wrapper::new(Types::of(value), open, rest.split_once(end)?.1))
    }

    /// Some templates name each value's type, or wrap only strings, or only those that hold markup.
    fn wrappers(&self, string: Wrapper, trail: &str) -> Option<Vec<Wrapper>> {
        let digits = NUMBER.to_string();
        let mut integer = self.wrapper(&NUMBER.into(), &[&digits], "", trail)?;
        let awkward = format!("{}\"<&\n{}", VALUES[0], VALUES[1]);
        let awkward_string = self.wrapper(&awkward.as_str().into(), &[&awkward], "", trail);
        let mut strings = Vec::from_iter([string].into_iter().chain(awkward_string.clone()));
        // The template escapes its strings, so they are values like any other.
        let is_escaped = || self.wrapped(&"\n".into(), trail).is_some_and(|text| text.contains("\\n"));
        if awkward_string.is_none() && is_escaped() {
            strings.clear();
            integer.holds_bare_text = false;
        }
        let others = [
            self.wrapper(&json!(0.5), &["0.5"], "", trail)
                .map(|wrapper| Wrapper { types: Types::FRACTION, ..wrapper }),
            self.wrapper(&json!(true), &["true", "True"], "", trail),
            self.wrapper(&Value::Null, &["null", "None"], "", trail),
            self.wrapper(&json!([NUMBER]), &[&format!("[{NUMBER}")], "]", trail),
            self.wrapper(&json!({"k": NUMBER}), &["{"], "}", trail),
        ];
        let found: Vec<_> = strings.into_iter().chain(others.into_iter().flatten()).collect();
        integer.types = found.iter().fold(Types::ALL, |left, wrapper| left.without(wrapper.types));

        let mut wrappers = vec![integer];
        for wrapper in found {
            match wrappers.iter_mut().find(|known| known.open == wrapper.open && known.close == wrapper.close)
            {
                Some(known) => known.types = known.types | wrapper.types,
                None => wrappers.push(wrapper),
            }
        }
        Some(wrappers)
    }

    /// How a key and a string are written inside a value. Templates mix Python's spellings with JSON's there.
    fn notation(&self, trail: &str) -> Option<Notation> {
        let text = self.wrapped(&json!({KEYS[1]: VALUES[0]}), trail)?;
        let (after_key, rest) = text.split_once(KEYS[1])?.1.split_once(VALUES[0])?;
        let (key_end, open) = after_key.split_once(':')?;
        let open = open.trim();
        let close = rest.split_once('}')?.0.trim();
        let has_own_quotes = !["", "\"", "'"].contains(&open) && !close.is_empty();
        let delimiters = if has_own_quotes { Some((open.into(), close.into())) } else { None };
        Some(Notation { python: true, bare_keys: is_blank(key_end), delimiters })
    }
}
