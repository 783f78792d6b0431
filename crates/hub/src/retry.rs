//! Which failures are worth another try, and how long to wait before it.

use std::fmt;
use std::time::{Duration, SystemTime};

use anyhow::{Error, Result};
use ureq::http::{HeaderMap, StatusCode};

pub(crate) const FIRST_DELAY: Duration = Duration::from_millis(500);
pub(crate) const RETRIES: u32 = 5;
/// The hub's rate limits start afresh every five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(310);

/// Why one attempt failed.
pub(crate) enum Failure {
    /// Another attempt may succeed.
    Transient(Transient),
    Permanent(Error),
}

pub(crate) struct Transient {
    /// What happened, as a clause.
    pub(crate) cause: String,
    /// What the user can do if it lasts.
    pub(crate) advice: &'static str,
    pub(crate) retries: u32,
    /// How long the server asked to be left alone.
    pub(crate) retry_after: Option<Duration>,
}

impl Transient {
    pub(crate) fn new(cause: String, advice: &'static str) -> Self {
        Self { cause, advice, retries: RETRIES, retry_after: None }
    }
}

impl From<Transient> for Failure {
    fn from(transient: Transient) -> Self {
        Self::Transient(transient)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

/// A transient failure that outlasted its retries: the hub is down or out of reach.
#[derive(Debug)]
pub(crate) struct Unavailable(String);

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Repeats an attempt while it fails in a way that may pass, and waits twice as long each time.
pub(crate) fn with_backoff<T>(
    first_delay: Duration,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let mut retried = 0;
    loop {
        celer_allowance::check()?;
        let Transient { cause, advice, retries, retry_after } = match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Permanent(error)) => return Err(error),
            Err(Failure::Transient(transient)) => transient,
        };
        let asked = retry_after.unwrap_or_default();
        if asked > LONGEST_WAIT {
            let message = format!("{cause}, and asks for a wait of {} s; {advice}", asked.as_secs());
            return Err(Error::msg(Unavailable(message)));
        }
        if retried >= retries {
            return Err(Error::msg(Unavailable(format!("{cause}; {advice}"))));
        }
        let wait = asked.max(first_delay * (1 << retried));
        tracing::info!("{cause}; trying again in {:.1} s", wait.as_secs_f64());
        std::thread::sleep(wait);
        retried += 1;
    }
}

pub(crate) fn is_transient(status: StatusCode) -> bool {
    status.is_server_error() || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status)
}

/// The wait that a response asks for, in the standard header or in the one that the hub's rate limiter sends.
pub(crate) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    header("retry-after").and_then(seconds_or_date).max(header("ratelimit").and_then(until_reset))
}

fn seconds_or_date(text: &str) -> Option<Duration> {
    match text.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok(),
    }
}

/// `"api";r=0;t=55` says that no requests remain for the next 55 seconds.
fn until_reset(text: &str) -> Option<Duration> {
    let number = |key| text.split([';', ',']).find_map(|part| part.trim().strip_prefix(key)?.parse().ok());
    number("t=").filter(|_| number("r=") == Some(0)).map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_read_in_each_form() {
        let seconds = |name, value: &str| {
            let mut headers = HeaderMap::new();
            headers.insert::<&str>(name, value.parse().unwrap());
            retry_after(&headers).map(|wait| wait.as_secs())
        };
        let in_a_minute = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(60));
        assert_eq!(seconds("retry-after", "7"), Some(7));
        assert!(matches!(seconds("retry-after", &in_a_minute), Some(50..=60)));
        assert_eq!(seconds("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), None);
        assert_eq!(seconds("retry-after", "soon"), None);
        assert_eq!(seconds("ratelimit", r#""api";r=0;t=55"#), Some(55));
        assert_eq!(seconds("ratelimit", r#""api";r=9;t=55"#), None);
    }
}
