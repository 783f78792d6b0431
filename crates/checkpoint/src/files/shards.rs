//! The names of weight files that together hold one model.

/// A set of files that are named as `model-00001-of-00004.safetensors` is.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ShardSet {
    /// This comes first so that the stem `model` sorts before any other.
    has_unusual_stem: bool,
    stem: String,
    /// The digits in a shard's number.
    digits: usize,
    /// The number of the last shard, as the names spell it.
    last: String,
}

impl ShardSet {
    /// The set that a file belongs to, if its name is a shard's.
    pub(super) fn of(name: &str) -> Option<Self> {
        let (rest, last) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        if number.parse::<u32>().is_err() || last.parse::<u32>().is_err() {
            return None;
        }
        Some(Self {
            has_unusual_stem: stem != "model",
            stem: stem.into(),
            digits: number.len(),
            last: last.into(),
        })
    }

    /// The names that belong to this set. They are found by name and not by counting, since gpt-oss has a
    /// shard 0.
    pub(super) fn members(&self, names: &[String]) -> Vec<String> {
        names.iter().filter(|name| Self::of(name).as_ref() == Some(self)).cloned().collect()
    }

    /// The first of this set's shards that is not among `names`.
    pub(super) fn first_missing(&self, names: &[String]) -> Option<String> {
        let last: u32 = self.last.parse().unwrap_or(0);
        (1..=last).map(|number| self.name(number)).find(|name| !names.contains(name))
    }

    fn name(&self, number: u32) -> String {
        format!("{}-{number:0digits$}-of-{}.safetensors", self.stem, self.last, digits = self.digits)
    }
}
