// Types and helpers for every kernel, on any vendor's GPU.
//
// No wave width is assumed. Threads cooperate in warps of 32 neighbours, which is a whole wave on some GPUs
// and half of one on others. Products and sums are never contracted: a fused multiply-add is written as
// `fmaf`, so two kernels that share a function give the same bytes.
#ifndef COMMON_CUH
#define COMMON_CUH

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;

// The backend's header. It defines KERNEL, DEVICE, DYNAMIC_SHARED, shuffle_xor, f16_bits_to_f32,
// f32_to_bf16_bits, await_inputs and start_next_kernel.
#include "vendor.cuh"

// A struct that the host fills in is declared in Rust, with `kernel_struct!`, and its fields are documented there.
// HOST_STRUCT declares it here. A struct that needs methods or template parameters has HOST_FIELDS in its body.
#define HOST_FIELDS(name) FIELDS_OF_##name
#define HOST_STRUCT(name) struct name { HOST_FIELDS(name); }

// The generated fields come with one of these each. NVRTC has no offsetof, but its front end has this equivalent.
#ifdef __CUDACC_RTC__
#define OFFSET_OF(type, field) __INTADDR__(&((type*)0)->field)
#else
#define OFFSET_OF(type, field) __builtin_offsetof(type, field)
#endif
#define CHECK_FIELD(type, field, offset, size) \
  static_assert(OFFSET_OF(type, field) == offset && sizeof(field) == size, "the host lays out " #field " otherwise")

struct bf16 { u16 bits; };
struct f16 { u16 bits; };
struct e8m0 { u8 bits; };
struct e4m3 { u8 bits; };

constexpr int WARP_SIZE = 32;
// Below any real score, and finite, so that the difference of two is never NaN.
constexpr float NO_SCORE = -1e30f;

// HIP evaluates a constant outside any function as host code.
__host__ DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE int lane_id() { return threadIdx.x % WARP_SIZE; }
DEVICE int warp_id() { return threadIdx.x / WARP_SIZE; }

DEVICE float widen(float x) { return x; }
DEVICE float widen(i8 x) { return x; }
DEVICE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(f16 x) { return f16_bits_to_f32(x.bits); }
DEVICE float widen(e8m0 x) { return __uint_as_float(max(u32(x.bits) << 23, 1u << 22)); }
// A small float's bits, placed in a wider one, are off only by a power of two, subnormals included.
DEVICE float widen(e4m3 x) { return f16_bits_to_f32((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7) * 256.0f; }
DEVICE float e2m1_value(u32 code) { return f16_bits_to_f32((code & 8) << 12 | (code & 7) << 9) * 16384.0f; }

DEVICE void assign(float& to, float x) { to = x; }
DEVICE void assign(bf16& to, float x) { to.bits = f32_to_bf16_bits(x); }
// The sum rounds `x` to an integer, which it holds in its low bits.
DEVICE void assign(i8& to, float x) { to = __float_as_uint(x + float(3 << 22)); }

// What `x` becomes by being stored as a T.
template <class T> DEVICE float rounded(float x) {
  T stored;
  assign(stored, x);
  return widen(stored);
}

// N neighbours, aligned so that they move in one access.
template <class T, int N> struct alignas(sizeof(T) * N > 16 ? 16 : sizeof(T) * N) Pack { T at[N]; };

// A value in scratch memory. Its data is null where an optional one is absent.
template <class T> struct Rows {
  HOST_FIELDS(Rows);
  DEVICE T* operator[](int row) const { return data + (u64)row * stride; }
};

HOST_STRUCT(Norm);

// Where a kernel has nothing to do before its inputs exist.
DEVICE void await_previous_kernel() {
  start_next_kernel();
  await_inputs();
}

// Every one of N neighbouring lanes gets the same sum.
template <int N = WARP_SIZE> DEVICE float warp_reduce_sum(float x) {
#pragma unroll
  for (int step = N / 2; step > 0; step /= 2) x += shuffle_xor(x, step);
  return x;
}

template <int N = WARP_SIZE> DEVICE float warp_reduce_max(float x) {
#pragma unroll
  for (int step = N / 2; step > 0; step /= 2) x = fmaxf(x, shuffle_xor(x, step));
  return x;
}

// Every thread of the block gets the same sum.
DEVICE float block_reduce_sum(float x) {
  __shared__ float of_warp[WARP_SIZE];
  x = warp_reduce_sum(x);
  __syncthreads();
  if (lane_id() == 0) of_warp[warp_id()] = x;
  __syncthreads();
  return warp_reduce_sum(lane_id() < blockDim.x / WARP_SIZE ? of_warp[lane_id()] : 0.0f);
}

// True in the last of `blocks` blocks to get here, which then sees what the others wrote. The counter is
// zero again afterwards.
DEVICE bool last_to_arrive(u32* counter, u32 blocks) {
  __shared__ bool last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(counter, blocks - 1) == blocks - 1;
    __threadfence();
  }
  __syncthreads();
  return last;
}

// An integer that sorts as the float does, with both zeros alike.
DEVICE u32 ordered(float x) {
  const u32 bits = __float_as_uint(x + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

#ifndef VENDOR_SIGMOID
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
#endif
DEVICE float inverse_rms(float squares, int count, float eps) { return 1.0f / sqrtf(squares / count + eps); }
#endif
