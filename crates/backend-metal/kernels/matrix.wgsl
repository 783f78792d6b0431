// Reads a weight matrix of any format.
//
// A row is its codes, its scales and its biases, as the checkpoint has them. Rows stand in bands of 16, and a band
// holds the first word of each row, then the second, and so on. So one wide load gives the same word of four rows,
// a quad, and neighbouring lanes read neighbouring memory.
//
// Constants: CODE and SCALE, from the lists below; BITS and SCALE_BITS; GROUP; OCTET_WORDS.

const F32 = 0u;
const F16 = 1u;
const BF16 = 2u;
const E2M1 = 3u;
const E4M3 = 4u;
const E8M0 = 5u;
const AFFINE = 6u;

const BAND = 16u;
const QUANTIZED = CODE >= E2M1;

// Rows `4 * index` to `4 * index + 3` of a band.
struct Quad { band: u32, index: u32 }

fn word(quad: Quad, i: u32) -> vec4u { return weights_load(quad.band, 4u * i + quad.index); }

// The codes of eight neighbouring columns, starting at bit zero.
alias Octet = array<vec4u, OCTET_WORDS>;

fn load_octet(quad: Quad, octet: u32) -> Octet {
  var words: Octet;
  let first = octet * BITS / 4u;
  if BITS % 4u == 0u {
    for (var i = 0u; i < OCTET_WORDS; i++) {  // unroll
      words[i] = word(quad, first + i);
    }
  } else {
    let shift = vec4u(octet * BITS % 4u * 8u);
    let high = word(quad, first + 1u);
    words[OCTET_WORDS - 1u] = high >> shift;
    words[0] = (word(quad, first) >> shift) | ((high << vec4u(1u)) << (31u - shift));
  }
  return words;
}

// A float of `bits` bits, `fraction` of them after the point, with no infinities.
fn small_float(code: vec4u, bits: u32, fraction: u32, bias: u32) -> vec4f {
  let sign_bit = 1u << (bits - 1u);
  let normal = bitcast<vec4f>(((code & vec4u(sign_bit - 1u)) << vec4u(23u - fraction)) + ((127u - bias) << 23u));
  // The second is the smaller just where the code is subnormal.
  let magnitude = min(normal, 2.0 * normal - bitcast<f32>((128u - bias) << 23u));
  return bitcast<vec4f>(bitcast<vec4u>(magnitude) | ((code & vec4u(sign_bit)) << vec4u(32u - bits)));
}

// The float of type `kind` that starts at bit `shift`.
fn float_at(kind: u32, words: vec4u, shift: u32) -> vec4f {
  let code = words >> vec4u(shift);
  if kind == F32 { return bitcast<vec4f>(words); }
  if kind == BF16 { return bitcast<vec4f>(code << vec4u(16u)); }
  if kind == E2M1 { return small_float(code, 4u, 1u, 1u); }
  if kind == E4M3 { return small_float(code, 8u, 3u, 7u); }
  if kind == E8M0 { return bitcast<vec4f>((code & vec4u(0xffu)) << vec4u(23u)); }
  return vec4f(unpack2x16float(code.x).x, unpack2x16float(code.y).x, unpack2x16float(code.z).x, unpack2x16float(code.w).x);
}

// One column of an octet, before scale and bias.
fn code_value(octet: Octet, col: u32) -> vec4f {
  var words = octet[col * BITS / 32u];
  var shift = col * BITS % 32u;
  if CODE != AFFINE { return float_at(CODE, words, shift); }
  if shift + BITS > 32u {
    words = (words >> vec4u(shift)) | (octet[OCTET_WORDS - 1u] << vec4u((32u - shift) % 32u));
    shift = 0u;
  } else if shift + BITS > 23u {
    words >>= vec4u(16u);
    shift -= 16u;
  }
  // Under the right exponent a code counts in ones where it stands, which is cheaper than a conversion.
  let exponent = vec4u((150u - shift) << 23u);
  return bitcast<vec4f>((words & vec4u((NONE >> (32u - BITS)) << shift)) | exponent) - bitcast<vec4f>(exponent);
}

struct Scaling { scale: vec4f, bias: vec4f }
// The words that hold it, among those of neighbouring groups.
struct PackedScaling { scale: vec4u, bias: vec4u }

fn load_scaling(quad: Quad, col: u32) -> PackedScaling {
  var words: PackedScaling;
  let i = col / GROUP * SCALE_BITS / 32u;
  if QUANTIZED { words.scale = word(quad, args.scales + i); }
  if CODE == AFFINE { words.bias = word(quad, args.biases + i); }
  return words;
}

fn unpack_scaling(words: PackedScaling, col: u32) -> Scaling {
  var scaling = Scaling(vec4f(1.0), vec4f(0.0));
  let shift = col / GROUP * SCALE_BITS % 32u;
  if QUANTIZED { scaling.scale = float_at(SCALE, words.scale, shift); }
  if CODE == AFFINE { scaling.bias = float_at(SCALE, words.bias, shift); }
  return scaling;
}

// Eight columns of a quad, as the values that the checkpoint means.
fn decode(quad: Quad, octet: u32) -> array<vec4f, 8> {
  let codes = load_octet(quad, octet);
  let scaling = unpack_scaling(load_scaling(quad, 8u * octet), 8u * octet);
  var values: array<vec4f, 8>;
  for (var col = 0u; col < 8u; col++) {  // unroll
    values[col] = code_value(codes, col);
    if QUANTIZED { values[col] = fma(values[col], scaling.scale, scaling.bias); }
  }
  return values;
}
