//! Refreshes the token of a browser login before it expires, and saves the new one for every tool that shares it.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, bail};
use celer_env_config::{Secret, Url};
use serde::Deserialize;
use ureq::Agent;

use super::stored::{StoredToken, StoredTokens};
use crate::disk;
use crate::transport::{API_TIMEOUT, explain};

/// The public client that `hf auth login` signs in as. A refresh must name the client that was given the token.
const CLIENT_ID: &str = "26be6b09-91c5-47da-9861-d2d2bb7a7e36";
/// A token with less than this left is refreshed, so it outlasts a long download.
const MARGIN_SECONDS: u64 = 24 * 3600;

pub(super) struct Login<'a> {
    pub(super) agent: &'a Agent,
    pub(super) endpoint: &'a Url,
    pub(super) token_path: &'a Path,
}

impl Login<'_> {
    /// The saved token, or its successor if it is near its end.
    pub(super) fn keep_fresh(&self, token: &Secret) -> Result<Secret> {
        let path = self.stored_path();
        let read = || StoredTokens::read(&path).with_context(|| format!("cannot read {}", path.display()));
        let all = read()?;
        let Some(header) = all.header_of(token) else { return self.after_any_refresh(token) };
        if !all.get(header).is_some_and(is_due) {
            return Ok(token.clone());
        }

        // A refresh token may be good for one use only, so programs take turns, and each reads the file anew.
        let lock_path = self.lock_path();
        let lock = disk::lock_file(&lock_path).and_then(|file| file.lock().map(|()| file));
        let _lock = lock.with_context(|| format!("cannot lock {}", lock_path.display()))?;
        let all = read()?;
        let current = all.get(header).context("it was logged out")?;
        let Some(refresh_token) = current.refresh_token.filter(|_| current.token == *token) else {
            return Ok(current.token);
        };
        let fresh = self.exchange(refresh_token)?;
        if let Err(error) = self.save(&all.text_with(header, &fresh), token, &fresh.token) {
            tracing::warn!("cannot save the refreshed token in {} ({error}); log in again", path.display());
        }
        Ok(fresh.token)
    }

    /// A token that is not among the stored ones may have been replaced by another program just now.
    fn after_any_refresh(&self, token: &Secret) -> Result<Secret> {
        let Ok(lock) = File::open(self.lock_path()) else { return Ok(token.clone()) };
        lock.lock_shared()?;
        Ok(super::read(self.token_path)?.unwrap_or_else(|| token.clone()))
    }

    fn lock_path(&self) -> PathBuf {
        self.stored_path().with_added_extension("lock")
    }

    fn stored_path(&self) -> PathBuf {
        self.token_path.with_file_name("stored_tokens")
    }

    /// No part of the answer goes into an error, since it may quote a token.
    fn exchange(&self, refresh_token: Secret) -> Result<StoredToken> {
        #[derive(Default, Deserialize)]
        struct Answer {
            access_token: Option<String>,
            refresh_token: Option<String>,
            expires_in: Option<u64>,
            error: Option<String>,
        }
        let unreachable = |error| anyhow!("cannot reach {} ({})", self.endpoint, explain(&error));
        let request = self.agent.post(format!("{}/oauth/token", self.endpoint.expose()));
        let request = request.config().max_redirects(0).timeout_global(Some(API_TIMEOUT)).build();
        let form = [
            ("grant_type", "refresh_token"),
            ("refresh_token", refresh_token.expose()),
            ("client_id", CLIENT_ID),
        ];
        let mut response = request.send_form(form).map_err(unreachable)?;
        let body = response.body_mut().read_to_vec().map_err(unreachable)?;
        let answer: Answer = serde_json::from_slice(&body).unwrap_or_default();
        match answer.access_token.as_deref().and_then(super::clean) {
            Some(token) => Ok(StoredToken {
                token,
                refresh_token: answer.refresh_token.as_deref().and_then(super::clean).or(Some(refresh_token)),
                expires_at: answer.expires_in.map(|seconds| now().saturating_add(seconds)),
            }),
            None if answer.error.as_deref() == Some("invalid_grant") => {
                bail!("the login has expired or was revoked; run `hf auth login`")
            }
            None => bail!("{} answered {}", self.endpoint, response.status()),
        }
    }

    fn save(&self, stored_tokens: &str, old: &Secret, new: &Secret) -> io::Result<()> {
        // Either file may be a link into the user's dotfiles.
        let replace = |path: &Path, text| disk::replace(&path.canonicalize()?, text, 0o600);
        replace(&self.stored_path(), stored_tokens)?;
        // The user may have switched to another token meanwhile.
        if super::read(self.token_path)?.as_ref() == Some(old) {
            replace(self.token_path, new.expose())?;
        }
        Ok(())
    }
}

fn is_due(stored: StoredToken) -> bool {
    stored.refresh_token.is_some() && stored.expires_at.is_some_and(|end| end <= now() + MARGIN_SECONDS)
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}
