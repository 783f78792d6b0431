//! The settings of downloads, and how variables resolve to them.

use std::path::PathBuf;

use crate::secret::Secret;
use crate::shared as var;
use crate::url::Url;
use crate::values::Values;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

/// Where models are found. The Hugging Face settings are resolved as `huggingface_hub` resolves them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hub {
    /// The folder of `models--owner--name` folders; `None` when not even a home folder is known.
    pub cache: Option<PathBuf>,
    /// The folder whose `token` file stands in for a missing [`Hub::token_path`].
    pub home: Option<PathBuf>,
    /// The hub's address, with no slash at the end.
    pub endpoint: Url,
    pub token: Option<Secret>,
    /// The file that stands in for a missing [`Hub::token`].
    pub token_path: Option<PathBuf>,
    /// Send no token, wherever one is held.
    pub anonymous: bool,
    pub offline: bool,
    /// Take a file from the store that all the cache's repositories share, if it is there.
    pub reuse_shared_blobs: bool,
    /// The proxy for the endpoint's scheme.
    pub proxy: Option<Url>,
    /// The hosts that are reached without the proxy.
    pub no_proxy: Vec<String>,
    /// Ollama's store; `None` when not even a home folder is known.
    pub ollama: Option<PathBuf>,
}

impl Default for Hub {
    fn default() -> Self {
        Self::resolve(&Values::default(), None)
    }
}

impl Hub {
    pub(crate) fn resolve(values: &Values, default_home: Option<PathBuf>) -> Self {
        let home = values.path(&var::HF_HOME).or(default_home);
        let named_cache =
            values.path(&var::HF_HUB_CACHE).or_else(|| values.path(&var::HUGGINGFACE_HUB_CACHE));
        let default_cache = home.as_ref().map(|home| home.join("hub"));
        let endpoint = values.url(&var::HF_ENDPOINT).unwrap_or_else(|| Url::new(DEFAULT_ENDPOINT));
        let no_proxy =
            values.text(&var::no_proxy).or_else(|| values.text(&var::NO_PROXY)).unwrap_or_default();
        let no_proxy = no_proxy.split(',').map(str::trim).filter(|host| !host.is_empty());
        Self {
            cache: named_cache.or(default_cache),
            home,
            token: values.secret(&var::HF_TOKEN).or_else(|| values.secret(&var::HUGGING_FACE_HUB_TOKEN)),
            token_path: values.path(&var::HF_TOKEN_PATH),
            anonymous: values.is_on(&var::HF_HUB_DISABLE_IMPLICIT_TOKEN),
            offline: values.is_on(&var::HF_HUB_OFFLINE),
            reuse_shared_blobs: !values.is_on(&var::HF_HUB_DISABLE_SHARED_BLOBS),
            proxy: proxy_for(&endpoint, values),
            no_proxy: no_proxy.map(str::to_owned).collect(),
            ollama: values
                .path(&var::OLLAMA_MODELS)
                .or_else(|| Some(values.path(&var::HOME)?.join(".ollama/models"))),
            endpoint,
        }
    }
}

/// As in curl and Python, a scheme's own variable outranks `ALL_PROXY`, and lower case outranks upper case.
fn proxy_for(endpoint: &Url, values: &Values) -> Option<Url> {
    let https = [var::https_proxy, var::HTTPS_PROXY];
    let http = [var::http_proxy, var::HTTP_PROXY];
    let all = [var::all_proxy, var::ALL_PROXY];
    let is_https = endpoint.expose().to_ascii_lowercase().starts_with("https:");
    let ranked: &[_] = if is_https { &[https, all, http] } else { &[http, all] };
    ranked.iter().flatten().find_map(|variable| values.url(variable))
}
