// Reads a weight matrix of any format, in the layout that src/matrix.rs packs.
//
// A row is its codes, its scales and its biases, as the checkpoint has them, in 32-bit words:
//
//   0                         args.scales_start   args.biases_start
//   | codes                   | scales            | biases            |
//
// The matrix is cut into panels of 16 rows. A panel holds the first word of each of its rows, then the second, and
// so on. Memory runs left to right, and then down:
//
//             rows 0-3    rows 4-7    rows 8-11   rows 12-15
//           +-----------+-----------+-----------+-----------+
//   word 0  |  vec4u 0  |  vec4u 1  |  vec4u 2  |  vec4u 3  |
//   word 1  |  vec4u 4  |  vec4u 5  |  vec4u 6  |  vec4u 7  |
//   ...     +-----------+-----------+-----------+-----------+
//             row quad 0  row quad 1  row quad 2  row quad 3
//
// So one load gives the same word of four rows, and neighbouring lanes read neighbouring memory. Every vector in this
// file has a component for each row of such a quad.
//
// Constants from the host:
//   CODE_TYPE, CODE_BITS     how a weight is stored
//   SCALE_TYPE, SCALE_BITS   how a scale or a bias is stored
//   GROUP_SIZE               the columns that share a scale and a bias
//   SECTION_SIZE             the columns that share a stored one, which are more if there are multipliers
//   SECTION_SCALE_BITS       the size of that scale, with the multipliers that follow it
//   MULTIPLIER_BITS          zero if there are none; a byte is signed, and with ODD_MULTIPLIERS n stands for 2n + 1
//   INDEX_BITS               the bits of a codebook's code that index each of its tables
//   OCTET_WORDS              the words that the codes of eight columns take, rounded up

// The values of CODE_TYPE and SCALE_TYPE. The small floats are those of https://arxiv.org/abs/2310.10537.
const F32 = 0u;
const F16 = 1u;
const BF16 = 2u;
const E2M1 = 3u;
const E4M3 = 4u;
const E8M0 = 5u;
// An unsigned integer, which stands for `code * scale + bias`.
const AFFINE = 6u;
// An unsigned integer, which stands for its distance from the middle of its range.
const SYMMETRIC = 7u;
// The index of one of the levels with which `lookup` starts.
const NONLINEAR = 8u;
// The same, with an octet's indices stored as one code of the codebook that follows those levels.
const CODEBOOK = 9u;
const LEVELS = 16u;

const IS_QUANTIZED = CODE_TYPE >= E2M1;

const PANEL_ROWS = 16u;
const QUAD_ROWS = 4u;
const PANEL_QUADS = PANEL_ROWS / QUAD_ROWS;
const OCTET_COLS = 8u;
const WORD_BYTES = 4u;
const BYTE_BITS = 8u;
const HALF_WORD_BITS = 16u;

// Rows `4 * index` to `4 * index + 3` of a panel.
struct RowQuad { panel: u32, index: u32 }

fn load_word(quad: RowQuad, word: u32) -> vec4u {
  return weights_load(quad.panel, PANEL_QUADS * word + quad.index);
}

// The codes of eight consecutive columns, with the first at bit zero. They take exactly CODE_BITS bytes.
alias Octet = array<vec4u, OCTET_WORDS>;

// The entries of the codebook's table that starts at `first`, for the low `bits` bits of each code.
fn codebook_entries(first: u32, bits: u32, code: vec4u) -> vec4u {
  let at = LEVELS + 2u * (first + (code & vec4u((1u << bits) - 1u)));
  let low = vec4f(lookup[at.x], lookup[at.y], lookup[at.z], lookup[at.w]);
  let high = vec4f(lookup[at.x + 1u], lookup[at.y + 1u], lookup[at.z + 1u], lookup[at.w + 1u]);
  return vec4u(low) | (vec4u(high) << vec4u(HALF_WORD_BITS));
}

