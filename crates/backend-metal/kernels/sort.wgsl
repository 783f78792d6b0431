// Sorts a step's items into tiles by expert, in one workgroup. A tile is its expert and then its items, with NONE
// for what is absent. Items take their places in any order, which changes no result.
//
// Constants: EXPERTS; TILE.

var<workgroup> places: array<atomic<u32>, EXPERTS>;

fn expert_of(item: u32) -> u32 { return ids[ids_at(item / args.ids_width) + item % args.ids_width]; }

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let index = index_of(t);
  let items = args.rows * args.ids_width;
  let tiles = items / TILE + min(EXPERTS, items);
  for (var i = index; i < tiles * (TILE + 1u); i += THREADS) { order[i] = NONE; }
  for (var expert = index; expert < EXPERTS; expert += THREADS) { atomicStore(&places[expert], 0u); }
  storageBarrier();
  workgroupBarrier();
  for (var item = index; item < items; item += THREADS) { atomicAdd(&places[expert_of(item)], 1u); }
  workgroupBarrier();
  if index == 0u {
    var start = 0u;
    for (var expert = 0u; expert < EXPERTS; expert++) {
      let count = atomicExchange(&places[expert], start);
      start += ceil_div(count, TILE) * TILE;
    }
  }
  workgroupBarrier();
  for (var item = index; item < items; item += THREADS) {
    let place = atomicAdd(&places[expert_of(item)], 1u);
    let start = place / TILE * (TILE + 1u);
    order[start + 1u + place % TILE] = item;
    if place % TILE == 0u { order[start] = expert_of(item); }
  }
}
