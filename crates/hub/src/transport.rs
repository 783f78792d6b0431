//! The HTTP agent: its timeouts, its proxy, and what its errors mean.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Error, Proxy, ProxyProtocol, Timeout};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A mirror may fetch a whole file before it answers.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
/// For a request whose whole answer is small.
pub(crate) const API_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) fn agent(settings: &celer_env_config::Hub) -> Result<Agent> {
    let proxy = settings.proxy.as_ref().map(|url| {
        proxy(url.expose(), &settings.no_proxy).ok().with_context(|| {
            format!(
                "the proxy {url:?} is not an address like http://host:3128 or socks5://user:password@host:1080; \
                 check HTTPS_PROXY, HTTP_PROXY and ALL_PROXY, and percent-encode any password"
            )
        })
    });
    let config = Agent::config_builder()
        .proxy(proxy.transpose()?)
        .tls_config(tls_config())
        .user_agent(concat!("celer/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        // A renamed repository redirects within the hub. The token never follows to a CDN.
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_resolve(Some(CONNECT_TIMEOUT))
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_per_read(Some(READ_TIMEOUT));
    Ok(config.build().into())
}

/// How every outgoing connection is secured: by ring, with the certificates that the system trusts.
#[allow(deprecated, reason = "the post-quantum provider is a large C library that slows every build")]
pub fn tls_config() -> TlsConfig {
    TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .build()
}

/// ureq parses the address, but takes the other settings only through a builder.
fn proxy(url: &str, direct_hosts: &[String]) -> Result<Proxy, Error> {
    let parsed = Proxy::new(url)?;
    // An unescaped `/`, `?` or `#` in a password would have the user's name taken for the host.
    if url.contains('@') && parsed.username().is_none() {
        return Err(Error::InvalidProxyUrl);
    }
    // Where a proxy is needed, local DNS often does not know the hub. SOCKS4 alone takes no names.
    let resolves_locally = parsed.protocol() == ProxyProtocol::Socks4;
    let mut proxy = Proxy::builder(parsed.protocol())
        .host(parsed.host())
        .port(parsed.port())
        .resolve_target(resolves_locally);
    if let Some(username) = parsed.username() {
        proxy = proxy.username(username).password(parsed.password().unwrap_or_default());
    }
    for host in direct_hosts.iter().map(|host| host.trim_start_matches('.')) {
        proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    proxy.build()
}

/// How a request came to have no response.
pub(crate) enum Fault {
    NoConnection,
    BrokenConnection,
    /// A bad address, certificate or proxy password, which another try would meet again.
    Setup,
}

impl Fault {
    pub(crate) fn of(error: &Error) -> Self {
        match error {
            Error::Io(error) => match error.kind() {
                ErrorKind::UnexpectedEof
                | ErrorKind::ConnectionReset
                | ErrorKind::ConnectionAborted
                | ErrorKind::BrokenPipe => Self::BrokenConnection,
                ErrorKind::InvalidData | ErrorKind::InvalidInput | ErrorKind::PermissionDenied => Self::Setup,
                _ => Self::NoConnection,
            },
            Error::Timeout(Timeout::Resolve | Timeout::Connect)
            | Error::HostNotFound
            | Error::ConnectionFailed
            | Error::ConnectProxyFailed(_) => Self::NoConnection,
            Error::Timeout(_) | Error::Protocol(_) => Self::BrokenConnection,
            _ => Self::Setup,
        }
    }
}

/// The error in words. Two kinds quote an address, which may hold a password or a CDN's signature.
pub(crate) fn explain(error: &Error) -> String {
    match error {
        Error::BadUri(_) => "an address is not valid".into(),
        Error::Protocol(_) => "the answer is not valid HTTP".into(),
        other => other.to_string(),
    }
}
