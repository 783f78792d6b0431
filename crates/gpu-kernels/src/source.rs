//! Kernel source, and the variants that are made from it.

use std::fmt::Display;
use std::hash::{Hash, Hasher};

/// A source file that is built into the binary.
#[derive(Clone, Copy, Debug)]
pub struct File {
    pub name: &'static str,
    pub text: &'static str,
}

/// The [`File`] with this name in the calling crate's `kernels` folder.
#[macro_export]
macro_rules! kernel_file {
    ($name:literal) => {
        $crate::File {
            name: $name,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $name)),
        }
    };
}

/// The headers that every kernel may include, beside its backend's own.
pub const HEADERS: &[File] = &[
    kernel_file!("common.cuh"),
    kernel_file!("gate.cuh"),
    kernel_file!("product.cuh"),
    kernel_file!("rope.cuh"),
    kernel_file!("splits.cuh"),
    kernel_file!("step.cuh"),
    kernel_file!("tile.cuh"),
];

/// One variant of a kernel. Its types and sizes are macros, so they are part of the text that is compiled.
#[derive(Clone, Debug)]
pub struct Kernel {
    pub file: File,
    pub entry: &'static str,
    defines: String,
}

impl Kernel {
    pub fn new(file: File, entry: &'static str) -> Self {
        Self { file, entry, defines: String::new() }
    }

    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        use std::fmt::Write;
        // Writing to a string can't fail.
        let _ = writeln!(self.defines, "#define {name} {value}");
        self
    }

    /// Another kernel with the same macros.
    pub fn sibling(&self, file: File, entry: &'static str) -> Self {
        Self { file, entry, defines: self.defines.clone() }
    }

    /// Its macros, a `#define` on each line.
    pub fn defines(&self) -> &str {
        &self.defines
    }

    /// Puts generated source between its macros and its file.
    pub fn preceded_by(mut self, source: &str) -> Self {
        self.defines += source;
        self
    }

    pub(crate) fn text(&self) -> String {
        format!("{}#line 1\n{}", self.defines, self.file.text)
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        let same_text = std::ptr::eq(self.file.text, other.file.text) || self.file.text == other.file.text;
        same_text && self.entry == other.entry && self.defines == other.defines
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.entry, &self.defines).hash(state);
    }
}
