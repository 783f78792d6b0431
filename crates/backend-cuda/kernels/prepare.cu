// What may have to happen before a tensor-core product can read its inputs.
//
// Defines: those of matmul.cuh; X, the input's type.
#include "job.cuh"

// Sorts the items by matrix and cuts them into jobs of at most `size`; the other jobs up to `most_jobs` are
// empty. The order within a matrix varies from run to run, and changes no result.
KERNEL(1024) sort_items(Slots slots, int matrices, int size, int most_jobs, Jobs jobs) {
  DYNAMIC_SHARED(shared);
  u32* counts = (u32*)shared;
  // The counts are read four at a time, and the last read must not reach what other threads are writing.
  u32* places = counts + ceil_div(matrices, 4) * 4;
  for (int m = threadIdx.x; m < matrices; m += blockDim.x) counts[m] = 0;
  __syncthreads();
  await_previous_kernel();
  for (int item = threadIdx.x; item < jobs.items; item += blockDim.x) atomicAdd(&counts[slots.matrix(item)], 1);
  for (int job = threadIdx.x; job < most_jobs; job += blockDim.x) jobs.list[job] = {};
  __syncthreads();
  for (int m = threadIdx.x; m < matrices; m += blockDim.x) {
    int place = 0, job = 0;
#pragma unroll 8
    for (int before = 0; before < m; before++) place += counts[before], job += ceil_div(counts[before], size);
    places[m] = place;
    for (int done = 0; done < counts[m]; done += size) jobs.list[job++] = {m, place + done, min(size, (int)counts[m] - done)};
  }
  __syncthreads();
  for (int item = threadIdx.x; item < jobs.items; item += blockDim.x) jobs.order[atomicAdd(&places[slots.matrix(item)], 1)] = item;
}

// Gives each item an aligned bf16 row that is padded with zeros to whole tiles, in sorted order if there is one.
KERNEL(128) gather_inputs(Rows<X> x, int cols, Slots slots, const u32* order, Rows<bf16> gathered) {
  typedef Pack<bf16, 8> Piece;
  await_previous_kernel();
  const X* input = slots.input(x, order ? order[blockIdx.x] : blockIdx.x);
  const bool copyable = sizeof(X) == sizeof(bf16) && (u64)input % sizeof(Piece) == 0;
  for (int col = threadIdx.x * 8; col < gathered.width; col += blockDim.x * 8) {
    Piece piece;
    if (copyable && col + 8 <= cols) {
      piece = *(const Piece*)(input + col);
    } else {
#pragma unroll
      for (int i = 0; i < 8; i++) assign(piece.at[i], col + i < cols ? widen(input[col + i]) : 0.0f);
    }
    *(Piece*)(gathered[blockIdx.x] + col) = piece;
  }
}

// The second half of a split norm, once for each row rather than in every block that meets the row.
KERNEL(128) find_rescales(Epilogue epilogue, int rows, float* rescales) {
  await_previous_kernel();
  const int row = blockIdx.x * (blockDim.x / WARP_SIZE) + warp_id();
  if (row < rows) rescales[row] = epilogue.rescale(row);
}
