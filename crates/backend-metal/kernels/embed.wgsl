// Looks up each token's row of a table. The grid is rows, and runs of octets.
#include "matrix.wgsl"
#include "step.wgsl"

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let octet = t.group.y * THREADS + index_of(t);
  if 8u * octet >= args.y_width { return; }
  var token = row_at(t.group.x).token;
  if token >= CHOSEN { token = chosen[token - CHOSEN]; }
  if token == NONE { token = 0u; }
  let values = decode(Quad(token / BAND, token % BAND / 4u), octet);
  for (var i = 0u; i < 8u; i++) {  // unroll
    if 8u * octet + i < args.y_width { y[y_at(t.group.x) + 8u * octet + i] = values[i][token % 4u] * args.scale; }
  }
}
