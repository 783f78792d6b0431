// What every matrix product shares: which matrix meets which input, and what happens to each sum.
//
// Defines: those of tile.cuh; STACK; Y and R, the types of the result and the residual; the stages RESCALE,
// BIAS, GATE, RESIDUAL and NEXT_GAIN; ALIGNED, when a matrix is whole tiles high and the residual is aligned.
#ifndef MATMUL_CUH
#define MATMUL_CUH
#include "gate.cuh"
#include "tile.cuh"

enum Stack { ONE_MATRIX, PER_HEAD, PER_EXPERT };

// With a stack of matrices, a row has several slots. Each pair of a row and a slot is an item.
struct Slots {
  HOST_FIELDS(Slots);

  DEVICE int row(int item) const { return STACK == ONE_MATRIX ? item : item / count; }
  DEVICE int slot(int item) const { return STACK == ONE_MATRIX ? 0 : item % count; }
  DEVICE int matrix(int item) const { return STACK == PER_EXPERT ? ids[row(item)][slot(item)] : slot(item); }
  template <class T> DEVICE const T* input(Rows<T> x, int item) const { return x[row(item)] + slot(item) * x_step; }
};

// Where some neighbouring sums belong.
struct Place {
  int row, slot, matrix;
  int feature;  // the matrix row of the first
  bool exists;
};

// The stages after the sum, in their order.
//
// A norm between two products is split in two. NEXT_GAIN also stores the result times the norm's gain, with
// each tile's sum of squares. The next product reads the former, and RESCALE applies the rest to its sums.
struct Epilogue {
  HOST_FIELDS(Epilogue);

  // What RESCALE multiplies a row by. A whole warp calls this.
  DEVICE float rescale(int row) const {
    float sum = 0;
#pragma unroll 8
    for (int i = lane_id(); i < squares.width; i += WARP_SIZE) sum += squares[row][i];
    return inverse_rms(warp_reduce_sum(sum), squares.width * TILE_ROWS, eps);
  }
};

// Finishes N neighbouring sums. The 16 / N lanes that hold a tile's sums are neighbours, and call together.
// Loading is apart from storing, so that a kernel can load before it has the sums.
template <int N> struct OutputFragment {
  Place place;
  float bias[N], residual[N], gain[N];

  DEVICE void load(const Epilogue& epilogue, Place at) {
    place = at;
    place.exists &= at.feature < epilogue.features;
    const int count = epilogue.features - at.feature;
    if (BIAS) read(epilogue.bias + at.matrix * epilogue.features + at.feature, count, bias);
    if (RESIDUAL) read(epilogue.residual[at.row] + column(), GATE == UNGATED ? count : holds_gates() * N, residual);
    if (NEXT_GAIN) read(epilogue.next_gain + at.feature, count, gain);
  }

  DEVICE void store(const Epilogue& epilogue, float (&sums)[N], float rescale) const {
    float squares = 0, gained[N];
#pragma unroll
    for (int i = 0; i < N; i++) {
      if (RESCALE) sums[i] *= rescale;
      if (BIAS) sums[i] += bias[i];
      if (GATE != UNGATED) sums[i] = gated<GATE>(sums[i], shuffle_xor(sums[i], 8 / N), epilogue.alpha, epilogue.limit);
      if (RESIDUAL) sums[i] = fmaf(epilogue.factor, sums[i], residual[i]);
      if (NEXT_GAIN) gained[i] = sums[i] * gain[i], squares = fmaf(sums[i], sums[i], squares);
    }
    if (NEXT_GAIN) squares = warp_reduce_sum<TILE_ROWS / N>(squares);
    if (!place.exists || (GATE != UNGATED && !holds_gates())) return;
    const int width = GATE == UNGATED ? epilogue.features : epilogue.features / 2;
    write(epilogue.y[place.row] + place.slot * width + column(), width - column(), sums);
    if (!NEXT_GAIN) return;
    write(epilogue.gained[place.row] + place.feature, N, gained);
    if (place.feature % TILE_ROWS == 0) epilogue.next_squares[place.row][place.feature / TILE_ROWS] = squares;
  }

 private:
  // A gated tile's upper rows are gates, and its lower rows what they multiply.
  DEVICE bool holds_gates() const { return place.feature % TILE_ROWS < 8; }
  DEVICE int column() const { return GATE == UNGATED ? place.feature : place.feature / TILE_ROWS * 8 + place.feature % 8; }

  template <class T> DEVICE void read(const T* from, int count, float (&to)[N]) const {
    Pack<T, N> pack = {};
    if (ALIGNED && place.exists && count > 0) pack = *(const Pack<T, N>*)from;
#pragma unroll
    for (int i = 0; i < N; i++) to[i] = !ALIGNED && place.exists && i < count ? widen(from[i]) : widen(pack.at[i]);
  }

  template <class T> DEVICE static void write(T* to, int count, const float (&from)[N]) {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; i++) {
      assign(pack.at[i], from[i]);
      if (!ALIGNED && i < count) to[i] = pack.at[i];
    }
    if (ALIGNED) *(Pack<T, N>*)to = pack;
  }
};
#endif
