// A product for a few rows, which runs at the speed of memory. The grid is runs of ITEMS rows, bands and slots.
// Four neighbouring lanes cover a band, and each such team takes every so-many-th run of columns.
//
// The order of a sum depends on neither ITEMS nor the subgroup size.
//
// Constants: those of product.wgsl; ITEMS; OCTETS, the length of a run, which lies within one group.
#include "product.wgsl"

const RUN = 8u * OCTETS;
const TEAMS = THREADS / 4u;
const SUMS = ITEMS * BAND;

var<workgroup> partial: array<f32, SUMS * max(THREADS / LEAST_SUBGROUP, 1u)>;

// A quad's run of columns as it lies in memory. Nothing is computed from it until its turn, so its loads never stall.
struct Loaded { octets: array<Octet, OCTETS>, scaling: PackedScaling }

fn load_run(quad: Quad, run: u32) -> Loaded {
  var loaded: Loaded;
  for (var o = 0u; o < OCTETS; o++) {  // unroll
    loaded.octets[o] = load_octet(quad, run * OCTETS + o);
  }
  loaded.scaling = load_scaling(quad, run * RUN);
  return loaded;
}

fn add_run(loaded: Loaded, first: Item, run: u32, sums: ptr<function, array<vec4f, ITEMS>>) {
  var dots: array<vec4f, ITEMS>;
  var totals: array<f32, ITEMS>;
  for (var o = 0u; o < OCTETS; o++) {  // unroll
    for (var four = 0u; four < 2u; four++) {  // unroll
      var codes: array<vec4f, 4>;
      for (var c = 0u; c < 4u; c++) {  // unroll
        codes[c] = code_value(loaded.octets[o], 4u * four + c);
      }
      for (var i = 0u; i < ITEMS; i++) {  // unroll
        let x = input(Item(min(first.row + i, args.rows - 1u), first.slot), run * RUN + 8u * o + 4u * four);
        dots[i] = fma(codes[1], vec4f(x.y), fma(codes[0], vec4f(x.x), dots[i]));
        dots[i] = fma(codes[3], vec4f(x.w), fma(codes[2], vec4f(x.z), dots[i]));
        totals[i] = plus(totals[i], plus(x.x + x.y, x.z + x.w));
      }
    }
  }
  let scaling = unpack_scaling(loaded.scaling, run * RUN);
  for (var i = 0u; i < ITEMS; i++) {  // unroll
    if CODE == AFFINE { sums[i] = fma(scaling.bias, vec4f(totals[i]), sums[i]); }
    sums[i] = fma(scaling.scale, dots[i], sums[i]);
  }
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let index = index_of(t);
  let first = Item(t.group.x * ITEMS, t.group.z);
  let matrix = matrix_of(first);
  let quad = Quad(matrix * bands() + t.group.y, index % 4u);
  var sums: array<vec4f, ITEMS>;
  let runs = ceil_div(args.cols, RUN);
  // Each run is loaded while the one before it is summed.
  var next = load_run(quad, min(index / 4u, runs - 1u));
  for (var run = index / 4u; run < runs; run += TEAMS) {
    let loaded = next;
    if run + TEAMS < runs { next = load_run(quad, run + TEAMS); }
    add_run(loaded, first, run, &sums);
  }

  // One balanced tree over the teams: its lower levels within a subgroup, and the rest in workgroup memory.
  for (var i = 0u; i < ITEMS; i++) {  // unroll
    var sum = sums[i];
    for (var apart = 4u; apart < min(t.width, THREADS); apart *= 2u) { sum += subgroupShuffleXor(sum, apart); }
    for (var c = 0u; c < 4u; c++) {  // unroll
      if t.lane < 4u { partial[t.subgroup * SUMS + i * BAND + 4u * t.lane + c] = sum[c]; }
    }
  }
  workgroupBarrier();
  for (var apart = 1u; apart < t.subgroups; apart *= 2u) {
    for (var job = index; job < t.subgroups / (2u * apart) * SUMS; job += THREADS) {
      let at = job / SUMS * 2u * apart * SUMS + job % SUMS;
      partial[at] += partial[at + apart * SUMS];
    }
    workgroupBarrier();
  }

  let item = Item(first.row + index / 8u, first.slot);
  if index < 8u * ITEMS && item.row < args.rows {
    let at = index / 8u * BAND + index % 8u;
    finish(item, matrix, t.group.y, index % 8u, vec2f(partial[at], partial[at + 8u]));
  }
}
