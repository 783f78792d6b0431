// How a matmul of many rows is cut up. A tile is up to TILE_ITEMS items that use the same matrix, and a workgroup
// multiplies one tile by TILE_PANELS panels. The grid is (tiles, groups of panels).
//
//              TILE_PANELS panels
//            +--------------------+--------------------+--
//   tile 0   |  workgroup (0, 0)  |  workgroup (0, 1)  |
//            +--------------------+--------------------+--
//   tile 1   |  workgroup (1, 0)  |  workgroup (1, 1)  |
//            +--------------------+--------------------+--
//
// With experts, sort_by_expert.wgsl has listed each tile's matrix and items in `expert_tiles`. Otherwise a tile is
// consecutive rows of one slot.
//
// Constants from the host:
//   TILE_ITEMS, TILE_PANELS
//   TILE_WORDS   the length of a tile's entry in `expert_tiles`

const TILE_FEATURES = TILE_PANELS * PANEL_ROWS;
const TILE_QUADS = TILE_PANELS * PANEL_QUADS;

// NONE for a tile that no expert needed.
fn tile_matrix(tile: u32) -> u32 {
  if STACK == PER_EXPERT { return expert_tiles[tile * TILE_WORDS]; }
  return tile % args.slots;
}

// A tile's `i`th item. If the tile has fewer, the row is past the end of the step.
fn tile_item(tile: u32, i: u32) -> Item {
  if STACK == PER_EXPERT {
    let item = expert_tiles[tile * TILE_WORDS + 1u + i];
    return Item(item / args.slots, item % args.slots);
  }
  return Item(tile / args.slots * TILE_ITEMS + i, tile % args.slots);
}

// The `i`th row quad in a workgroup's panels. Past the end of the matrix, it repeats the last panel.
fn tile_quad(matrix: u32, first_panel: u32, i: u32) -> RowQuad {
  let panel = min(first_panel + i / PANEL_QUADS, panels_per_matrix() - 1u);
  return RowQuad(matrix * panels_per_matrix() + panel, i % PANEL_QUADS);
}
