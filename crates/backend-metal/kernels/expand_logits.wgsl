// Puts each logit of a smaller vocabulary at its token's place. `sources` has the index of each token's logit, or -1.
// The grid is (rows, groups of tokens).

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row = t.workgroup_id.x;
  let token = t.workgroup_id.y * THREADS + thread_index(t);
  if token >= args.y_width { return; }
  var logit = args.unlisted;
  if sources[token] >= 0.0 { logit = logits[logits_at(row) + u32(sources[token])]; }
  y[y_at(row) + token] = logit;
}
