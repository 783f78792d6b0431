// What the shared kernels need from AMD's compiler. hipRTC declares the rest of the language by itself.
#pragma once

// Takes the most threads that a block may have.
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define DEVICE __device__ __forceinline__
#define DYNAMIC_SHARED(name) extern __shared__ __attribute__((aligned(16))) u8 name[]

// A wave is the lanes that the hardware runs together. The shared kernels' warp is always 32 lanes, so on
// gfx9 it is half a wave.
#ifdef __GFX9__
constexpr int WAVE_SIZE = 64;
#else
constexpr int WAVE_SIZE = 32;
#endif

DEVICE int wave_id() {
    return threadIdx.x / WAVE_SIZE;
}

DEVICE int wave_lane() {
    return threadIdx.x % WAVE_SIZE;
}

template <class T>
DEVICE T shuffle_xor(T x, int lane_mask) {
    // The instruction names the source lane by the byte address of its word.
    const int address = int(sizeof(int)) * (wave_lane() ^ lane_mask);
    return __builtin_bit_cast(T, __builtin_amdgcn_ds_bpermute(address, __builtin_bit_cast(int, x)));
}

// Each of the selector's low four nibbles, which are below eight, chooses a byte of `high:low`.
DEVICE u32 select_bytes(u32 low, u32 high, u32 selector) {
    // The instruction takes a byte for each choice.
    const u32 halves = (selector & 0xff) | (selector & 0xff00) << 8;
    return __builtin_amdgcn_perm(high, low, (halves | halves << 4) & 0x07070707);
}

DEVICE float f16_bits_to_f32(u16 bits) {
    return __builtin_bit_cast(_Float16, bits);
}

// Rounds to the nearest, and a tie to even.
DEVICE u16 f32_to_bf16_bits(float x) {
    constexpr int DROPPED_BITS = 16;
    constexpr u32 JUST_UNDER_HALF = 0x7fff;
    constexpr u32 QUIET_NAN = 0x7fff;
    const u32 bits = __float_as_uint(x);
    const u32 is_odd = (bits >> DROPPED_BITS) & 1;
    // The carry could turn a NaN into an infinity or a zero.
    return x != x ? QUIET_NAN : (bits + JUST_UNDER_HALF + is_odd) >> DROPPED_BITS;
}

// No instruction moves across this, so all the loads before it are in flight together. Left to itself, the
// compiler saves registers by waiting for each load before it starts the next.
DEVICE void sched_barrier() {
    __builtin_amdgcn_sched_barrier(0);
}

// A stream's kernels never overlap here, so there is nothing to wait for or to release.
DEVICE void await_inputs() {}
DEVICE void start_next_kernel() {}
