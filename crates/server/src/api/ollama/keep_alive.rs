//! `keep_alive`: how long a model stays in memory after a request.

use std::time::Duration;

use celer::HeldModel;
use jiff::SignedDuration;
use serde_json::Value;

use crate::error::Result;
use crate::field::Field;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum KeepAlive {
    AsBefore,
    For(Duration),
    UntilRoomIsNeeded,
}

impl KeepAlive {
    pub(super) const NOT_AT_ALL: Self = Self::For(Duration::ZERO);

    /// Seconds, or a duration such as `1h30m`. A negative one has no end.
    pub(super) fn read(field: &Field) -> Result<Self> {
        let seconds = match field.value {
            Value::Null => return Ok(Self::AsBefore),
            Value::String(text) => text
                .parse()
                .ok()
                .or_else(|| text.parse::<SignedDuration>().ok().map(|time| time.as_secs_f64())),
            number => number.as_f64(),
        };
        let seconds = seconds.filter(|seconds| seconds.is_finite());
        let seconds = seconds.ok_or_else(|| field.expected("seconds, or a duration such as \"5m\""))?;
        Ok(Duration::try_from_secs_f64(seconds).map_or(Self::UntilRoomIsNeeded, Self::For))
    }

    pub(super) fn apply_to(self, model: &HeldModel) {
        match self {
            Self::AsBefore => {}
            Self::For(time) => model.keep_for(Some(time)),
            Self::UntilRoomIsNeeded => model.keep_for(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn it_takes_seconds_and_the_durations_of_go() {
        let read = |value: Value| KeepAlive::read(&Field::root(&value)).ok();
        for (value, seconds) in [
            (json!(0), 0.0),
            (json!("0s"), 0.0),
            (json!(2.5), 2.5),
            (json!("1h30m"), 5400.0),
            (json!("1.5h"), 5400.0),
            (json!("250ms"), 0.25),
            (json!("30"), 30.0),
        ] {
            assert_eq!(read(value), Some(KeepAlive::For(Duration::from_secs_f64(seconds))));
        }
        for value in [json!(-1), json!("-1m"), json!("-1"), json!(1e300)] {
            assert_eq!(read(value), Some(KeepAlive::UntilRoomIsNeeded));
        }
        for value in [json!("soon"), json!("NaN"), json!(true), json!([5])] {
            assert_eq!(read(value), None);
        }
    }
}
