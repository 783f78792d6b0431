//! The tags that families put around reasoning.

pub(crate) struct ThinkTags {
    pub(crate) open: &'static str,
    pub(crate) close: &'static str,
    /// Markup around the answer that follows, which is dropped.
    pub(crate) wrappers: &'static [&'static str],
}

static USUAL: ThinkTags = ThinkTags { open: "<think>", close: "</think>", wrappers: &[] };

static OTHERS: [ThinkTags; 4] = [
    ThinkTags { open: "<think>", close: "</think>", wrappers: &["<response>", "</response>"] },
    ThinkTags { open: "[THINK]", close: "[/THINK]", wrappers: &[] },
    ThinkTags { open: "<seed:think>", close: "</seed:think>", wrappers: &[] },
    ThinkTags { open: "<|channel>thought", close: "<channel|>", wrappers: &[] },
];

impl ThinkTags {
    /// The tags that a template spells. Fine-tunes use the usual ones without their template saying so.
    pub(crate) fn of(source: &str) -> &'static Self {
        OTHERS.iter().find(|tags| tags.markup().all(|tag| source.contains(tag))).unwrap_or(&USUAL)
    }

    pub(crate) fn markup(&self) -> impl Iterator<Item = &'static str> {
        [self.open, self.close].into_iter().chain(self.wrappers.iter().copied())
    }

    pub(crate) fn opened_by(&self, prompt: &str) -> bool {
        prompt.trim_end().ends_with(self.open)
    }

    pub(crate) fn closed_by(&self, prompt: &str) -> bool {
        prompt.trim_end().ends_with(self.close)
    }
}
