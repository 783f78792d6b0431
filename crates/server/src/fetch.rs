//! Fetches pictures from the hosts that an operator has allowed, and from no other.

use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use celer::Image;
use celer_image::limits::FILE_BYTES;
use ureq::Agent;
use ureq::http::uri::Authority;
use ureq::http::{Uri, header};

/// For all the pictures of one request.
const FETCH_TIME: Duration = Duration::from_secs(20);
const MAX_REDIRECTS: usize = 3;

/// A host, such as `images.example.com`. It covers HTTP and HTTPS on their usual ports, unless it names a port.
#[derive(Clone, Debug)]
pub struct ImageHost(Authority);

impl ImageHost {
    /// The URL is read by the same parser that the request then goes by.
    fn covers(&self, url: &Uri) -> bool {
        let usual_port = match url.scheme_str() {
            Some("http") => 80,
            Some("https") => 443,
            _ => return false,
        };
        url.host().is_some_and(|host| host.eq_ignore_ascii_case(self.0.host()))
            && url.port_u16().unwrap_or(usual_port) == self.0.port_u16().unwrap_or(usual_port)
    }
}

impl FromStr for ImageHost {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_plain = |given: &Authority| {
            let has_sound_port = given.port().is_some() || given.as_str() == given.host();
            !given.host().is_empty() && has_sound_port && !given.as_str().contains(['@', '*'])
        };
        let host = text.trim().parse().ok().filter(is_plain);
        host.map(Self).context("write a host like images.example.com or 10.0.0.5:9000")
    }
}

pub(crate) struct Fetcher {
    hosts: Vec<ImageHost>,
    agent: Agent,
}

impl Fetcher {
    pub(crate) fn new(hosts: Vec<ImageHost>) -> Self {
        let config = Agent::config_builder()
            .proxy(None)
            .tls_config(celer_hub::tls_config())
            .user_agent(concat!("celer/", env!("CARGO_PKG_VERSION")))
            // Each redirect must lead to an allowed host too, so they are followed here.
            .max_redirects(0)
            .http_status_as_error(false);
        Self { hosts, agent: config.build().into() }
    }

    /// Gets a picture for a request whose preparation began at `start`. No error quotes the URL, which may hold a secret.
    pub(crate) fn fetch(&self, url: &str, start: Instant) -> Result<Image> {
        let is_allowed = |url: &Uri| self.hosts.iter().any(|host| host.covers(url));
        let mut url = url.parse().ok().filter(is_allowed).context(
            "the server opens no file, and fetches no URL unless its host is allowed with --allow-image-host; send the \
             picture as a data URL",
        )?;
        // The work starts again in a larger lane if this one is too small, and should do so before the download.
        celer_allowance::afford(2 * FILE_BYTES)?;
        for _ in 0..=MAX_REDIRECTS {
            let time_left = FETCH_TIME.saturating_sub(start.elapsed());
            let request = self.agent.get(&url).config().timeout_global(Some(time_left)).build();
            let response = request.call().map_err(|error| anyhow!("it could not be fetched ({error})"))?;
            let status = response.status();
            if let Some(location) =
                response.headers().get(header::LOCATION).filter(|_| status.is_redirection())
            {
                let target = location.to_str().ok().and_then(|location| resolve(&url, location));
                url = target.filter(is_allowed).context("its host redirects to one that is not allowed")?;
                continue;
            }
            ensure!(status.is_success(), "its host answered {status}");
            let image = Image::read(response.into_body().into_reader())?;
            celer_allowance::spend(image.file_bytes())?;
            return Ok(image);
        }
        bail!("its host redirects more than {MAX_REDIRECTS} times")
    }
}

/// Where a redirect leads, which may be a path on the same host.
fn resolve(from: &Uri, location: &str) -> Option<Uri> {
    let mut target = location.parse::<Uri>().ok()?.into_parts();
    if target.authority.is_none() {
        (target.scheme, target.authority) = (from.scheme().cloned(), from.authority().cloned());
    }
    Uri::from_parts(target).ok()
}
