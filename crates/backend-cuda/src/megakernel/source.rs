//! Generates the source that comes before megakernel.cu: the variants of its phases.
//!
//! Each variant has its own macros, and the headers that it includes depend on them. So it is put in a namespace
//! of its own, and the include guards are cleared, which makes the compiler read the headers again there:
//!
//! ```cpp
//! namespace variant0 {
//! #undef TILE_CUH
//! #define BITS 4
//! // The text of gemv.cu, which includes tile.cuh and defines `Phase`.
//! #undef BITS
//! }
//! using Variants = VariantList<variant0::Phase>;
//! ```

use celer_gpu_kernels::KernelSource;

use super::phase::{Phase, PhaseLaunch};
use crate::headers::HEADERS;

/// The distinct kernels of a run of phases.
pub(super) struct Variants<'a>(Vec<Variant<'a>>);

#[derive(PartialEq)]
struct Variant<'a> {
    kernel: &'a KernelSource,
    /// It is an ordinary kernel, which has to be wrapped to become a phase.
    is_plain: bool,
}

impl<'a> Variants<'a> {
    pub(super) fn of(phases: &'a [PhaseLaunch]) -> Self {
        let mut variants: Vec<_> = phases
            .iter()
            .map(|member| Variant { kernel: &member.launch.kernel, is_plain: member.phase == Phase::Plain })
            .collect();
        let others = phases.iter().filter_map(PhaseLaunch::side_by_side);
        variants.extend(others.map(|both| Variant { kernel: &both.other.kernel, is_plain: false }));
        // With a fixed order, runs that have the same variants share one compiled megakernel.
        variants
            .sort_by_cached_key(|variant| (variant.kernel.entry, Vec::from_iter(variant.kernel.defines())));
        variants.dedup();
        Self(variants)
    }

    /// The index of one of the phases' kernels.
    pub(super) fn index_of(&self, kernel: &KernelSource) -> usize {
        self.0.iter().take_while(|variant| variant.kernel != kernel).count()
    }

    pub(super) fn source(&self) -> String {
        let mut text = String::from("#include \"phase.cuh\"\n#include \"virtual_grid.cuh\"\n");
        let mut phase_types = Vec::new();
        for (index, variant) in self.0.iter().enumerate() {
            let parent = if variant.is_plain { "virtual_grid::" } else { "" };
            let namespace = format!("{parent}variant{index}");
            text += &format!("namespace {namespace} {{\n{}}}\n", variant.source());
            phase_types.push(format!("{namespace}::Phase"));
        }
        text + &format!("using Variants = VariantList<{}>;\n", phase_types.join(", "))
    }
}

impl Variant<'_> {
    /// The body of its namespace.
    fn source(&self) -> String {
        let mut text = String::new();
        for header in celer_gpu_kernels::HEADERS.iter().chain(HEADERS) {
            text += &format!("#undef {}\n", header.include_guard());
        }
        text += &self.kernel.prelude();
        text += self.kernel.file.text;
        if self.is_plain {
            text += &format!("struct Phase : KernelPhase<{}> {{}};\n", self.kernel.entry);
        }
        for (name, _) in self.kernel.defines() {
            text += &format!("#undef {name}\n");
        }
        text
    }
}
