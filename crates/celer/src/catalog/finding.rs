//! From the name in a request to one of a catalog's models.

use std::fmt;

use super::ListedModel;
use crate::Task;

/// An error lists no more names than this.
const NAMES_SHOWN: usize = 20;

/// Whether a name that no model has may stand for the only model that could be meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Labels {
    Allowed,
    Refused,
}

/// A name that does not pick one model. It displays as what is wrong with the name, to follow a word for that.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UnknownModel {
    /// The names that would have done.
    pub choices: Vec<String>,
    /// The name fits several models, or there was none and several could answer.
    pub is_ambiguous: bool,
}

impl fmt::Display for UnknownModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut choices = self.choices[..self.choices.len().min(NAMES_SHOWN)].join(", ");
        if self.choices.len() > NAMES_SHOWN {
            choices += &format!(" and {} more", self.choices.len() - NAMES_SHOWN);
        }
        match (self.is_ambiguous, choices.is_empty()) {
            (true, _) => write!(f, "must name one of {choices}"),
            (false, true) => write!(f, "names no model here, as there are none"),
            (false, false) => write!(f, "names no model here; there is {choices}"),
        }
    }
}

impl std::error::Error for UnknownModel {}

pub(super) fn find(
    models: &[ListedModel],
    name: Option<&str>,
    task: Option<Task>,
    labels: Labels,
) -> Result<ListedModel, UnknownModel> {
    let refusal = |models: &[&ListedModel], is_ambiguous| UnknownModel {
        choices: models.iter().map(|model| model.name().to_owned()).collect(),
        is_ambiguous,
    };
    let can_do = |model: &&ListedModel| task.is_none_or(|task| model.description().tasks.contains(&task));
    let mut able = Vec::from_iter(models.iter().filter(can_do));
    // If none can, the caller learns that from the model, which says what it can do.
    if able.is_empty() {
        able.extend(models);
    }
    let Some(name) = name.map(str::trim).filter(|name| !name.is_empty()) else {
        return match able[..] {
            [only] => Ok(only.clone()),
            [first, ..] if labels == Labels::Allowed => Ok(first.clone()),
            _ => Err(refusal(&able, !able.is_empty())),
        };
    };
    match (&named(models, name)[..], &able[..]) {
        (&[only], _) => Ok(only.clone()),
        ([], &[only]) if labels == Labels::Allowed && !is_repository(name) => Ok(only.clone()),
        ([], _) => Err(refusal(&Vec::from_iter(models), false)),
        (several, _) => Err(refusal(several, true)),
    }
}

/// The models that fit a name most closely. As on the hub, case does not matter.
fn named<'a>(models: &'a [ListedModel], name: &str) -> Vec<&'a ListedModel> {
    let name = plain(name);
    let is_same = |own: &str| plain(own).eq_ignore_ascii_case(name);
    let without_owner =
        |own: &String| is_repository(own) && own.split_once('/').is_some_and(|(_, rest)| is_same(rest));
    let tests: [&dyn Fn(&ListedModel) -> bool; 3] =
        [&|model| is_same(model.name()), &|model| model.names().iter().any(|own| is_same(own)), &|model| {
            model.names().iter().any(without_owner)
        }];
    let fitting = tests.map(|fits| Vec::from_iter(models.iter().filter(|model| fits(model))));
    fitting.into_iter().find(|models| !models.is_empty()).unwrap_or_default()
}

/// Without what Ollama's clients put around a name.
fn plain(name: &str) -> &str {
    let name = name.strip_prefix("hf.co/").unwrap_or(name);
    name.strip_suffix(":latest").unwrap_or(name)
}

fn is_repository(name: &str) -> bool {
    plain(name).split_once('/').is_some_and(|(owner, rest)| {
        // A revision may have slashes of its own.
        let repository = rest.split('@').next().unwrap_or_default();
        owner.starts_with(char::is_alphanumeric) && !repository.is_empty() && !repository.contains('/')
    })
}