// The 4-bit codes that an octet's code in a codebook stands for.
fn expand_octet(quad: RowQuad, octet: u32) -> vec4u {
  let first_bit = octet * (INDEX_BITS.x + INDEX_BITS.y + INDEX_BITS.z);
  let word = first_bit / WORD_BITS;
  let shift = vec4u(first_bit % WORD_BITS);
  var code = (load_word(quad, word) >> shift) | ((load_word(quad, word + 1u) << vec4u(1u)) << (WORD_BITS - 1u - shift));
  var nibbles = codebook_entries(0u, INDEX_BITS.x, code);
  code >>= vec4u(INDEX_BITS.x);
  nibbles |= codebook_entries(1u << INDEX_BITS.x, INDEX_BITS.y, code);
  if INDEX_BITS.z > 0u {
    nibbles |= codebook_entries((1u << INDEX_BITS.x) + (1u << INDEX_BITS.y), INDEX_BITS.z, code >> vec4u(INDEX_BITS.y));
  }
  return nibbles;
}

fn load_octet(quad: RowQuad, octet: u32) -> Octet {
  var words: Octet;
  let first_byte = octet * CODE_BITS;
  let first_word = first_byte / WORD_BYTES;
  if CODE_TYPE == CODEBOOK {
    words[0] = expand_octet(quad, octet);
  } else if CODE_BITS % WORD_BYTES == 0u {
    for (var i = 0u; i < OCTET_WORDS; i++) {  // unroll
      words[i] = load_word(quad, first_word + i);
    }
  } else {
    // With 2, 3, 5 or 6 bits, an octet may start at any byte, and it lies within two words.
    let shift = vec4u(first_byte % WORD_BYTES * BYTE_BITS);
    let high = load_word(quad, first_word + 1u);
    words[OCTET_WORDS - 1u] = high >> shift;
    // The left shift takes two steps, because it may be by a whole word.
    words[0] = (load_word(quad, first_word) >> shift) | ((high << vec4u(1u)) << (WORD_BITS - 1u - shift));
  }
  return words;
}

// Decodes a float with no infinities from the low `bits` bits of `code`, by moving its fields to where an f32 has them.
fn decode_small_float(code: vec4u, bits: u32, fraction_bits: u32, exponent_bias: u32) -> vec4f {
  let sign_mask = 1u << (bits - 1u);
  let fields = (code & vec4u(sign_mask - 1u)) << vec4u(F32_FRACTION_BITS - fraction_bits);
  let as_normal = bitcast<vec4f>(fields + ((F32_EXPONENT_BIAS - exponent_bias) << F32_FRACTION_BITS));
  let min_normal = bitcast<f32>((F32_EXPONENT_BIAS + 1u - exponent_bias) << F32_FRACTION_BITS);
  // The second reading is the smaller exactly when the code is subnormal.
  let magnitude = min(as_normal, 2.0 * as_normal - min_normal);
  let sign_bit = (code & vec4u(sign_mask)) << vec4u(WORD_BITS - bits);
  return bitcast<vec4f>(bitcast<vec4u>(magnitude) | sign_bit);
}

// Decodes the float that starts at bit `shift` of each word.
fn decode_float(float_type: u32, words: vec4u, shift: u32) -> vec4f {
  const BYTE_MASK = 0xffu;
  let code = words >> vec4u(shift);
  if float_type == F32 { return bitcast<vec4f>(words); }
  if float_type == BF16 { return bitcast<vec4f>(code << vec4u(HALF_WORD_BITS)); }
  if float_type == E2M1 { return decode_small_float(code, /* bits */ 4u, /* fraction */ 1u, /* bias */ 1u); }
  if float_type == E4M3 { return decode_small_float(code, /* bits */ 8u, /* fraction */ 3u, /* bias */ 7u); }
  if float_type == E8M0 { return bitcast<vec4f>((code & vec4u(BYTE_MASK)) << vec4u(F32_FRACTION_BITS)); }
  return vec4f(unpack2x16float(code.x).x, unpack2x16float(code.y).x,
               unpack2x16float(code.z).x, unpack2x16float(code.w).x);
}

