// What moe.hip does after its products, for longer steps, whose products another kernel has stored.
#include "matmul.cuh"

KERNEL(256) weigh_experts(Epilogue epilogue, Rows<float> shares, Rows<float> y) {
  const int row = blockIdx.y, feature = blockIdx.x * blockDim.x + threadIdx.x;
  if (feature >= y.width) return;
  float total = 0;
  for (int slot = 0; slot < shares.width; slot++) {
    total = fmaf(shares[row][slot], widen(epilogue.y[row][slot * y.width + feature]), total);
  }
  y[row][feature] = total;
}
