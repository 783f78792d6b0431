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

    /// Each of its macros with its value, after its file and the name that it has there.
    fn choices(&self) -> BTreeSet<(&str, Option<&str>, &str)> {
        let name = self.macros().lines().find(|line| line.starts_with("#define NAME "));
        self.macros().lines().chain([""]).map(|line| (&*self.file, name, line)).collect()
    }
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
    let lines = text.lines().map(|line| match line.strip_prefix("#include ") {
        Some(name) => match unused.iter().position(|header| header.name == name.trim_matches('"')) {
            Some(index) => flatten(unused.swap_remove(index).text, unused),
            None => String::new(),
        },
        None if line == "#pragma once" => String::new(),
        None => format!("{line}\n"),
    });
    lines.collect()
}

/// A few variants that between them make every choice that any makes.
pub(crate) fn cover(variants: &[Variant]) -> Vec<&Variant> {
    let mut rest: Vec<_> = variants.iter().map(|variant| (variant, variant.choices())).collect();
    let mut cover = Vec::new();
    while let Some(best) =
        (0..rest.len()).max_by_key(|&at| rest[at].1.len()).filter(|&at| !rest[at].1.is_empty())
    {
        let (variant, made) = rest.remove(best);
        for (_, open) in rest.iter_mut().filter(|(other, _)| other.file == variant.file) {
            open.retain(|choice| !made.contains(choice));
        }
        cover.push(variant);
    }
    cover
}

/// Puts variant `i` in the namespace `v{i}_`, and ends its macros after it.
pub(crate) fn join(variants: &[&Variant]) -> String {
    let parts = variants.iter().enumerate().map(|(index, Variant { text, .. })| {
        let macros = text.lines().filter_map(|line| line.strip_prefix("#define ")?.split([' ', '(']).next());
        let ends: String = macros.map(|name| format!("#undef {name}\n")).collect();
        format!("namespace v{index}_ {{\n{}}}\n{ends}", text.replace("extern \"C\" ", ""))
    });
    parts.collect()
}

/// The index of a joined kernel's variant, and its name, from a symbol such as `_ZN4v17_4gemmE...`.
pub(crate) fn origin(symbol: &str) -> (usize, &str) {
    let (index, rest) = symbol.split_once('v').and_then(|(_, rest)| rest.split_once('_')).unwrap();
    let (length, name) = rest.split_at(rest.find(char::is_alphabetic).unwrap());
    (index.parse().unwrap(), &name[..length.parse().unwrap()])
}
