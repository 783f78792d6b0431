//! Ollama's store, which is only ever read: `manifests/HOST/OWNER/NAME/TAG` lists a model's layers, and
//! `blobs/sha256-HEX` is each layer's file.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::files::read_json;
use crate::repo::{is_hex, quote};
use crate::short_name::Candidate;
use crate::{CachedModel, Located, disk};

/// What a model's name starts with if it is in this store.
pub(crate) const PREFIX: &str = "ollama:";
const USUAL_OWNER: &str = "library";
pub(crate) const USUAL_TAG: &str = "latest";
const LAYER_PREFIX: &str = "application/vnd.ollama.image.";
/// Where Ollama's service on Linux keeps its models, under an account of its own.
const SERVICE_STORE: &str = "/usr/share/ollama/.ollama/models";

pub(crate) struct Store<'a>(pub(crate) &'a Path);

/// Where a manifest is within the store.
struct Name {
    host: String,
    owner: String,
    model: String,
    tag: String,
}

#[derive(Deserialize)]
struct Manifest {
    /// A model that runs in Ollama's cloud has none.
    layers: Option<Vec<Layer>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

impl Store<'_> {
    /// The files of the model that is named `[[HOST/]OWNER/]NAME[:TAG]`, in any case.
    pub(crate) fn locate(&self, given: &str) -> Result<Located> {
        let name = self.find(given)?;
        let layers = self.layers(&name)?;
        let file = |kind| {
            let layer = layers.iter().find(|layer| layer.is(kind));
            layer.map(|layer| self.blob(layer).with_context(|| format!("can't read {name}"))).transpose()
        };
        ensure!(
            !layers.iter().any(|layer| layer.is("adapter")),
            "{name} has a GGUF adapter, which is not supported"
        );
        let path =
            file("model")?.with_context(|| format!("{name} has no GGUF file, so only Ollama can run it"))?;
        Ok(Located { projector: file("projector")?, parameters: file("params")?, ..path.into() })
    }

    /// The name under which [`list`](Self::list) has a model.
    pub(crate) fn full_name(&self, given: &str) -> Result<String> {
        Ok(self.find(given)?.to_string())
    }

    /// The models that a short name with this `:TAG` may stand for. With no tag, `latest` hides a model's other tags.
    pub(crate) fn candidates(&self, suffix: &str) -> Vec<Candidate> {
        let names = self.names().unwrap_or_default();
        let has_latest = |name: &Name| {
            let is_same_model = |other: &Name| other.path().parent() == name.path().parent();
            names.iter().any(|other| other.tag == USUAL_TAG && is_same_model(other))
        };
        let fits = |name: &&Name| match suffix.strip_prefix(':') {
            Some(tag) => name.tag.eq_ignore_ascii_case(tag),
            None => suffix.is_empty() && (name.tag == USUAL_TAG || !has_latest(name)),
        };
        names.iter().filter(fits).map(|name| Candidate::new(&name.model, name.to_string())).collect()
    }

    /// Every model that has a GGUF file.
    pub(crate) fn list(&self) -> Result<Vec<CachedModel>> {
        let describe = |name: &Name| {
            let layers = self.layers(name).inspect_err(|error| tracing::warn!("{error:#}")).ok()?;
            layers.iter().find(|layer| layer.is("model"))?;
            let sizes = Vec::from_iter(
                layers.iter().map(|layer| Some(self.blob(layer).ok()?.metadata().ok()?.len())),
            );
            let (bytes, complete) = (sizes.iter().flatten().sum(), !sizes.contains(&None));
            Some(CachedModel {
                name: name.to_string(),
                bytes,
                revisions: Vec::new(),
                types: Vec::new(),
                complete,
            })
        };
        Ok(self.names()?.iter().filter_map(describe).collect())
    }

