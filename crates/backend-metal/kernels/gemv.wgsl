// A matmul of a few rows, which runs at the speed of memory. The grid is (groups of ITEMS rows, panels, slots).
//
// A workgroup takes one panel. Four neighbouring lanes cover its 16 rows, and these lane quads take the chunks of
// columns in rotation. With 64 threads:
//
//                 chunk 0    chunk 1    ...  chunk 15    chunk 16   ...
//   rows 0-3    | thread 0 | thread 4 |    | thread 60 | thread 0 |
//   rows 4-7    | thread 1 | thread 5 |    | thread 61 | thread 1 |
//   rows 8-11   | thread 2 | thread 6 |    | thread 62 | thread 2 |
//   rows 12-15  | thread 3 | thread 7 |    | thread 63 | thread 3 |
//
// The order of a sum depends on neither ITEMS nor the subgroup size, so a row's result is bit-identical whatever
// other rows go through this kernel with it.
//
// Constants from the host:
//   ITEMS          the rows that share one reading of the weights
//   CHUNK_OCTETS   the length of a chunk, which lies within one quantization group

const CHUNK_COLS = OCTET_COLS * CHUNK_OCTETS;
const OCTET_VECS = 2u;
const LANE_QUADS = THREADS / PANEL_QUADS;
const SUBGROUP_SUMS = ITEMS * PANEL_ROWS;

// Indexed by [subgroup][item][row of the panel].
var<workgroup> partial_sums: array<f32, SUBGROUP_SUMS * max(THREADS / MIN_SUBGROUP_SIZE, 1u)>;

// A thread's sums: for each item, those of the four rows in its row quad.
alias Sums = array<vec4f, ITEMS>;

// A row quad's chunk as it lies in memory. It is decoded only when it is summed, so that its loads never stall.
struct Chunk { octets: array<Octet, CHUNK_OCTETS>, scaling: PackedScaling }

fn load_chunk(quad: RowQuad, chunk: u32) -> Chunk {
  var loaded: Chunk;
  for (var octet = 0u; octet < CHUNK_OCTETS; octet++) {  // unroll
    loaded.octets[octet] = load_octet(quad, chunk * CHUNK_OCTETS + octet);
  }
  loaded.scaling = load_scaling(quad, chunk * CHUNK_COLS);
  return loaded;
}

// Adds `scale * dot(codes, x) + bias * sum(x)`, which scales once for the chunk rather than once for each weight.
fn accumulate_chunk(loaded: Chunk, first_item: Item, chunk: u32, sums: ptr<function, Sums>) {
  var dots: array<vec4f, ITEMS>;
  var input_sums: array<f32, ITEMS>;
  for (var octet = 0u; octet < CHUNK_OCTETS; octet++) {  // unroll
    for (var part = 0u; part < OCTET_VECS; part++) {  // unroll
      var codes: array<vec4f, 4>;
      for (var c = 0u; c < 4u; c++) {  // unroll
        codes[c] = decode_code(loaded.octets[octet], 4u * part + c);
      }
      let col = chunk * CHUNK_COLS + OCTET_COLS * octet + 4u * part;
      for (var i = 0u; i < ITEMS; i++) {  // unroll
        // An item past the end of the step repeats the last row, and its sums are dropped.
        let input = load_input(Item(min(first_item.row + i, args.rows - 1u), first_item.slot), col);
        dots[i] = fma(codes[1], vec4f(input.y), fma(codes[0], vec4f(input.x), dots[i]));
        dots[i] = fma(codes[3], vec4f(input.w), fma(codes[2], vec4f(input.z), dots[i]));
        input_sums[i] = strict_add(input_sums[i], strict_add(input.x + input.y, input.z + input.w));
      }
    }
  }
  let scaling = decode_scaling(loaded.scaling, chunk * CHUNK_COLS);
  for (var i = 0u; i < ITEMS; i++) {  // unroll
    if CODE_TYPE == AFFINE { sums[i] = fma(scaling.bias, vec4f(input_sums[i]), sums[i]); }
    sums[i] = fma(scaling.scale, dots[i], sums[i]);
  }
}

// Adds up the lane quads' sums, and leaves the totals at the start of `partial_sums`.
//
// The additions form one balanced tree. Its lower levels are shuffles and the rest go through workgroup memory, so the
// subgroup size decides only where the first kind ends.
fn reduce_lane_quads(t: Thread, sums: ptr<function, Sums>) {
  for (var i = 0u; i < ITEMS; i++) {  // unroll
    var sum = sums[i];
    for (var apart = PANEL_QUADS; apart < min(t.subgroup_size, THREADS); apart *= 2u) {
      sum += subgroupShuffleXor(sum, apart);
    }
    let at = t.subgroup_id * SUBGROUP_SUMS + i * PANEL_ROWS + QUAD_ROWS * t.lane;
    for (var row = 0u; row < QUAD_ROWS; row++) {  // unroll
      if t.lane < PANEL_QUADS { partial_sums[at + row] = sum[row]; }
    }
  }
  workgroupBarrier();
  for (var apart = 1u; apart < t.num_subgroups; apart *= 2u) {
    let pairs = t.num_subgroups / (2u * apart);
    for (var job = thread_index(t); job < pairs * SUBGROUP_SUMS; job += THREADS) {
      let subgroup = job / SUBGROUP_SUMS * 2u * apart;
      let at = subgroup * SUBGROUP_SUMS + job % SUBGROUP_SUMS;
      partial_sums[at] += partial_sums[at + apart * SUBGROUP_SUMS];
    }
    workgroupBarrier();
  }
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let index = thread_index(t);
  let first_item = Item(t.workgroup_id.x * ITEMS, t.workgroup_id.z);
  let panel = t.workgroup_id.y;
  let matrix = matrix_of(first_item);
  let quad = RowQuad(matrix * panels_per_matrix() + panel, index % PANEL_QUADS);
  let chunks = ceil_div(args.cols, CHUNK_COLS);
  let first_chunk = index / PANEL_QUADS;

  // Each chunk is prefetched while the one before it is summed.
  var sums: Sums;
  var next = load_chunk(quad, min(first_chunk, chunks - 1u));
  for (var chunk = first_chunk; chunk < chunks; chunk += LANE_QUADS) {
    let loaded = next;
    if chunk + LANE_QUADS < chunks { next = load_chunk(quad, chunk + LANE_QUADS); }
    accumulate_chunk(loaded, first_item, chunk, &sums);
  }
  reduce_lane_quads(t, &sums);

  // Eight threads run the epilogue for each item.
  let i = index / HALF_PANEL;
  let row = index % HALF_PANEL;
  let item = Item(first_item.row + i, first_item.slot);
  if i < ITEMS && item.row < args.rows {
    let at = i * PANEL_ROWS + row;
    epilogue(item, matrix, panel, row, partial_sums[at], partial_sums[at + HALF_PANEL]);
  }
}
