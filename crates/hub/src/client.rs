//! The three requests that a download makes, and what their failures mean.
//!
//! Files come over plain HTTP, which the hub offers for Xet storage too and which mirrors can serve.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use crate::cache::is_commit;
use crate::repo::{Repo, is_plain};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A mirror may fetch a whole file before it answers.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LISTING_BYTES: u64 = 32 << 20;

/// A file of one commit.
pub(crate) struct RemoteFile {
    pub(crate) name: String,
    /// The name of its blob: a SHA-256 for large files, a Git hash for small ones.
    pub(crate) etag: String,
    pub(crate) size: u64,
    url: String,
}

/// Talks to the hub about one repository.
pub(crate) struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    token: Option<String>,
    pub(crate) repo: &'a Repo,
}

impl<'a> Client<'a> {
    pub(crate) fn new(settings: &'a celer_env_config::Hub, repo: &'a Repo) -> Result<Self> {
        let saved = || std::fs::read_to_string(settings.home.as_ref()?.join("token")).ok();
        let token = settings.token.as_ref().map(|token| token.expose().to_owned()).or_else(saved);
        let token = token.map(|token| token.trim_start_matches('\u{FEFF}').trim().to_owned());
        let token = token.filter(|token| !token.is_empty());
        ensure!(
            token.iter().flat_map(|token| token.chars()).all(|c| c.is_ascii_graphic()),
            "the Hugging Face token has spaces or odd characters in it; check HF_TOKEN or log in again"
        );
        #[allow(deprecated, reason = "the post-quantum provider is a large C library that slows every build")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("celer/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // A renamed repository redirects within the hub. The token never follows to a CDN.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(READ_TIMEOUT));
        Ok(Self { agent: config.build().into(), endpoint: &settings.endpoint, token, repo })
    }

    /// The commit that the revision stands for now, and the names of its files.
    pub(crate) fn list(&self) -> Result<(String, BTreeSet<String>)> {
        #[derive(Deserialize)]
        struct Listing {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let revision = self.repo.revision().replace('/', "%2F");
        let url = format!("{}/api/models/{}/revision/{revision}", self.endpoint, self.repo.id);
        let mut response =
            self.send(self.agent.get(url).config().timeout_global(Some(LIST_TIMEOUT)).build())?;
        let body = response.body_mut().with_config().limit(MAX_LISTING_BYTES).read_to_vec();
        let listing =
            serde_json::from_slice::<Listing>(&body.map_err(|error| self.unreachable(&error))?).ok();
        let listing = listing.filter(|listing| is_commit(&listing.sha)).with_context(|| self.not_a_hub())?;
        Ok((listing.sha, listing.siblings.into_iter().map(|file| file.rfilename).collect()))
    }

    /// Asks for a file's hash and size.
    pub(crate) fn describe(&self, commit: &str, name: &str) -> Result<RemoteFile> {
        let url = format!("{}/{}/resolve/{commit}/{name}", self.endpoint, self.repo.id);
        // The hub describes a large file in its redirect; the CDN's own ETag is something else.
        let first = self.send(self.agent.head(&url).config().max_redirects(0).build())?;
        let (mut etag, mut size) = (header(&first, "x-linked-etag"), header(&first, "x-linked-size"));
        if etag.is_none() || size.is_none() {
            let last =
                if first.status().is_redirection() { self.send(self.agent.head(&url))? } else { first };
            etag = etag.or_else(|| header(&last, "etag"));
            size = size.or_else(|| header(&last, "content-length"));
        }
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned());
        let described = etag.filter(|etag| is_plain(etag)).zip(size.and_then(|size| size.parse().ok()));
        let (etag, size) = described.with_context(|| self.not_a_hub())?;
        Ok(RemoteFile { name: name.to_owned(), etag, size, url })
    }

    /// Reads a file from `offset`, or from 0 if the server cannot skip. Returns where it starts.
    pub(crate) fn open(&self, file: &RemoteFile, offset: u64) -> Result<(u64, impl Read + use<>)> {
        let mut request = self.agent.get(&file.url);
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let response = self.send(request)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        Ok((start, response.into_body().into_reader()))
    }

    fn send(&self, mut request: RequestBuilder<ureq::typestate::WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let response = request.call().map_err(|error| self.unreachable(&error))?;
        if response.status().as_u16() >= 400 {
            return Err(self.refusal(&response));
        }
        Ok(response)
    }

    /// The endpoint without any password in it, for messages.
    fn address(&self) -> &str {
        self.endpoint.rsplit_once('@').map_or(self.endpoint, |(_, host)| host)
    }

    fn unreachable(&self, error: &ureq::Error) -> Error {
        anyhow!(
            "cannot reach {} to download {} ({error}); check the network and HF_ENDPOINT, or give a local folder",
            self.address(),
            self.repo
        )
    }

    fn not_a_hub(&self) -> String {
        format!(
            "{} does not answer as a Hugging Face hub does; check HF_ENDPOINT and any proxy",
            self.address()
        )
    }

    fn refusal(&self, response: &Response<Body>) -> Error {
        let (id, address, status) = (&self.repo.id, self.address(), response.status());
        let token = match self.token {
            Some(_) => "check that your token (HF_TOKEN, or the saved one) is valid and may read it",
            None => "set HF_TOKEN to a token that may read it",
        };
        match (header(response, "x-error-code").as_deref(), status.as_u16()) {
            (Some("GatedRepo"), _) => {
                anyhow!("{id} is gated; accept its terms at {address}/{id}, and {token}")
            }
            (Some("RevisionNotFound"), _) => {
                anyhow!("{id} has no revision {:?}; check the part after the @", self.repo.revision())
            }
            (Some("EntryNotFound"), _) => anyhow!("{address} lists a file of {id} that it does not have"),
            // The hub does not tell a private repository from a missing one.
            (_, 401 | 403 | 404) => anyhow!(
                "{} is not a folder, and was not found at {address} ({status}); check the spelling, \
                 or if it is private or gated, {token}",
                self.repo
            ),
            _ => anyhow!("{address} answered {status} for {id}; try again in a while"),
        }
    }
}

fn header(response: &Response<Body>, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}
