// A router whose table, `experts`, gives each token's experts, so that the logits only decide their weights. A
// workgroup takes one row.

fn expert_of(row: u32, slot: u32) -> u32 {
  return u32(experts[token_of(row) * args.expert_ids_width + slot]);
}

fn score(row: u32, slot: u32) -> f32 {
  return sqrt(softplus(logits[logits_at(row) + expert_of(row, slot)]));
}

@compute @workgroup_size(THREADS)
fn main(t: Thread) {
  let row = t.workgroup_id.x;
  let top_k = args.expert_ids_width;
  for (var slot = thread_index(t); slot < top_k; slot += THREADS) {
    var total = 0.0;
    for (var other = 0u; other < top_k; other++) { total += score(row, other); }
    expert_ids[expert_ids_at(row) + slot] = expert_of(row, slot);
    expert_weights[expert_weights_at(row) + slot] = score(row, slot) / (total + args.epsilon) * args.scale;
  }
}