// Decodes one column of an octet, without its scale and bias.
fn decode_code(octet: Octet, col: u32) -> vec4f {
  const CODE_MASK = 0xffffffffu >> (WORD_BITS - CODE_BITS);
  var words = octet[col * CODE_BITS / WORD_BITS];
  var shift = col * CODE_BITS % WORD_BITS;
  if CODE_TYPE < AFFINE { return decode_float(CODE_TYPE, words, shift); }
  if CODE_TYPE >= NONLINEAR {
    let level = (words >> vec4u(shift)) % LEVELS;
    return vec4f(lookup[level.x], lookup[level.y], lookup[level.z], lookup[level.w]);
  }

  // Bring the code within the bits of an f32's fraction, if it straddles two words or lies too high in one.
  if shift + CODE_BITS > WORD_BITS {
    words = (words >> vec4u(shift)) | (octet[OCTET_WORDS - 1u] << vec4u((WORD_BITS - shift) % WORD_BITS));
    shift = 0u;
  } else if shift + CODE_BITS > F32_FRACTION_BITS {
    words >>= vec4u(HALF_WORD_BITS);
    shift -= HALF_WORD_BITS;
  }
  // In the float 2^(23 - shift), bit `shift` of the fraction is worth one. So putting the code there and subtracting
  // that power gives its value, which is cheaper than a conversion. See https://arxiv.org/abs/2211.10017.
  let power = vec4u((F32_EXPONENT_BIAS + F32_FRACTION_BITS - shift) << F32_FRACTION_BITS);
  let zero = select(0u, 1u << (CODE_BITS - 1u), CODE_TYPE == SYMMETRIC);
  return bitcast<vec4f>((words & vec4u(CODE_MASK << shift)) | power) - bitcast<vec4f>(power | vec4u(zero << shift));
}

// A group's scale and bias.
struct Scaling { scale: vec4f, bias: vec4f }
// The words that hold one of those and its multiplier, among those of neighbouring groups.
struct PackedField { number: vec4u, multiplier: vec4u }
struct PackedScaling { scale: PackedField, bias: PackedField }

// Where a column's stored number is among its row's, in bits.
fn number_bit(col: u32) -> u32 {
  return col / SECTION_SIZE * SECTION_SCALE_BITS;
}

fn multiplier_bit(col: u32) -> u32 {
  return number_bit(col) + SCALE_BITS + col % SECTION_SIZE / GROUP_SIZE * MULTIPLIER_BITS;
}

fn load_field(quad: RowQuad, start: u32, col: u32) -> PackedField {
  var words: PackedField;
  words.number = load_word(quad, start + number_bit(col) / WORD_BITS);
  if MULTIPLIER_BITS > 0u { words.multiplier = load_word(quad, start + multiplier_bit(col) / WORD_BITS); }
  return words;
}

fn decode_field(words: PackedField, col: u32) -> vec4f {
  let number = decode_float(SCALE_TYPE, words.number, number_bit(col) % WORD_BITS);
  if MULTIPLIER_BITS == 0u { return number; }
  let shift = multiplier_bit(col) % WORD_BITS;
  if MULTIPLIER_BITS == BYTE_BITS { return number * vec4f(extractBits(bitcast<vec4i>(words.multiplier), shift, BYTE_BITS)); }
  let stored = extractBits(words.multiplier, shift, MULTIPLIER_BITS);
  return number * vec4f(select(stored, 2u * stored + 1u, ODD_MULTIPLIERS));
}

fn load_scaling(quad: RowQuad, col: u32) -> PackedScaling {
  var words: PackedScaling;
  if IS_QUANTIZED { words.scale = load_field(quad, args.scales_start, col); }
  if CODE_TYPE == AFFINE { words.bias = load_field(quad, args.biases_start, col); }
  return words;
}

fn decode_scaling(words: PackedScaling, col: u32) -> Scaling {
  var scaling = Scaling(vec4f(1.0), vec4f(0.0));
  if IS_QUANTIZED { scaling.scale = decode_field(words.scale, col); }
  if CODE_TYPE == AFFINE { scaling.bias = decode_field(words.bias, col); }
  return scaling;
}

// The weights of a row quad in eight consecutive columns.
fn dequantize_octet(quad: RowQuad, octet: u32) -> array<vec4f, OCTET_COLS> {
  let first_col = OCTET_COLS * octet;
  let codes = load_octet(quad, octet);
  let scaling = decode_scaling(load_scaling(quad, first_col), first_col);
  var values: array<vec4f, OCTET_COLS>;
  for (var col = 0u; col < OCTET_COLS; col++) {  // unroll
    values[col] = decode_code(codes, col);
    if IS_QUANTIZED { values[col] = fma(values[col], scaling.scale, scaling.bias); }
  }
  return values;
}
