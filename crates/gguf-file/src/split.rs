//! The names of the parts of a split file.

use std::fmt;

/// What a name such as `NAME-00001-of-00003.gguf` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part<'a> {
    pub stem: &'a str,
    /// The first is one.
    pub number: usize,
    pub count: usize,
}

impl<'a> Part<'a> {
    pub fn of(name: &'a str) -> Option<Self> {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let part = Self { stem, number: number.parse().ok()?, count: count.parse::<u16>().ok()?.into() };
        (part.to_string() == name && (1..=part.count).contains(&part.number)).then_some(part)
    }
}

impl fmt::Display for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:05}-of-{:05}.gguf", self.stem, self.number, self.count)
    }
}
