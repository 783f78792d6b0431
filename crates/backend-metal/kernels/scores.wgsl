// What attention kernels share: how a product becomes a score, and how a row's keys are split.
//
// Keys stand in runs of KEYS at fixed positions, and a row deals its runs to SPLITS workgroups in turn. So the order
// of its sums follows from its position alone.
//
// Constants: those of cache.wgsl; KEYS and SPLITS. The provider adds cached_floats.wgsl or cached_int8.wgsl.
#include "cache.wgsl"

fn heads() -> u32 { return args.q_width / KEY_DIM; }

fn score(dot: f32) -> f32 { return capped(dot * args.scale, args.cap); }

fn sink(head: u32) -> f32 {
  if HAS_SINKS { return sinks[head]; }
  return NO_SCORE;
}

fn splits_used(position: u32) -> u32 { return min(SPLITS, position / KEYS - window_start(position) / KEYS + 1u); }

// Where a split leaves its weighted sum of values, then its greatest score and its total weight.
fn partial_at(short_row: u32, head: u32, split: u32) -> u32 {
  return ((short_row * heads() + head) * SPLITS + split) * (VALUE_DIM + 2u);
}
