//! Addresses in device memory.

use celer_gpu_runtime::layout::{FieldKind, KernelValue};

/// A place in device memory. A kernel receives it as a pointer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Address {
    pub const NULL: Self = Self(0);

    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

impl KernelValue for Address {
    const KIND: FieldKind = FieldKind::Pointer;

    fn write(&self, bytes: &mut [u8]) {
        self.0.write(bytes);
    }
}
