// The Gumbel noise of `celer_core::Sampling`, with the 64-bit arithmetic that it needs and that not every GPU has.

struct U64 { high: u32, low: u32 }

fn add_u64(a: U64, b: U64) -> U64 {
  let low = a.low + b.low;
  return U64(a.high + b.high + u32(low < a.low), low);
}

// The high word of a product, from the products of the words' halves.
fn multiply_high(a: u32, b: u32) -> u32 {
  const HALF_BITS = 16u;
  const LOW_HALF = 0xffffu;
  let lowest = (a & LOW_HALF) * (b & LOW_HALF);
  let first_cross = (a >> HALF_BITS) * (b & LOW_HALF) + (lowest >> HALF_BITS);
  let second_cross = (a & LOW_HALF) * (b >> HALF_BITS) + (first_cross & LOW_HALF);
  return (a >> HALF_BITS) * (b >> HALF_BITS) + (first_cross >> HALF_BITS) + (second_cross >> HALF_BITS);
}

fn multiply_u64(a: U64, b: U64) -> U64 {
  return U64(multiply_high(a.low, b.low) + a.high * b.low + a.low * b.high, a.low * b.low);
}

// `z ^ (z >> bits)`, for 1 to 31 bits.
fn xor_shift(z: U64, bits: u32) -> U64 {
  return U64(z.high ^ (z.high >> bits), z.low ^ ((z.low >> bits) | (z.high << (WORD_BITS - bits))));
}

// `-log(fraction)`. Near one, which is where the winners are, the built-in `log` may be off by more than its value.
// There the Taylor series takes over.
fn exponential_variate(fraction: f32) -> f32 {
  const SERIES_LIMIT = 0.05;
  let gap = 1.0 - fraction;
  let series = gap * (1.0 + gap * (1.0 / 2.0 + gap * (1.0 / 3.0 + gap * (1.0 / 4.0 + gap / 5.0))));
  return select(-log(fraction), series, gap < SERIES_LIMIT);
}

// A token's noise depends only on the draw's key and the token's id.
fn gumbel_noise(key: U64, token: u32) -> f32 {
  // The constants and shifts are SplitMix64's: https://prng.di.unimi.it/splitmix64.c
  // Its last step is left out, because that doesn't change the high bits.
  var z = add_u64(key, multiply_u64(U64(0u, token + 1u), U64(0x9e3779b9u, 0x7f4a7c15u)));
  z = multiply_u64(xor_shift(z, 30u), U64(0xbf58476du, 0x1ce4e5b9u));
  z = multiply_u64(xor_shift(z, 27u), U64(0x94d049bbu, 0x133111ebu));
  // With this many bits the fraction is exact, and is never zero or one.
  const UNIFORM_BITS = 23u;
  let fraction = (f32(z.high >> (WORD_BITS - UNIFORM_BITS)) + 0.5) / f32(1u << UNIFORM_BITS);
  return -log(exponential_variate(fraction));
}
