//! Reads what the tests need from an AMDGPU code object. LLVM documents the format:
//! <https://llvm.org/docs/AMDGPUUsage.html#kernel-descriptor>

use object::{Object, ObjectSection, ObjectSymbol};

/// Where two fields of a kernel descriptor start, in bytes.
const PRIVATE_SEGMENT_FIXED_SIZE: usize = 4;
const KERNEL_CODE_PROPERTIES: usize = 56;
const ENABLE_WAVEFRONT_SIZE32: u16 = 1 << 10;

/// The upper half of the first word of `v_mfma_f32_16x16x16_bf16` on gfx942.
const MFMA_OPCODE: u16 = 0xd3e1;
/// The same for `v_wmma_f32_16x16x16_bf16` on gfx11 and gfx12.
const WMMA_OPCODE: u16 = 0xcc41;

/// One kernel of a code object.
pub(crate) struct Compiled<'a> {
    pub(crate) symbol: &'a str,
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
    let mut kernels = Vec::new();
    for descriptor in file.symbols() {
        let Some(symbol) = descriptor.name().unwrap().strip_suffix(".kd") else { continue };
        let instructions = bytes(file.symbol_by_name(symbol).unwrap());
        kernels.push(Compiled { symbol, descriptor: bytes(descriptor), instructions });
    }
    kernels
}

impl Compiled<'_> {
    /// The memory that each thread spills to.
    pub(crate) fn scratch_bytes(&self) -> u32 {
        u32::from_le_bytes(self.field(PRIVATE_SEGMENT_FIXED_SIZE))
    }

    pub(crate) fn wave_size(&self) -> usize {
        let properties = u16::from_le_bytes(self.field(KERNEL_CODE_PROPERTIES));
        if properties & ENABLE_WAVEFRONT_SIZE32 == 0 { 64 } else { 32 }
    }

    pub(crate) fn has_matrix_instruction(&self, processor: &str) -> bool {
        let opcode = if processor == "gfx942" { MFMA_OPCODE } else { WMMA_OPCODE };
        self.instructions.chunks_exact(4).any(|word| word[2..] == opcode.to_le_bytes())
    }

    fn field<const BYTES: usize>(&self, start: usize) -> [u8; BYTES] {
        self.descriptor[start..start + BYTES].try_into().unwrap()
    }
}
