//! Which of a repository's GGUF files is meant. A repository holds one model in many types, and only their names tell.

use anyhow::{Result, bail};
use celer_gguf_file::Part;

use crate::files::{self, CONFIG, INDEX, Names};
use crate::repo::{Repo, is_plain};

/// The types that stand in for one that was not named: the usual one, and then the nearest to it in size and quality.
const TYPES: [&str; 33] = [
    "Q4_K_M",
    "Q4_K",
    "Q4_K_L",
    "Q4_K_XL",
    "Q4_K_S",
    "Q5_K_S",
    "Q5_K_M",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
    "MXFP4_MOE",
    "Q4_1",
    "Q4_0",
    "Q5_0",
    "Q5_1",
    "Q6_K",
    "Q8_0",
    "Q3_K_L",
    "Q3_K_M",
    "IQ3_M",
    "Q3_K_S",
    "IQ3_S",
    "IQ3_XS",
    "IQ3_XXS",
    "BF16",
    "F16",
    "FP16",
    "F32",
    "Q2_K",
    "IQ2_M",
    "IQ2_XS",
    "IQ2_XXS",
    "IQ1_M",
];
/// Those of a vision tower, with the best first.
const PROJECTOR_TYPES: [&str; 4] = ["BF16", "F16", "F32", "Q8_0"];
const PROJECTOR: &str = "mmproj";
/// How the names start of draft heads, which are published beside their model.
const DRAFT_PREFIXES: [&str; 4] = ["dflash-", "draft-", "eagle3-", "mtp-"];
const SINGLE_SAFETENSORS: &str = "model.safetensors";

/// Whether a repository has its model only as GGUF.
pub(crate) fn is_only_gguf(listed: &Names) -> bool {
    let has_safetensors = listed.contains(CONFIG) && !files::weights(listed, None).is_empty();
    !has_safetensors && models(listed).next().is_some()
}

/// The first part of each model, with the shortest name first. That puts a plain type before a variant of it.
pub(crate) fn models(names: &Names) -> impl Iterator<Item = &str> + Clone {
    let is_model = |name: &&str| {
        let file = file_name(name).to_lowercase();
        let is_other = file.contains(PROJECTOR)
            || file.starts_with("imatrix")
            || file.ends_with("imatrix.gguf") && type_of(name).is_none()
            || DRAFT_PREFIXES.iter().any(|prefix| file.starts_with(prefix));
        !is_other && Part::of(name).is_none_or(|part| part.number == 1)
    };
    let mut models = Vec::from_iter(all(names).filter(is_model));
    models.sort_by_key(|name| name.len());
    models.into_iter()
}

/// The model with this tag in its name, or else that of the best type.
pub(crate) fn choose<'a>(names: &'a Names, tag: Option<&str>) -> Option<&'a str> {
    match tag {
        Some(tag) => models(names).find(|name| has_tag(name, tag)),
        None => best(models(names), &TYPES),
    }
}

/// Like [`choose`], with an error that says what there is.
pub(crate) fn require<'a>(listed: &'a Names, repo: &Repo) -> Result<&'a str> {
    let (id, tag) = (&repo.id, repo.tag.as_deref());
    match (choose(listed, tag), labels(listed).join(", ")) {
        (Some(model), _) => Ok(model),
        (None, labels) if labels.is_empty() => bail!("{id} has no GGUF files; name it without a type"),
        (None, labels) => {
            bail!("{id} has no GGUF file of the type {}; it has {labels}", tag.unwrap_or_default())
        }
    }
}

pub(crate) fn projector(names: &Names) -> Option<&str> {
    best(all(names).filter(|name| file_name(name).to_lowercase().contains(PROJECTOR)), &PROJECTOR_TYPES)
}

/// All the files that this one is the first of.
pub(crate) fn parts(name: &str) -> Vec<String> {
    let Some(first) = Part::of(name) else { return vec![name.into()] };
    (1..=first.count).map(|number| Part { number, ..first }.to_string()).collect()
}

/// A tag for each model, in order.
pub(crate) fn labels(names: &Names) -> Vec<String> {
    let label =
        |name| type_of(name).filter(|tag| choose(names, Some(tag)) == Some(name)).unwrap_or(file_name(name));
    let mut labels = Vec::from_iter(models(names).map(label).map(str::to_owned));
    labels.sort();
    labels
}

/// Names that stand for all that would be taken before `model` if no type were named. If the cache has marked them all
/// as absent from the repository, the hub need not be asked again.
pub(crate) fn rivals(model: &str) -> Vec<String> {
    let better = TYPES.into_iter().take_while(|tag| !has_tag(model, tag)).map(|tag| format!("{tag}.gguf"));
    [SINGLE_SAFETENSORS, INDEX].map(str::to_owned).into_iter().chain(better).collect()
}

/// The same for any vision tower.
pub(crate) fn any_projector() -> String {
    format!("{PROJECTOR}.gguf")
}

fn all(names: &Names) -> impl Iterator<Item = &str> + Clone {
    let is_gguf = |name: &&str| name.to_lowercase().ends_with(".gguf") && name.split('/').all(is_plain);
    names.iter().map(String::as_str).filter(is_gguf)
}

fn best<'a>(names: impl Iterator<Item = &'a str>, types: &[&str]) -> Option<&'a str> {
    names.min_by_key(|name| types.iter().position(|tag| has_tag(name, tag)).unwrap_or(types.len()))
}

fn type_of(name: &str) -> Option<&'static str> {
    TYPES.into_iter().find(|tag| has_tag(name, tag))
}

/// `Q4_K` is no tag of `Q4_K_M`, nor `F16` of `BF16`.
fn has_tag(name: &str, tag: &str) -> bool {
    let name = name.to_lowercase();
    name.match_indices(&tag.to_lowercase()).any(|(start, tag)| {
        let (before, after) = (name[..start].chars().next_back(), name[start + tag.len()..].chars().next());
        before.is_none_or(|mark| "-./_".contains(mark)) && after.is_none_or(|mark| "-./".contains(mark))
    })
}

fn file_name(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}
