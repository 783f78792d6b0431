//! Tensor maps, which describe an array to Hopper's Tensor Memory Accelerator (TMA).

use std::ptr;

use anyhow::Result;
use celer_gpu_kernels::{Address, kernel_struct};
use cudarc::driver::sys;
pub(super) use cudarc::driver::sys::{CUtensorMapDataType as Element, CUtensorMapSwizzle as Swizzle};

use crate::driver::output;

/// The most elements along one side of a box.
pub(super) const MAX_BOX_LEN: usize = 256;
const RANK: usize = 3;

kernel_struct! {
    /// The driver's `CUtensorMap`.
    pub(super) struct TensorMap {
        opaque: [u64; 16],
    }
}

/// A three-dimensional array, with its innermost dimension first. What lies outside it reads as zero.
pub(super) struct TensorLayout {
    pub(super) data: Address,
    pub(super) element: Element,
    pub(super) size: [usize; RANK],
    /// In bytes, for all but the innermost dimension.
    pub(super) strides: [usize; RANK - 1],
    /// The part that one copy takes.
    pub(super) box_size: [usize; RANK],
    pub(super) swizzle: Swizzle,
}

impl TensorLayout {
    pub(super) fn encode(&self) -> Result<TensorMap> {
        let size = self.size.map(|len| len as u64);
        let strides = self.strides.map(|bytes| bytes as u64);
        let box_size = self.box_size.map(|len| len as u32);
        let element_strides = [1; RANK];
        // SAFETY: each array has the length that the rank needs, the address is only stored, and the call writes
        // the map.
        let map = unsafe {
            output(|map| {
                sys::cuTensorMapEncodeTiled(
                    map,
                    self.element,
                    RANK as u32,
                    ptr::without_provenance_mut(self.data.0 as usize),
                    size.as_ptr(),
                    strides.as_ptr(),
                    box_size.as_ptr(),
                    element_strides.as_ptr(),
                    sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                    self.swizzle,
                    sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                    sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
                )
            })?
        };
        Ok(TensorMap { opaque: map.opaque })
    }
}
