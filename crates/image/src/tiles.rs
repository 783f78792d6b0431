//! Carries out a layout: resizes a picture, cuts it into tiles, and puts each tile's patches in the tower's order.

use std::sync::Arc;

use anyhow::Result;
use celer_core::{Filter, Layout, Size, Tower};
use image::RgbImage;

use crate::resize::resize;

const CHANNELS: usize = 3;

/// The [patches](celer_core::Tile::patches) of each tile in turn.
pub(crate) fn cut(
    mut picture: RgbImage,
    layout: &Layout,
    filter: Filter,
    tower: &Tower,
) -> Result<Vec<Arc<[u32]>>> {
    let Layout { first_size, tiles, tile, .. } = *layout;
    let whole = Size { width: tiles.columns * tile.width, height: tiles.rows * tile.height };
    for size in first_size.into_iter().chain([whole]) {
        if picture.dimensions() != (size.width as u32, size.height as u32) {
            picture = resize(&picture, size, filter)?;
        }
    }
    let corner = |index: usize| (index / tiles.columns * tile.height, index % tiles.columns * tile.width);
    let mut all =
        Vec::from_iter((0..tiles.area()).map(|index| patches(&picture, corner(index), tile, tower)));
    if layout.has_overview() {
        all.push(patches(&resize(&picture, tile, filter)?, (0, 0), tile, tower));
    }
    Ok(all)
}

/// Pixels beyond a tile's last whole token are left out, as a convolution leaves them.
fn patches(picture: &RgbImage, (top, left): (usize, usize), tile: Size, tower: &Tower) -> Arc<[u32]> {
    let tokens = tile.squares(tower.token_side());
    let mut words = vec![0; tokens.area() * tower.group() * tower.patch_words()];
    let pixels = picture.as_raw();
    for (patch, (row, column)) in
        words.chunks_exact_mut(tower.patch_words()).zip(tokens.patches_in_groups(tower.merge))
    {
        let lines =
            bytemuck::cast_slice_mut(patch)[..tower.patch_values()].chunks_exact_mut(CHANNELS * tower.patch);
        for (y, line) in (top + row * tower.patch..).zip(lines) {
            let first_pixel = y * picture.width() as usize + left + column * tower.patch;
            line.copy_from_slice(&pixels[CHANNELS * first_pixel..][..line.len()]);
        }
    }
    words.into()
}
