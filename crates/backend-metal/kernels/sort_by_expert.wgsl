// Groups a step's items into tiles by expert, with a counting sort in one workgroup. Each expert's items are padded to
// whole tiles, as in MegaBlocks (https://arxiv.org/abs/2211.15841). A tile's entry in `expert_tiles` is:
//
//   | expert | item | item | ... | item | NONE | ... | NONE |
//            |<---------------- TILE_ITEMS ---------------->|
//
// An item is `row * slots + slot`, and a tile that is not needed is all NONE. An expert's items may land in any order,
// which changes no result.
//
// Constants from the host:
//   EXPERTS, TILE_ITEMS, TILE_WORDS

// First each expert's count of items, and then the next free place in its tiles.
var<workgroup> counters: array<atomic<u32>, EXPERTS>;

fn expert_of(item: u32) -> u32 {
  return expert_ids[expert_ids_at(item / args.expert_ids_width) + item % args.expert_ids_width];
}

// Replaces each expert's count with its first place.
fn assign_tiles() {
  var start = 0u;
  for (var expert = 0u; expert < EXPERTS; expert++) {
    let count = atomicExchange(&counters[expert], start);
    start += ceil_div(count, TILE_ITEMS) * TILE_ITEMS;
  }
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let index = thread_index(t);
  let items = args.rows * args.expert_ids_width;
  let max_tiles = items / TILE_ITEMS + min(EXPERTS, items);
  for (var i = index; i < max_tiles * TILE_WORDS; i += THREADS) { expert_tiles[i] = NONE; }
  for (var expert = index; expert < EXPERTS; expert += THREADS) { atomicStore(&counters[expert], 0u); }
  storageBarrier();
  workgroupBarrier();

  for (var item = index; item < items; item += THREADS) { atomicAdd(&counters[expert_of(item)], 1u); }
  workgroupBarrier();
  if index == 0u { assign_tiles(); }
  workgroupBarrier();

  for (var item = index; item < items; item += THREADS) {
    let place = atomicAdd(&counters[expert_of(item)], 1u);
    let entry = place / TILE_ITEMS * TILE_WORDS;
    expert_tiles[entry + 1u + place % TILE_ITEMS] = item;
    if place % TILE_ITEMS == 0u { expert_tiles[entry] = expert_of(item); }
  }
}
