//! Reads what the tests need from an AMDGPU code object.

use object::{Object, ObjectSection};

pub(crate) struct CodeObject<'a>(object::File<'a>);

impl<'a> CodeObject<'a> {
    pub(crate) fn new(code: &'a [u8]) -> Self {
        Self(object::File::parse(code).unwrap())
    }

    fn section(&self, name: &str) -> &'a [u8] {
        self.0.section_by_name(name).unwrap().data().unwrap()
    }

    /// What follows each occurrence of a key in the metadata, which is MessagePack.
    fn values(&self, key: &str) -> Vec<&'a [u8]> {
        let note = self.section(".note");
        (0..note.len()).filter_map(|at| note[at..].strip_prefix(key.as_bytes())).collect()
    }

    pub(crate) fn is_for(&self, processor: &str) -> bool {
        !self.values(&format!("amdgcn-amd-amdhsa--{processor}")).is_empty()
    }

    /// Whether every kernel has this small number for a key.
    pub(crate) fn has(&self, key: &str, number: u8) -> bool {
        let values = self.values(key);
        !values.is_empty() && values.iter().all(|value| value[0] == number)
    }

    /// `v_mfma_f32_16x16x16_bf16` on gfx942, and `v_wmma_f32_16x16x16_bf16` on gfx11 and gfx12.
    pub(crate) fn has_matrix_instruction(&self, processor: &str) -> bool {
        let opcode = if processor == "gfx942" { [0xe1, 0xd3] } else { [0x41, 0xcc] };
        self.section(".text").chunks_exact(4).any(|word| word[2..] == opcode)
    }
}
