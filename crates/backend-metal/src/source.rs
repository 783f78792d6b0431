//! WGSL text, and the variants of it that are compiled.

use std::hash::{Hash, Hasher};

use anyhow::Result;

use crate::unroll::unroll;

/// Comes first in every kernel.
const PRELUDE: &str = include_str!("../kernels/prelude.wgsl");

/// The WGSL text of a kernel, or of functions that several kernels share.
///
/// A kernel's entry point is `@compute @workgroup_size(THREADS) fn main(t: Thread)`. `Thread` has the built-in
/// values `workgroup_id`, `subgroup_id`, `num_subgroups`, `subgroup_size` and `lane`, and `thread_index(t)` gives a
/// thread's index in its workgroup. The text declares no bindings, since a [`Shader`](crate::Shader) writes them.
///
/// A loop of the form `for (var i = 0u; i < N; i++) {  // unroll` is unrolled, if `N` is a literal such as `4u` or
/// a constant that is defined as one. Its closing brace must stand alone, indented as the `for` is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    pub(crate) name: &'static str,
    text: &'static str,
    includes: &'static [Source],
    /// Whether it may run without bounds checks. Only this crate's kernels may, since a plugin's are added from
    /// safe code.
    pub(crate) trusted: bool,
}

impl Source {
    /// `name` identifies the kernel in profiles and errors.
    pub const fn new(name: &'static str, text: &'static str) -> Self {
        Self { name, text, includes: &[], trusted: false }
    }

    /// Makes the declarations of other sources available to this one. Each is added once, however many name it.
    pub const fn including(self, includes: &'static [Source]) -> Self {
        Self { includes, ..self }
    }

    pub(crate) const fn trusted(self) -> Self {
        Self { trusted: true, ..self }
    }

    /// Appends what this source includes and then the source itself, leaving out those that are there already.
    fn collect(self, sources: &mut Vec<Source>) {
        if sources.contains(&self) {
            return;
        }
        for include in self.includes {
            include.collect(sources);
        }
        sources.push(self);
    }
}

/// Hashes only the name, since a load looks up thousands of variants. Equality still compares the text.
impl Hash for Source {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// One variant of a kernel. All that is compiled follows from these fields, so it is the pipeline cache's key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub(crate) kernel: Source,
    /// What the provider added to the kernel's own includes.
    pub(crate) includes: Vec<Source>,
    /// Directives, constants, bindings and their accessors.
    pub(crate) header: String,
    /// For each binding, whether it may be written.
    pub(crate) writable: Vec<bool>,
    /// The size of `args`.
    pub(crate) arg_bytes: usize,
}

impl Variant {
    /// The whole WGSL module.
    pub(crate) fn text(&self, unroll_loops: bool) -> Result<String> {
        let mut sources = Vec::new();
        for include in &self.includes {
            include.collect(&mut sources);
        }
        self.kernel.collect(&mut sources);

        let mut text = format!("{}{PRELUDE}", self.header);
        for source in sources {
            text.push_str(source.text);
            text.push('\n');
        }
        if unroll_loops { unroll(&text) } else { Ok(text) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_include_appears_once_even_if_names_clash() {
        const BASE: Source = Source::new("base", "// base");
        const LEFT: Source = Source::new("side", "// left").including(&[BASE]);
        const RIGHT: Source = Source::new("side", "// right").including(&[BASE]);
        let variant = Variant {
            kernel: Source::new("top", "// top").including(&[LEFT, RIGHT]),
            includes: vec![RIGHT],
            header: String::new(),
            writable: Vec::new(),
            arg_bytes: 0,
        };
        assert_eq!(variant.text(false).unwrap(), format!("{PRELUDE}// base\n// right\n// left\n// top\n"));
    }
}
