// Names for the PTX instructions that the tuned kernels use.
#pragma once
#include "common.cuh"

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The same pointer into shared memory, kept in a register. Left alone, the compiler works it out again on every
// lap of a loop, from a special register that is slow to read.
template <class T> DEVICE T* pinned(T* pointer) {
  return (T*)__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(pointer), 0));
}

// The warp's number, in a way that tells the compiler that all its lanes agree. Branches on it then keep
// their counters and addresses in the warp's scalar registers.
DEVICE int uniform_warp_id() { return __shfl_sync(~0u, warp_id(), 0); }

// Two bf16 values in a word, the first in its low half.
DEVICE u32 to_pair(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE u32 pair_fma(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// `x & mask | bits` in one instruction, which the compiler doesn't form when both are constants.
DEVICE u32 and_or(u32 x, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// sums (16 x 8) += a (16 x 16) * b (16 x 8). A lane's sums are rows lane/4 and 8 + lane/4, each at columns
// 2 * (lane % 4) and the next.
DEVICE void mma(float* sums, const u32* a, const u32* b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Four 8 x 8 matrices from shared memory. Lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void load_matrices(u32* to, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}

DEVICE void load_transposed_matrices(u32* to, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}

// Starts copying 16 bytes to shared memory. If they don't exist, nothing is read and zeros are written.
DEVICE void copy_16(void* to, const void* from, bool exists = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

DEVICE void copy_4(void* to, const void* from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :: "r"(shared_address(to)), "l"(from), "r"(exists ? 4 : 0) : "memory");
}

DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's latest groups of copies are unfinished.
template <int PENDING> DEVICE void await_copy_groups() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }

// A barrier for the block's first threads, a multiple of 64. Each count has a barrier of its own.
DEVICE void sync_first(int threads) { asm volatile("bar.sync %0, %1;" :: "r"(threads / 64), "r"(threads) : "memory"); }
