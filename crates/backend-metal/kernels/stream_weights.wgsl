// The weights of manifold-constrained hyper-connections (https://arxiv.org/abs/2512.24880). A workgroup takes one row,
// whose matrix is so small that one thread does it all.
//
// Constants from the host:
//   STREAMS
//   MIXES     whether there are weights for a block's result too, and not only for its input

var<private> matrix: array<f32, STREAMS * STREAMS>;

fn logit(row: u32, part: u32, i: u32) -> f32 {
  return fma(logits[logits_at(row) + part * STREAMS + i], scales[part], bias[part * STREAMS + i]);
}

// Divides each line of the matrix by its sum plus `eps`. A line's elements are `stride` apart.
fn normalize_lines(line_stride: u32, stride: u32, eps: f32) {
  for (var line = 0u; line < STREAMS; line++) {
    var sum = 0.0;
    for (var i = 0u; i < STREAMS; i++) { sum += matrix[line * line_stride + i * stride]; }
    for (var i = 0u; i < STREAMS; i++) { matrix[line * line_stride + i * stride] /= sum + eps; }
  }
}

fn softmax_rows(row: u32) {
  for (var first = 0u; first < STREAMS * STREAMS; first += STREAMS) {
    var greatest = NO_SCORE;
    for (var i = first; i < first + STREAMS; i++) { greatest = max(greatest, logit(row, 2u, i)); }
    for (var i = first; i < first + STREAMS; i++) { matrix[i] = exp(logit(row, 2u, i) - greatest); }
  }
  normalize_lines(STREAMS, 1u, 0.0);
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  if thread_index(t) > 0u { return; }
  let row = t.workgroup_id.x;
  let start = weights_at(row);
  for (var i = 0u; i < STREAMS; i++) { weights[start + i] = sigmoid(logit(row, 0u, i)) + args.eps; }
  if !MIXES { return; }
  for (var i = 0u; i < STREAMS; i++) { weights[start + STREAMS + i] = 2.0 * sigmoid(logit(row, 1u, i)); }

  softmax_rows(row);
  for (var i = 0u; i < STREAMS * STREAMS; i++) { matrix[i] += args.eps; }
  for (var iteration = 0u; iteration < args.iterations; iteration++) {
    if iteration > 0u { normalize_lines(STREAMS, 1u, args.eps); }
    normalize_lines(1u, STREAMS, args.eps);
  }
  for (var i = 0u; i < STREAMS * STREAMS; i++) { weights[start + 2u * STREAMS + i] = matrix[i]; }
}
