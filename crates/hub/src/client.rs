//! The three requests that a download makes, and what their failures mean.
//!
//! Files come over plain HTTP, which the hub offers for Xet storage too and which mirrors can serve.

use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use celer_env_config::Secret;
use serde::Deserialize;
use ureq::http::{Response, StatusCode};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use crate::files::Names;
use crate::repo::{Repo, is_commit, is_plain};
use crate::retry::{self, Failure, Transient};
use crate::token;
use crate::transport::{self, API_TIMEOUT, Fault};

const MAX_LISTING_BYTES: u64 = 32 << 20;
/// A machine with no network should hear so at once.
const RETRIES_BEFORE_CONTACT: u32 = 2;

/// The commit that a revision stands for now, and the names of its files.
pub(crate) struct Listing {
    pub(crate) commit: String,
    pub(crate) names: Names,
}

/// A file of one commit.
pub(crate) struct RemoteFile {
    pub(crate) name: String,
    /// Its checksum, and the name of its blob.
    pub(crate) etag: String,
    pub(crate) size: u64,
    /// Its name in Xet storage, if it is held there.
    pub(crate) xet_hash: Option<String>,
}

/// Talks to the hub about one repository.
pub(crate) struct Client<'a> {
    agent: Agent,
    settings: &'a celer_env_config::Hub,
    token: Option<Secret>,
    first_retry_delay: Duration,
    has_had_contact: AtomicBool,
    pub(crate) repo: &'a Repo,
}

impl<'a> Client<'a> {
    pub(crate) fn new(
        settings: &'a celer_env_config::Hub,
        repo: &'a Repo,
        first_retry_delay: Duration,
    ) -> Result<Self> {
        let agent = transport::agent(settings)?;
        let token = token::find(settings, &agent)?;
        Ok(Self { agent, settings, token, first_retry_delay, has_had_contact: AtomicBool::new(false), repo })
    }

    pub(crate) fn retrying<T>(&self, attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        retry::with_backoff(self.first_retry_delay, attempt)
    }

    pub(crate) fn list(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct ModelInfo {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let revision = self.repo.revision().replace('/', "%2F");
        let url =
            format!("{}/api/models/{}/revision/{revision}", self.settings.endpoint.expose(), self.repo.id);
        let body = self.retrying(|| {
            let mut response =
                self.send(self.agent.get(&url).config().timeout_global(Some(API_TIMEOUT)).build())?;
            let body = response.body_mut().with_config().limit(MAX_LISTING_BYTES).read_to_vec();
            body.map_err(|error| self.unreachable(&error))
        })?;
        let info = serde_json::from_slice::<ModelInfo>(&body).ok();
        let info = info.filter(|info| is_commit(&info.sha)).with_context(|| self.not_a_hub())?;
        Ok(Listing {
            commit: info.sha,
            names: info.siblings.into_iter().map(|file| file.rfilename).collect(),
        })
    }

    /// Asks for a file's hash and size.
    pub(crate) fn describe(&self, commit: &str, name: &str) -> Result<RemoteFile> {
        let url = self.file_url(commit, name);
        // The hub describes a large file in its redirect; the CDN's own ETag is something else.
        let first = self.retrying(|| self.send(self.agent.head(&url).config().max_redirects(0).build()))?;
        let mut etag = header(&first, "x-linked-etag");
        let mut size = header(&first, "x-linked-size");
        let xet_hash = header(&first, "x-xet-hash");
        if etag.is_none() || size.is_none() {
            let follow = || self.retrying(|| self.send(self.agent.head(&url)));
            let last = if first.status().is_redirection() { follow()? } else { first };
            etag = etag.or_else(|| header(&last, "etag"));
            size = size.or_else(|| header(&last, "content-length"));
        }
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned());
        let described = etag.filter(|etag| is_plain(etag)).zip(size.and_then(|size| size.parse().ok()));
        let (etag, size) = described.with_context(|| self.not_a_hub())?;
        Ok(RemoteFile { name: name.to_owned(), etag, size, xet_hash })
    }

    /// Tries once to read a file from `offset`, or from 0 if the server cannot skip. Returns where it starts.
    pub(crate) fn open(
        &self,
        commit: &str,
        name: &str,
        offset: u64,
    ) -> Result<(u64, impl Read + use<>), Failure> {
        let mut request = self.agent.get(self.file_url(commit, name));
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let response = self.send(request)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        Ok((start, response.into_body().into_reader()))
    }

    fn file_url(&self, commit: &str, name: &str) -> String {
        format!("{}/{}/resolve/{commit}/{name}", self.settings.endpoint.expose(), self.repo.id)
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>, Failure> {
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {}", token.expose()));
        }
        let response = request.call().map_err(|error| self.unreachable(&error))?;
        self.has_had_contact.store(true, Ordering::Relaxed);
        let status = response.status();
        if retry::is_transient(status) {
            let cause = format!("{} answered {status} for {}", self.settings.endpoint, self.repo.id);
            let retry_after = retry::retry_after(response.headers());
            return Err(Transient { retry_after, ..Transient::new(cause, "try again in a while") }.into());
        }
        if status.is_client_error() {
            return Err(self.refusal(&response).into());
        }
        Ok(response)
    }

    fn unreachable(&self, error: &ureq::Error) -> Failure {
        const ADVICE: &str = "check the network and HF_ENDPOINT, or give a local folder";
        let address = &self.settings.endpoint;
        let reason = transport::explain(error);
        let proxy =
            self.settings.proxy.as_ref().map_or(String::new(), |url| format!(", with the proxy {url}"));
        let cause = format!("cannot reach {address} to download {} ({reason}){proxy}", self.repo);
        match Fault::of(error) {
            Fault::Setup => anyhow!("{cause}; {ADVICE}").into(),
            Fault::NoConnection if !self.has_had_contact.load(Ordering::Relaxed) => {
                Transient { retries: RETRIES_BEFORE_CONTACT, ..Transient::new(cause, ADVICE) }.into()
            }
            Fault::NoConnection | Fault::BrokenConnection => Transient::new(cause, ADVICE).into(),
        }
    }

    fn not_a_hub(&self) -> String {
        let address = &self.settings.endpoint;
        format!("{address} does not answer as a Hugging Face hub does; check HF_ENDPOINT and any proxy")
    }

    fn refusal(&self, response: &Response<Body>) -> Error {
        let id = &self.repo.id;
        let address = &self.settings.endpoint;
        let status = response.status();
        let token = match self.token {
            Some(_) => "check that your token (HF_TOKEN, or the saved one) is valid and may read it",
            None if self.settings.anonymous => {
                "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, so that your token is sent"
            }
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
            _ => anyhow!("{address} answered {status} for {id}; check HF_ENDPOINT and any proxy"),
        }
    }
}

fn header(response: &Response<Body>, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}
