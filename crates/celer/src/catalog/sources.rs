//! Makes a catalog's entries, from the models that were named or from what the cache has.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use celer_checkpoint::Checkpoint;
use celer_hub::{CachedModel, Files};

use super::entry::Entry;
use super::{CatalogOptions, Description, names};
use crate::{LoadOptions, Loader, Speculation, hub, open_checkpoint};

/// The entries of these models, and a loader for each, all on the device that suits the first.
pub(super) fn named(
    models: &[impl AsRef<Path>],
    options: &CatalogOptions,
) -> Result<(Vec<Entry>, Vec<Loader>)> {
    ensure!(!models.is_empty(), "a catalog needs at least one model");
    let (mut entries, mut loaders) = (Vec::<Entry>::new(), Vec::<Loader>::new());
    for model in models {
        let is_first = entries.is_empty();
        let model = hub(&options.load.settings).resolve(model.as_ref())?;
        let mut load = if is_first { options.load.clone() } else { for_any_model(&options.load) };
        let mut open = || {
            if models.len() > 1 {
                let checkpoint = open_checkpoint(&model, &load)?;
                suit(&mut load, &checkpoint);
            }
            match loaders.first() {
                Some(first) => Loader::open_on(first.device(), &model, load.clone()),
                None => Loader::open(&model, load.clone()),
            }
        };
        let loader = match models.len() {
            1 => open()?,
            _ => open().with_context(|| format!("can't serve {}", model.display()))?,
        };
        let aliases = if is_first { &options.aliases[..] } else { &[] };
        let names = unused_first([aliases, &names::of_model(&model)].concat(), &entries)
            .with_context(|| format!("{} is given twice, or its name is taken", model.display()))?;
        let description = Description::of(loader.checkpoint(), &load)?;
        entries.push(Entry::of_files(names, description, model, load));
        loaders.push(loader);
    }
    let mut own_names = entries.iter().flat_map(|entry| &entry.names);
    let clash = own_names.find(|own| entries[0].adapters.iter().any(|name| name.eq_ignore_ascii_case(own)));
    if let Some(name) = clash {
        bail!("an adapter can't be named {name}, which is a model's name");
    }
    Ok((entries, loaders))
}

/// Drops the leading names that earlier models go by, as when two folders have the same name.
fn unused_first(mut names: Vec<String>, earlier: &[Entry]) -> Option<Vec<String>> {
    let is_taken = |name: &String| {
        let is_same = |other: &String| other.eq_ignore_ascii_case(name);
        earlier.iter().any(|entry| entry.names.iter().any(is_same) || entry.adapters.iter().any(is_same))
    };
    names.drain(..names.iter().position(|name| !is_taken(name))?);
    Some(names)
}

/// The entries of what the cache has now. Those of the `known` ones whose files have not moved are kept.
pub(super) fn cached(options: &LoadOptions, known: &[Arc<Entry>]) -> Result<Vec<Arc<Entry>>> {
    let mut options = options.clone();
    options.settings.hub.offline = true;
    let hub = hub(&options.settings);
    let entry = |name: &str| {
        let names = names::of_cached(name);
        let path = hub.locate(name, Files::Model)?.path;
        if let Some(entry) = known.iter().find(|entry| entry.names == names && entry.description.path == path)
        {
            return Ok(entry.clone());
        }
        let checkpoint = open_checkpoint(Path::new(name), &options)?;
        let mut options = options.clone();
        suit(&mut options, &checkpoint);
        let description = Description::of(&checkpoint, &options)?;
        anyhow::Ok(Arc::new(Entry::of_files(names, description, PathBuf::from(name), options)))
    };
    let names = Vec::from_iter(hub.list()?.iter().filter(|model| model.complete).flat_map(versions));
    let runnable = |name: &String| {
        entry(name).inspect_err(|error| tracing::debug!("{name} is not offered: {error:#}")).ok()
    };
    Ok(names.iter().filter_map(runnable).collect())
}

/// The names that load a cached model: one for each of its GGUF types, at its main revision if it has that.
fn versions(model: &CachedModel) -> Vec<String> {
    let CachedModel { name, revisions, types, .. } = model;
    let revision = match revisions.first() {
        Some(first) if !revisions.iter().any(|revision| revision == "main") => format!("@{first}"),
        _ => String::new(),
    };
    if types.is_empty() {
        return vec![format!("{name}{revision}")];
    }
    types.iter().map(|kind| format!("{name}:{kind}{revision}")).collect()
}

pub(super) fn refuse_what_needs_a_model(options: &CatalogOptions) -> Result<()> {
    let load = &options.load;
    let flags = [
        ("--alias", !options.aliases.is_empty()),
        ("--task", load.task.is_some()),
        ("--mmproj", load.projector.is_some()),
        ("--chat-template", load.chat_template.is_some()),
        ("--adapter", load.adapter.is_some() || !load.adapters.is_empty()),
        ("--draft-model", has_own_drafter(load)),
    ];
    for (flag, is_given) in flags {
        ensure!(!is_given, "{flag} is for one model, so name that model too");
    }
    Ok(())
}

fn has_own_drafter(options: &LoadOptions) -> bool {
    matches!(options.speculation, Some(Speculation::DraftModel { .. } | Speculation::OwnHead))
}

/// Without the options that belong to the first model.
fn for_any_model(options: &LoadOptions) -> LoadOptions {
    LoadOptions {
        task: None,
        projector: None,
        chat_template: None,
        adapter: None,
        adapters: Vec::new(),
        speculation: if has_own_drafter(options) {
            Some(Speculation::Auto)
        } else {
            options.speculation.clone()
        },
        ..options.clone()
    }
}

/// Options that were given for all models must not keep one of them from loading.
fn suit(options: &mut LoadOptions, checkpoint: &Checkpoint) {
    options.context = options.context.map(|asked| asked.min(checkpoint.context()));
    if !checkpoint.generates() {
        options.speculation = None;
    }
}
