// How a product of many rows is cut up. A tile is up to TILE items that meet the same matrix, and a workgroup takes
// one tile through TILE_BANDS bands.
//
// Constants: those of product.wgsl; TILE and TILE_BANDS.
#include "product.wgsl"

// NONE for a tile that the experts left empty.
fn tile_matrix(tile: u32) -> u32 {
  if STACK == PER_EXPERT { return order[tile * (TILE + 1u)]; }
  return tile % args.slots;
}

// Its row is past the step's last where the tile has no such item.
fn tile_item(tile: u32, i: u32) -> Item {
  if STACK == PER_EXPERT {
    let item = order[tile * (TILE + 1u) + 1u + i];
    return Item(item / args.slots, item % args.slots);
  }
  return Item(tile / args.slots * TILE + i, tile % args.slots);
}

// One of the quads in a workgroup's bands. Past the matrix's end it repeats the last band.
fn tile_quad(matrix: u32, first_band: u32, i: u32) -> Quad {
  return Quad(matrix * bands() + min(first_band + i / 4u, bands() - 1u), i % 4u);
}
