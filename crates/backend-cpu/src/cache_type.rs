//! Picks the instance of a kernel that suits the element type of its KV cache.

use anyhow::{Context, Result};
use celer_core::{Call, Storage, ops};

use crate::Loader;

/// How the cache that a call reads or writes is held.
pub(crate) fn storage(loader: &Loader, call: &Call) -> Result<Storage> {
    let node = &call.node;
    let id = (node.attrs(ops::KV_APPEND).copied())
        .or(node.attrs(ops::ATTENTION).map(|op| op.cache))
        .or(node.attrs(ops::INDEXER).map(|op| op.cache))
        .or(node.attrs(ops::SPARSE_ATTENTION).map(|op| op.attention.cache))
        .or(node.attrs(ops::FUSED_ROPE_QK_APPEND).map(|op| op.cache))
        .with_context(|| format!("op `{}` has no cache", node.op))?;
    Ok(loader.module.states.storage(id, loader.abilities.cache))
}

/// Makes a [`Build`](crate::Build) function from an expression for one, in which `$element` is the cache's type.
macro_rules! for_cache {
    (|$element:ident| $build:expr) => {
        |loader, call| {
            let build: $crate::Build = match $crate::cache_type::storage(loader, call)? {
                celer_core::Storage::Int8 => {
                    type $element = i8;
                    $build
                }
                celer_core::Storage::Float(celer_core::DType::F16) => {
                    type $element = half::f16;
                    $build
                }
                celer_core::Storage::Float(_) => {
                    type $element = f32;
                    $build
                }
            };
            build(loader, call)
        }
    };
}
pub(crate) use for_cache;
