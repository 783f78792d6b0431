//! Prepares pictures for one model.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use celer_core::{Layout, Markup, Processor, Tile, Tower};
use sha2::{Digest, Sha256};

use crate::cache::TileCache;
use crate::{Image, decode, tiles};

const CACHE_BYTES: usize = 256 << 20;

/// A model's image processor. Any number of threads can share it.
pub struct ImageReader {
    processor: Processor,
    tower: Tower,
    tile_tokens: usize,
    cache: Mutex<TileCache>,
    decoded_pictures: AtomicU64,
}

/// A picture whose place in a prompt is known, and whose pixels have not been touched.
pub struct LaidOut {
    image: Image,
    pub layout: Layout,
    /// The placeholders in its text.
    pub tokens: usize,
}

impl ImageReader {
    /// No tile that it makes has more than `tile_tokens`, which must be among those that the processor allows.
    pub fn new(processor: Processor, tower: Tower, tile_tokens: usize) -> Self {
        let cache = TileCache::new(CACHE_BYTES).into();
        Self { processor, tower, tile_tokens, cache, decoded_pictures: AtomicU64::new(0) }
    }

    pub fn markup(&self) -> &Markup {
        &self.processor.markup
    }

    pub fn tower(&self) -> &Tower {
        &self.tower
    }

    /// Sets the memory that the tiles of recent pictures may take.
    pub fn limit_cache(&self, bytes: usize) {
        self.cache().resize(bytes);
    }

    /// How many times it has decoded a picture, and not found it in its cache.
    pub fn decoded_pictures(&self) -> u64 {
        self.decoded_pictures.load(Ordering::Relaxed)
    }

    pub fn lay_out(&self, image: Image) -> LaidOut {
        let layout = self.processor.tiling.layout(image.header.size, self.tile_tokens);
        let tiles = layout.tiles.area() + usize::from(layout.has_overview());
        LaidOut { tokens: tiles * layout.tile.squares(self.tower.token_side()).area(), image, layout }
    }

    /// Decodes a picture, unless a recent request with the same `salt` had the same file. If requests with other salts
    /// counted too, the time taken would tell one user what another has sent.
    pub fn tiles(&self, picture: &LaidOut, salt: &str) -> Result<Vec<Tile>> {
        let LaidOut { image, layout, tokens } = picture;
        let content = Sha256::new_with_prefix(Sha256::digest(&image.bytes));
        let key = content.clone().chain_update(salt).finalize().into();
        celer_allowance::spend(tokens * self.tower.group() * self.tower.patch_words() * size_of::<u32>())?;
        if let Some(tiles) = self.cache().get(&key) {
            return Ok(tiles);
        }
        let pixels = decode::pixels(&image.bytes, image.header)?;
        self.decoded_pictures.fetch_add(1, Ordering::Relaxed);
        let all_patches = tiles::cut(pixels, layout, self.processor.filter, &self.tower)?;
        let tiles = Vec::from_iter(all_patches.into_iter().enumerate().map(|(index, patches)| Tile {
            key: content.clone().chain_update(index.to_le_bytes()).finalize().into(),
            tokens: layout.tile.squares(self.tower.token_side()),
            patches,
        }));
        self.cache().put(key, tiles.clone());
        Ok(tiles)
    }

    fn cache(&self) -> MutexGuard<'_, TileCache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
