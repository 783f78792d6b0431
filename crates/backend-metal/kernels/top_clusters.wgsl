// Keeps the logits of the tokens in the best clusters. `tokens` has those of each cluster in turn. The grid is
// (rows, clusters).

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row = t.workgroup_id.x;
  let cluster = t.workgroup_id.y;
  let own_score = scores[scores_at(row) + cluster];
  var better = 0.0;
  for (var other = thread_index(t); other < args.scores_width; other += THREADS) {
    let score = scores[scores_at(row) + other];
    better += f32(score > own_score || (score == own_score && other < cluster));
  }
  let is_listed = workgroup_sum(t, better) < f32(args.top_k);

  let cluster_tokens = args.y_width / args.scores_width;
  for (var i = thread_index(t); i < cluster_tokens; i += THREADS) {
    let token = u32(tokens[cluster * cluster_tokens + i]);
    y[y_at(row) + token] = select(args.unlisted, logits[logits_at(row) + token], is_listed);
  }
}
