//! Reads what the tests need from an AMDGPU code object.

use object::{Object, ObjectSection, ObjectSymbol};

/// One kernel of a code object.
pub(crate) struct Compiled<'a> {
    pub(crate) symbol: &'a str,
    /// LLVM's `kernel_descriptor_t`.
    descriptor: &'a [u8],
    instructions: &'a [u8],
}

/// Every kernel of a code object, which must be for this processor.
pub(crate) fn kernels<'a>(code: &'a [u8], processor: &str) -> Vec<Compiled<'a>> {
    let file = object::File::parse(code).unwrap();
    let note = file.section_by_name(".note").unwrap().data().unwrap();
    assert!(String::from_utf8_lossy(note).contains(&format!("amdgcn-amd-amdhsa--{processor}")));
    let bytes = |symbol: object::Symbol| {
        let section = file.section_by_index(symbol.section_index().unwrap()).unwrap();
        section.data_range(symbol.address(), symbol.size()).unwrap().unwrap()
    };
    let kernels = file.symbols().filter_map(|descriptor| {
        let symbol = descriptor.name().unwrap().strip_suffix(".kd")?;
        let instructions = bytes(file.symbol_by_name(symbol).unwrap());
        Some(Compiled { symbol, descriptor: bytes(descriptor), instructions })
    });
    kernels.collect()
}

impl Compiled<'_> {
    /// `private_segment_fixed_size`.
    pub(crate) fn scratch_bytes(&self) -> u32 {
        u32::from_le_bytes(self.descriptor[4..8].try_into().unwrap())
    }

    /// Bit 10 of `kernel_code_properties`.
    pub(crate) fn wave(&self) -> usize {
        if self.descriptor[57] & 4 == 0 { 64 } else { 32 }
    }

    /// `v_mfma_f32_16x16x16_bf16` on gfx942, and `v_wmma_f32_16x16x16_bf16` on gfx11 and gfx12.
    pub(crate) fn has_matrix_instruction(&self, processor: &str) -> bool {
        let opcode = if processor == "gfx942" { [0xe1, 0xd3] } else { [0x41, 0xcc] };
        self.instructions.chunks_exact(4).any(|word| word[2..] == opcode)
    }
}
