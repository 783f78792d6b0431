//! A model's name without its owner, which will do if only one cached model has it.

use anyhow::{Result, bail};

use crate::repo::quote;

/// The most names that an error lists.
const MAX_LISTED: usize = 12;

/// A model that a short name may stand for.
pub(crate) struct Candidate {
    /// Its name without the owner, in lower case.
    name: String,
    /// What the short name becomes.
    full_name: String,
}

impl Candidate {
    pub(crate) fn new(name: &str, full_name: String) -> Self {
        Self { name: name.to_lowercase(), full_name }
    }

    /// Only whole words count, since `llama3.2` is another model than `llama3`.
    fn starts_with(&self, words: &str) -> bool {
        self.name.strip_prefix(words).is_some_and(|rest| rest.starts_with(['-', '_']))
    }
}

/// How much of a model's name must be given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Match {
    Whole,
    /// Its first words will do, unless they are the whole name of another model.
    Start,
}

/// `NAME[:TAG][@revision]`, in any case.
pub(crate) struct ShortName<'a> {
    given: &'a str,
    name: &'a str,
}

impl<'a> ShortName<'a> {
    pub(crate) fn new(given: &'a str) -> Option<Self> {
        let name = given.split([':', '@']).next().filter(|name| !name.is_empty() && !name.contains('/'))?;
        Some(Self { given, name })
    }

    /// All that follows the name.
    pub(crate) fn suffix(&self) -> &str {
        &self.given[self.name.len()..]
    }

    /// Whether it leaves out no word of this model's name.
    pub(crate) fn is_all_of(&self, full_name: &str) -> bool {
        full_name.split(['/', ':', '@']).any(|part| part.eq_ignore_ascii_case(self.name))
    }

    /// The full name of the one candidate that matches, or none if no candidate comes close.
    pub(crate) fn choose(&self, candidates: &[Candidate], needed: Match) -> Result<Option<String>> {
        let (given, name) = (quote(self.given), self.name.to_lowercase());
        let those = |fits: &dyn Fn(&Candidate) -> bool| {
            Vec::from_iter(candidates.iter().filter(|&one| fits(one)).map(|one| one.full_name.as_str()))
        };
        let mut matches = those(&|candidate| candidate.name == name);
        if matches.is_empty() && needed == Match::Start {
            matches = those(&|candidate| candidate.starts_with(&name));
        }
        match (&matches[..], &those(&|candidate| candidate.name.contains(&name))[..]) {
            ([only], _) => Ok(Some((*only).to_owned())),
            ([], []) => Ok(None),
            ([], similar) => bail!("there is no model at {given}; did you mean {}?", listed(similar)),
            (several, _) => bail!("{given} is ambiguous; it could be {}", listed(several)),
        }
    }
}

fn listed(names: &[&str]) -> String {
    let shown = names[..names.len().min(MAX_LISTED)].join(" or ");
    if names.len() > MAX_LISTED { shown + ", or others that `celer list` shows" } else { shown }
}
