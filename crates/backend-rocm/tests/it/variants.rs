//! Gathers the kernel variants that the conformance suite asks for, and joins many into one text to compile.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use celer_conformance::{Level, Options};
use celer_core::Abilities;
use celer_gpu_kernels::{Compiler, Gpu, SourceFile};

use crate::idle::Idle;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Variant {
    file: String,
    /// With its includes written out.
    text: String,
}

impl Variant {
    pub(crate) fn macros(&self) -> &str {
        self.text.split("#line").next().unwrap()
    }

    fn choices(&self) -> BTreeSet<Choice<'_>> {
        let name = self.macros().lines().find(|line| line.starts_with("#define NAME "));
        // The empty line stands for the kernel itself, which may have no macros.
        let defines = self.macros().lines().chain([""]);
        defines.map(|define| Choice { file: &self.file, name, define }).collect()
    }
}

/// One value of one macro, in one use of a kernel's file.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Choice<'a> {
    file: &'a str,
    name: Option<&'a str>,
    define: &'a str,
}

/// A compiler that only notes what it is given. Clones share their notes.
#[derive(Clone)]
pub(crate) struct Gatherer {
    headers: &'static [SourceFile],
    variants: Arc<Mutex<BTreeSet<Variant>>>,
    pub(crate) driver: Idle,
}

impl Gatherer {
    pub(crate) fn new(real: &dyn Compiler) -> Self {
        Self { headers: real.headers(), variants: Arc::default(), driver: Idle::default() }
    }

    /// Takes cases through the real providers. Nothing runs, so their results mean nothing.
    pub(crate) fn run(&self, abilities: Abilities, level: Level, filter: &str) {
        let device = Gpu::new(self.driver.clone(), self.clone(), abilities, None);
        let options = Options { level, filter: filter.into(), jobs: 1 };
        celer_conformance::run(&device, &device, &options, |_, _, _| {});
    }

    pub(crate) fn variants(&self) -> Vec<Variant> {
        self.variants.lock().unwrap().iter().cloned().collect()
    }
}

impl Compiler for Gatherer {
    fn version(&self) -> String {
        String::new()
    }

    fn options(&self) -> Vec<String> {
        Vec::new()
    }

    fn headers(&self) -> &'static [SourceFile] {
        self.headers
    }

    fn compile(&self, file: &str, text: &str, headers: &[SourceFile], _: &[String]) -> Result<Vec<u8>> {
        let text = flatten(text, &mut headers.to_vec());
        self.variants.lock().unwrap().insert(Variant { file: file.into(), text });
        Ok(b"\x7fELF".into())
    }
}

/// Writes each header in where it is first included.
fn flatten(text: &str, unused: &mut Vec<SourceFile>) -> String {
    let mut flat = String::new();
    for line in text.lines() {
        if let Some(quoted) = line.strip_prefix("#include ") {
            let name = quoted.trim_matches('"');
            if let Some(index) = unused.iter().position(|header| header.name == name) {
                let header = unused.swap_remove(index);
                flat += &flatten(header.text, unused);
            }
        } else if line != "#pragma once" {
            flat += line;
            flat += "\n";
        }
    }
    flat
}

/// A few variants that between them make every choice that any makes. Each is the one that adds the most.
pub(crate) fn cover(variants: &[Variant]) -> Vec<&Variant> {
    struct Candidate<'a> {
        variant: &'a Variant,
        /// Its choices that no variant of the cover has made yet.
        new_choices: BTreeSet<Choice<'a>>,
    }

    let mut candidates: Vec<_> =
        variants.iter().map(|variant| Candidate { variant, new_choices: variant.choices() }).collect();
    let mut cover = Vec::new();
    while let Some(index) = (0..candidates.len()).max_by_key(|&index| candidates[index].new_choices.len()) {
        let best = candidates.remove(index);
        for other in &mut candidates {
            if other.variant.file == best.variant.file {
                other.new_choices.retain(|choice| !best.new_choices.contains(choice));
            }
        }
        candidates.retain(|other| !other.new_choices.is_empty());
        cover.push(best.variant);
    }
    cover
}

/// Puts variant `i` in the namespace `v{i}_`, and ends its macros after it.
pub(crate) fn join(variants: &[&Variant]) -> String {
    let mut joined = String::new();
    for (index, Variant { text, .. }) in variants.iter().enumerate() {
        joined += &format!("namespace v{index}_ {{\n{}}}\n", text.replace("extern \"C\" ", ""));
        for definition in text.lines().filter_map(|line| line.strip_prefix("#define ")) {
            let name = definition.split([' ', '(']).next().unwrap();
            joined += &format!("#undef {name}\n");
        }
    }
    joined
}

/// Where a kernel of a [joined](join) text came from.
pub(crate) struct Origin<'a> {
    pub(crate) variant: usize,
    pub(crate) name: &'a str,
}

impl<'a> Origin<'a> {
    /// Reads a mangled symbol. `_ZN4v17_4gemmE...` is variant 17's kernel, whose name has 4 letters.
    pub(crate) fn of(symbol: &'a str) -> Self {
        let (_, rest) = symbol.split_once('v').unwrap();
        let (variant, rest) = rest.split_once('_').unwrap();
        let (length, rest) = rest.split_at(rest.find(char::is_alphabetic).unwrap());
        Self { variant: variant.parse().unwrap(), name: &rest[..length.parse().unwrap()] }
    }
}
