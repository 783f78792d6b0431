//! Kernel source, and the variants that are made from it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use celer_gpu_runtime::layout::{KernelStruct, StructLayout};

use crate::declaration;
use crate::structs::{SHARED_CONSTANTS, SHARED_STRUCTS};

/// The text of a kernel or a header, built into the binary.
#[derive(Clone, Copy, Debug)]
pub struct SourceFile {
    /// What `#include` and the compiler's messages call it.
    pub name: &'static str,
    pub text: &'static str,
}

impl SourceFile {
    /// The macro that keeps a header from being read twice, such as `TILE_CUH`.
    ///
    /// Headers have such a guard in place of `#pragma once`, because a guard can be cleared. A linker that puts
    /// several kernels in one source does that, so that each reads the headers with its own macros.
    pub fn include_guard(&self) -> String {
        self.name.to_uppercase().replace('.', "_")
    }
}

/// The [`SourceFile`] with this name in the calling crate's `kernels` folder.
#[macro_export]
macro_rules! kernel_file {
    ($name:literal) => {
        $crate::SourceFile {
            name: $name,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $name)),
        }
    };
}

/// The headers that every kernel may include, beside its backend's own.
pub const HEADERS: &[SourceFile] = &[
    kernel_file!("bidirectional.cuh"),
    kernel_file!("codes.cuh"),
    kernel_file!("common.cuh"),
    kernel_file!("delta_rule.cuh"),
    kernel_file!("fill.cuh"),
    kernel_file!("gate.cuh"),
    kernel_file!("matmul.cuh"),
    kernel_file!("nibbles.cuh"),
    kernel_file!("norm.cuh"),
    kernel_file!("recurrence.cuh"),
    kernel_file!("rope.cuh"),
    kernel_file!("sample.cuh"),
    kernel_file!("scales.cuh"),
    kernel_file!("scan.cuh"),
    kernel_file!("splits.cuh"),
    kernel_file!("step.cuh"),
    kernel_file!("tile.cuh"),
    kernel_file!("weights.cuh"),
];

/// One variant of a kernel. Its types and sizes are macros, so they are part of the text that is compiled.
#[derive(Clone, Debug)]
pub struct KernelSource {
    pub file: SourceFile,
    /// The name of the kernel's function.
    pub entry: &'static str,
    defines: BTreeMap<&'static str, Arc<str>>,
    /// The host's structs that it uses, by name, apart from those that every kernel has.
    structs: BTreeMap<&'static str, &'static StructLayout>,
    generated: String,
}

impl KernelSource {
    pub fn new(file: SourceFile, entry: &'static str) -> Self {
        Self { file, entry, defines: BTreeMap::new(), structs: BTreeMap::new(), generated: String::new() }
    }

    /// Another kernel with the same macros and structs.
    pub fn sibling(&self, file: SourceFile, entry: &'static str) -> Self {
        Self { file, entry, ..self.clone() }
    }

    /// Sets a macro, in place of any value that it had.
    pub fn define(mut self, name: &'static str, value: impl Display) -> Self {
        self.defines.insert(name, value.to_string().into());
        self
    }

    /// The name and value of each macro, in the order of their names.
    pub fn defines(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.defines.iter().map(|(&name, value)| (name, &**value))
    }

    /// Lets the text use `HOST_STRUCT` or `HOST_FIELDS` for this struct, and for those within it.
    /// [`Launch::args`](crate::Launch::args) does this for the struct that it passes.
    pub fn declare<T: KernelStruct>(mut self) -> Self {
        self.add_struct(T::LAYOUT);
        self
    }

    fn add_struct(&mut self, layout: &'static StructLayout) {
        if SHARED_STRUCTS.contains(&layout) {
            return;
        }
        self.structs.insert(layout.name, layout);
        for field in layout.fields {
            if let Some(inner) = declaration::inner_struct(field.kind) {
                self.add_struct(inner);
            }
        }
    }

    /// Puts generated source between its macros and its file.
    pub fn preceded_by(mut self, source: &str) -> Self {
        self.generated += source;
        self
    }

    /// All that this variant puts before its file: its own structs, its macros, and any generated source.
    pub fn prelude(&self) -> String {
        let mut text: String =
            self.structs.values().map(|layout| declaration::fields_macro(layout)).collect();
        for (name, value) in self.defines() {
            text += &format!("#define {name} {value}\n");
        }
        text + &self.generated
    }

    /// What the compiler is given.
    pub(crate) fn text(&self) -> String {
        let mut shared = String::new();
        for (name, value) in SHARED_CONSTANTS {
            shared += &format!("#define HOST_{name} {value}\n");
        }
        for layout in SHARED_STRUCTS {
            shared += &declaration::fields_macro(layout);
        }
        format!("{shared}{}#line 1\n{}", self.prelude(), self.file.text)
    }
}

impl PartialEq for KernelSource {
    fn eq(&self, other: &Self) -> bool {
        let same_text = std::ptr::eq(self.file.text, other.file.text) || self.file.text == other.file.text;
        same_text
            && self.entry == other.entry
            && self.defines == other.defines
            && self.structs == other.structs
            && self.generated == other.generated
    }
}

impl Eq for KernelSource {}

/// A kernel is looked up for every launch of a new shape, so the file's long text is left to `eq`.
impl Hash for KernelSource {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.entry.hash(state);
        self.defines.hash(state);
        self.generated.hash(state);
    }
}

#[cfg(test)]
mod tests {
    use celer_gpu_runtime::kernel_struct;

    use super::*;
    use crate::structs::RowsArg;

    fn empty() -> KernelSource {
        KernelSource::new(SourceFile { name: "empty.cu", text: "" }, "empty")
    }

    #[test]
    fn a_macro_keeps_its_last_value_and_order_makes_no_new_variant() {
        let kernel = empty().define("B", 1).define("A", 2).define("B", 3);
        assert_eq!(kernel.prelude(), "#define A 2\n#define B 3\n");
        assert_eq!(kernel, empty().define("A", 2).define("B", 3));
    }

    #[test]
    fn every_header_has_its_include_guard() {
        for header in HEADERS {
            let guard = header.include_guard();
            assert!(header.text.contains(&format!("#ifndef {guard}\n#define {guard}\n")), "{}", header.name);
        }
    }

    #[test]
    fn nested_structs_are_declared_once_each() {
        kernel_struct! {
            struct Inner { x: RowsArg as "Rows<X>" }
            struct Outer { inner: [Inner; 2] }
        }
        let kernel = empty().declare::<Outer>();
        assert_ne!(kernel, empty());
        for name in ["Outer", "Inner", "Rows"] {
            assert_eq!(kernel.text().matches(&format!("#define FIELDS_OF_{name} ")).count(), 1, "{name}");
        }
    }
}
