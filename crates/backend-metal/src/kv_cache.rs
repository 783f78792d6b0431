//! The sizes of the KV cache's layout, which kv_cache.wgsl draws.

use celer_core::{BLOCK_TOKENS, Paged, Storage};

use crate::shader::Shader;

/// The parts of an entry are padded to a multiple of this many elements, so that kernels can load vectors.
const PART_ALIGNMENT: usize = 4;

/// How one paged state is stored.
#[derive(Clone, Copy)]
pub(crate) struct CacheLayout {
    pub(crate) paged: Paged,
    pub(crate) storage: Storage,
    /// The pool whose block tables address it.
    pub(crate) pool: usize,
}

impl CacheLayout {
    pub(crate) fn block_bytes(&self) -> usize {
        let element_bytes = match self.storage {
            Storage::Float(dtype) => dtype.bytes(),
            Storage::Int8 => 1,
        };
        BLOCK_TOKENS * self.paged.heads * self.entry_len() * element_bytes
    }

    /// Gives a kernel what kv_cache.wgsl needs, apart from the cache itself.
    pub(crate) fn declare(&self, shader: Shader) -> Shader {
        let value_start = if self.own_value_len() == 0 { 0 } else { self.key_len() };
        shader
            .step_table()
            .constant("BLOCK_TOKENS", BLOCK_TOKENS)
            .constant("KEY_DIM", self.paged.key_dim)
            .constant("VALUE_DIM", self.paged.value_dim())
            .constant("VALUE_START", value_start)
            .constant("ENTRY_LEN", self.entry_len())
            .u32_arg("pool", self.pool)
            .u32_arg("window", self.paged.window.unwrap_or(usize::MAX))
    }

    /// The elements that are kept for one token of one head.
    fn entry_len(&self) -> usize {
        // An int8 entry ends with two f32, the absmaxes of its key and of its value.
        let absmaxes = if self.storage == Storage::Int8 { 2 * size_of::<f32>() } else { 0 };
        self.key_len() + self.own_value_len() + absmaxes
    }

    fn key_len(&self) -> usize {
        self.paged.key_dim.next_multiple_of(PART_ALIGNMENT)
    }

    /// Zero where the keys also serve as values.
    fn own_value_len(&self) -> usize {
        (self.paged.head_width() - self.paged.key_dim).next_multiple_of(PART_ALIGNMENT)
    }
}
