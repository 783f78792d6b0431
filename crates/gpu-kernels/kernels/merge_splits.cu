// Joins the splits of attention.cu. A block takes one head of one row.
//
// Defines: those of splits.cuh; Y, the result's type.
#include "splits.cuh"

KERNEL(128) merge_splits(const Row* rows, const u32* listed, Splits splits, int window, Scoring scoring, Rows<Y> y) {
  await_previous_kernel();
  const int r = listed ? listed[blockIdx.x] : blockIdx.x, head = blockIdx.y;
  const int used = splits.used(min(window, rows[r].position + 1));
  for (int i = threadIdx.x; i < VALUE_DIM; i += blockDim.x) {
    const Merged whole = merge(splits.of(blockIdx.x, head, gridDim.y), used, i, scoring.sink(head));
    assign(y[r][head * VALUE_DIM + i], whole.sum / whole.total);
  }
}
