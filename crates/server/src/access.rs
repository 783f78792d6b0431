//! Who may call: API keys, and web pages of other sites.

use std::net::IpAddr;

use axum::http::{HeaderMap, HeaderValue, StatusCode, header};

use crate::error::{Error, Result};
use crate::{ApiKey, Options, Origin};

/// Whose request it is: the place of its API key in the list. On a server with no keys, all are one client's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Client(pub(crate) Option<usize>);

pub(crate) struct Access {
    keys: Vec<ApiKey>,
    origins: Vec<Origin>,
    is_loopback: bool,
}

impl Access {
    pub(crate) fn new(options: &Options, address: IpAddr) -> Self {
        let is_loopback = address.to_canonical().is_loopback();
        Self { keys: options.api_keys.clone(), origins: options.origins.clone(), is_loopback }
    }

    /// Whether another machine could call with no key.
    pub(crate) fn is_open(&self) -> bool {
        !self.is_loopback && self.keys.is_empty()
    }

    pub(crate) fn check_key(&self, headers: &HeaderMap) -> Result<Client> {
        let bearer = text(headers, "authorization").and_then(|value| value.split_once(' '));
        let bearer =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
        let mut offered = bearer.into_iter().chain(text(headers, "x-api-key"));
        let known = offered.find_map(|offer| self.keys.iter().position(|key| key.is(offer)));
        if known.is_some() || self.keys.is_empty() {
            return Ok(Client(known));
        }
        let message =
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        Err(Error::new(StatusCode::UNAUTHORIZED, message))
    }

    /// Refuses a page of another site. Gives the origin that CORS must name, if it is an allowed one.
    ///
    /// A site can point its own name at this machine, and then passes for the server's own page. So with no
    /// key to stop it, a public name in `Host` must be allowed too.
    pub(crate) fn check_site(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>> {
        let is_allowed = |origin: &str| self.origins.iter().any(|allowed| allowed.covers(origin));
        let host = text(headers, "host").unwrap_or_default();
        let own = ["http", "https"].map(|scheme| format!("{scheme}://{host}"));
        let trusts_host = !self.keys.is_empty() || is_private(host) || own.iter().any(|own| is_allowed(own));
        let refused = match text(headers, "origin") {
            Some(origin) if is_allowed(origin) => return Ok(headers.get(header::ORIGIN).cloned()),
            Some(origin) if trusts_host && own.iter().any(|own| own.eq_ignore_ascii_case(origin)) => {
                return Ok(None);
            }
            Some(origin) => origin,
            None if trusts_host || !self.is_loopback => return Ok(None),
            None => &own[0],
        };
        let message =
            format!("the site {refused} may not use this server; to let it, pass it to --allow-origin");
        Err(Error::new(StatusCode::FORBIDDEN, message))
    }
}

/// A header that is not text still counts as sent.
fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

/// Whether a `Host` is an address, or a name that nobody can register in public.
fn is_private(host: &str) -> bool {
    let name = host.rsplit_once(':').map_or(host, |(name, _)| name).to_ascii_lowercase();
    let is_reserved = |(_, domain)| ["localhost", "local", "internal"].contains(&domain);
    name.starts_with('[') || name.parse::<IpAddr>().is_ok() || name.rsplit_once('.').is_none_or(is_reserved)
}

/// Lets a page of `origin` read the response, and send the headers that its preflight `asked` for.
pub(crate) fn share(response: &mut HeaderMap, origin: HeaderValue, asked: Option<HeaderValue>) {
    response.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    response.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST, DELETE"));
    response.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from(600));
    response.insert(header::VARY, HeaderValue::from_static("origin"));
    response.extend(asked.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
}

#[cfg(test)]
mod tests {
    use super::*;

    // No test opens a port to the network, so these go without.

    #[test]
    fn only_a_wide_address_with_no_key_is_open() {
        let (keyless, mut keyed) = (Options::new(""), Options::new(""));
        keyed.api_keys.push("key".parse().unwrap());
        let wide = ["0.0.0.0", "::", "192.0.2.1", "::ffff:192.0.2.1"];
        for address in wide.into_iter().chain(["127.0.0.1", "127.8.8.8", "::1", "::ffff:127.0.0.1"]) {
            let is_open = |options| Access::new(options, address.parse().unwrap()).is_open();
            assert_eq!([is_open(&keyless), is_open(&keyed)], [wide.contains(&address), false], "{address}");
        }
    }

    #[test]
    fn a_server_on_the_network_answers_to_any_name_but_not_to_its_pages() {
        let access = Access::new(&Options::new(""), IpAddr::from([0, 0, 0, 0]));
        let mut headers = HeaderMap::new();
        headers.insert(header::HOST, HeaderValue::from_static("models.example:8080"));
        assert!(access.check_site(&headers).is_ok());
        headers.insert(header::ORIGIN, HeaderValue::from_static("http://models.example:8080"));
        assert!(access.check_site(&headers).is_err());
    }
}
