//! The memory that requests may take beside the model and its cache, and how it is shared out.
//!
//! A request passes through stages, and each stage has its own share. So a stage that is full never holds what an
//! earlier request needs in order to finish.
//!
//! | Stage | Its share goes to | When that is used up |
//! |---|---|---|
//! | Connection | Read and write buffers | The connection that has been quiet longest is closed |
//! | Upload | Bodies, until they are prepared | 429 |
//! | Preparation | Parsing, templates, tokenizing and schemas, on a few threads | It waits; 413 if it would never fit |
//! | Reply | Prompts, grammars, and replies until they are sent | 429; 400 if it would never fit |
//! | Store | Responses that can be continued | The least recently used go |
//!
//! A model that can see has a second budget for pictures. It enlarges the shares for uploads and for preparation,
//! and holds the cache of decoded pictures.

mod pool;
mod reply;
mod workers;

use std::sync::Arc;

use anyhow::Result;
use celer::{Bytes, Catalog, ListedModel};

pub(crate) use self::pool::{MemoryPool, Reservation};
pub(crate) use self::reply::{Account, Footprint};
use self::workers::Lane;
pub(crate) use self::workers::Workers;
use crate::{Options, limits};

const MIB: usize = 1 << 20;
/// The budget for which the shares below are given. They leave a tenth of it to the allocator's own waste.
const USUAL_BYTES: usize = 1024 * MIB;
/// A server that runs more replies than this at once gets a budget that is larger in proportion.
const USUAL_PARALLEL: usize = 64;
const MIN_BYTES: usize = 192 * MIB;

const CONNECTIONS: usize = 2048;
const UPLOAD_BYTES: usize = 96 * MIB;
const REPLY_BYTES: usize = 256 * MIB;
const STORE_BYTES: usize = 128 * MIB;

const PICTURE_UPLOAD_BYTES: usize = 96 * MIB;
const PICTURE_DECODING_BYTES: usize = 672 * MIB;
const PICTURE_CACHE_BYTES: usize = 192 * MIB;

pub(crate) struct Budget {
    pub(crate) connections: usize,
    pub(crate) body_bytes: usize,
    pub(crate) uploads: Arc<MemoryPool>,
    pub(crate) workers: Arc<Workers>,
    pub(crate) replies: Arc<MemoryPool>,
    pub(crate) store_bytes: usize,
    /// The loaded models that see share these.
    pub(crate) picture_cache_bytes: usize,
}

impl Budget {
    pub(crate) fn new(catalog: &Catalog, options: &Options) -> Result<Self> {
        let sees = may_see(catalog);
        let wanted_for_pictures = if sees { USUAL_BYTES } else { 0 };
        let wanted =
            USUAL_BYTES * options.parallel.max(USUAL_PARALLEL) / USUAL_PARALLEL + wanted_for_pictures;
        let total = options.request_memory.unwrap_or_else(|| spare_memory(catalog).min(wanted as u64));
        let total = (total as usize).max(MIN_BYTES);
        if options.request_memory.is_none() && total < USUAL_BYTES + wanted_for_pictures {
            tracing::info!(
                "memory is short, so requests may take only {} beside the model",
                Bytes(total as u64)
            );
        }
        let for_pictures = (wanted_for_pictures * (total / MIB) / (wanted / MIB)).min(total - MIN_BYTES);
        let share_of = |budget: usize, usual: usize| usual * (budget / MIB) / (USUAL_BYTES / MIB);
        let share = |usual: usize| share_of(total - for_pictures, usual).max(1);
        let picture_share = |usual: usize| share_of(for_pictures, usual);
        let workers = Workers {
            small: Lane::new("small", share(4), 8 * MIB)?,
            medium: Lane::new("medium", share(3), 32 * MIB)?.in_background(),
            large: Lane::new("large", 1, share(176 * MIB) + picture_share(PICTURE_DECODING_BYTES))?
                .in_background(),
            schemas: Lane::new("schemas", share(2), 40 * MIB)?.in_background(),
        };
        Ok(Self {
            connections: share(CONNECTIONS),
            body_bytes: if sees { limits::BODY_BYTES_WITH_PICTURES } else { limits::BODY_BYTES },
            uploads: MemoryPool::new(share(UPLOAD_BYTES) + picture_share(PICTURE_UPLOAD_BYTES)),
            workers: workers.into(),
            replies: MemoryPool::new(share(REPLY_BYTES)),
            store_bytes: share(STORE_BYTES),
            picture_cache_bytes: picture_share(PICTURE_CACHE_BYTES),
        })
    }
}

/// A model that sees may yet be added to the cache. Of one that is loaded, it is known for certain.
fn may_see(catalog: &Catalog) -> bool {
    let loaded = catalog.loaded();
    let sees =
        |model: &ListedModel| match loaded.iter().find(|loaded| loaded.listed.name() == model.base_name()) {
            Some(loaded) => loaded.sees,
            None => model.description().sees,
        };
    catalog.follows_cache() || catalog.list().iter().any(sees)
}

/// What the process can still take, once the models have taken all that they may.
fn spare_memory(catalog: &Catalog) -> u64 {
    let resident = celer_host_memory::available().saturating_sub(catalog.uncommitted_bytes());
    // These limits count threads' stacks and vectors' spare capacity, which take no real memory.
    let mappable = celer_host_memory::address_space_left().map_or(u64::MAX, |bytes| bytes / 2);
    resident.min(mappable)
}