    fn names(&self) -> Result<Vec<Name>> {
        let folder = self.0.join("manifests");
        let paths =
            disk::names_under(&folder).with_context(|| format!("cannot read {}", folder.display()))?;
        let name = |path: &String| {
            let parts: [&str; 4] = Vec::from_iter(path.split('/')).try_into().ok()?;
            let [host, owner, model, tag] = parts.map(str::to_owned);
            (!tag.starts_with('.')).then_some(Name { host, owner, model, tag })
        };
        Ok(paths.iter().filter_map(name).collect())
    }

    fn find(&self, given: &str) -> Result<Name> {
        let (path, tag) =
            given.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((given, USUAL_TAG));
        let (host, owner, model) = match Vec::from_iter(path.split('/'))[..] {
            [model] => (None, USUAL_OWNER, model),
            [owner, model] => (None, owner, model),
            [host, owner, model] => (Some(host), owner, model),
            _ => {
                bail!("{} is not a name like {PREFIX}[OWNER/]NAME[:TAG]", quote(&format!("{PREFIX}{given}")))
            }
        };
        let mut names = self.names()?;
        let store = self.0.display();
        ensure!(
            !names.is_empty(),
            "there are no Ollama models in {store}; set OLLAMA_MODELS to their folder, which for Ollama's service on \
             Linux is {SERVICE_STORE}"
        );
        names.retain(|name| {
            let is_on_host = host.is_none_or(|host| name.host.eq_ignore_ascii_case(host));
            is_on_host && name.owner.eq_ignore_ascii_case(owner) && name.model.eq_ignore_ascii_case(model)
        });
        names.sort_by_key(|name| !name.is_on_ollamas_host());
        if let Some(index) = names.iter().position(|name| name.tag.eq_ignore_ascii_case(tag)) {
            return Ok(names.swap_remove(index));
        }
        let advice = match Vec::from_iter(names.iter().map(Name::to_string)).join(", ") {
            others if others.is_empty() => "`celer list` shows those that it has".into(),
            others => format!("it has {others}"),
        };
        bail!("Ollama's store in {store} has no model {}; {advice}", quote(&format!("{path}:{tag}")))
    }

    fn layers(&self, name: &Name) -> Result<Vec<Layer>> {
        let path = self.0.join("manifests").join(name.path());
        let manifest = read_json::<Manifest>(&path);
        let manifest = manifest.with_context(|| format!("{} is unreadable or damaged", path.display()))?;
        Ok(manifest.layers.unwrap_or_default())
    }

    fn blob(&self, layer: &Layer) -> Result<PathBuf> {
        let hex = layer.digest.strip_prefix("sha256:").filter(|hex| is_hex(hex, 64));
        let hex =
            hex.with_context(|| format!("its manifest has the invalid digest {:.80?}", layer.digest))?;
        let path = self.0.join("blobs").join(format!("sha256-{hex}"));
        match std::fs::File::open(&path) {
            Ok(_) => Ok(path),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                bail!("{} is missing; pull the model again with Ollama", path.display())
            }
            Err(error) => Err(error).with_context(|| format!("cannot open {}", path.display())),
        }
    }
}

impl Layer {
    fn is(&self, kind: &str) -> bool {
        self.media_type.strip_prefix(LAYER_PREFIX) == Some(kind)
    }
}

impl Name {
    fn path(&self) -> PathBuf {
        [&self.host, &self.owner, &self.model, &self.tag].into_iter().collect()
    }

    fn is_on_ollamas_host(&self) -> bool {
        self.host.split('.').any(|label| label == "ollama")
    }
}

/// As a user would give it, without the parts that go without saying.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, owner, model, tag } = self;
        match self.is_on_ollamas_host() {
            true if owner == USUAL_OWNER => write!(f, "{PREFIX}{model}:{tag}"),
            true => write!(f, "{PREFIX}{owner}/{model}:{tag}"),
            false => write!(f, "{PREFIX}{host}/{owner}/{model}:{tag}"),
        }
    }
}
