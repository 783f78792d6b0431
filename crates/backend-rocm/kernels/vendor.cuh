// What the shared kernels need from AMD's compiler. hipRTC declares the rest of the language by itself.
#pragma once

// Takes the most threads a block has.
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define DEVICE __device__ __forceinline__
#define DYNAMIC_SHARED(name) extern __shared__ __attribute__((aligned(16))) u8 name[]

#ifdef __GFX9__
constexpr int WAVE = 64;
#else
constexpr int WAVE = 32;
#endif

DEVICE int wave_lane() { return threadIdx.x % WAVE; }

template <class T> DEVICE T shuffle_xor(T x, int lanes) {
  return __builtin_bit_cast(T, __builtin_amdgcn_ds_bpermute(4 * (wave_lane() ^ lanes), __builtin_bit_cast(int, x)));
}

DEVICE float f16_bits_to_f32(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

// To the nearest even. The carry could turn a NaN into an infinity or a zero, so that is kept apart.
DEVICE u16 f32_to_bf16_bits(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Left to itself, the compiler saves registers by waiting for each load before it starts the next.
DEVICE void start_loads() { __builtin_amdgcn_sched_barrier(0); }

// A stream's kernels never overlap here.
DEVICE void await_inputs() {}
DEVICE void start_next_kernel() {}
