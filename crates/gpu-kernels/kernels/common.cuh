// Types and helpers for every kernel, on any vendor's GPU.
//
// Here a warp is always 32 neighbouring threads. That is a whole wave on AMD's RDNA and half of one on its
// CDNA, so no kernel depends on the width of a wave.
//
// The compilers are told never to contract a multiplication and an addition. A fused multiply-add is written
// as `fmaf`, so two kernels that share a function give bit-identical results.
#ifndef COMMON_CUH
#define COMMON_CUH

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;

// The backend's header. It defines KERNEL, DEVICE, DYNAMIC_SHARED, shuffle_xor, select_bytes,
// f16_bits_to_f32, f32_to_bf16_bits, await_inputs and start_next_kernel.
#include "vendor.cuh"

// A struct that the host fills in is declared in Rust with `kernel_struct!`, and its fields are documented
// there. HOST_STRUCT declares it for a kernel. One that needs methods or template parameters has HOST_FIELDS
// in its body instead. The structs of the shared headers are in src/structs.rs.
#define HOST_FIELDS(name) FIELDS_OF_##name
#define HOST_STRUCT(name)  \
    struct name {          \
        HOST_FIELDS(name); \
    }

// NVRTC has no `offsetof`, but its front end has this equivalent.
#ifdef __CUDACC_RTC__
#define OFFSET_OF(type, field) __INTADDR__(&((type*)0)->field)
#else
#define OFFSET_OF(type, field) __builtin_offsetof(type, field)
#endif

// HOST_FIELDS makes this assertion for each field.
#define CHECK_FIELD(type, field, offset, size) \
    static_assert(OFFSET_OF(type, field) == offset && sizeof(field) == size, "misplaced field: " #field)

constexpr int WARP_SIZE = HOST_WARP_SIZE;
// This is below any real score. It is finite, so that the difference of two scores is never NaN.
constexpr float NO_SCORE = -1e30f;

// HIP evaluates a constant outside any function as host code.
__host__ DEVICE constexpr int ceil_div(int a, int b) {
    return (a + b - 1) / b;
}
DEVICE int lane_id() {
    return threadIdx.x % WARP_SIZE;
}
DEVICE int warp_id() {
    return threadIdx.x / WARP_SIZE;
}

// Number formats. Arithmetic is always in f32: `widen` reads a stored value, and `assign` stores one.
//
// Below, s is the sign, e the exponent and m the mantissa. A small float's bits, placed in an f16 as shown,
// differ from its value only by the two exponent biases, subnormals included.
//
//   f16    s e e e e e m m m m m m m m m m    bias 15
//   e4m3   s 0 e e e e m m m 0 0 0 0 0 0 0    bias 7
//   e2m1   s 0 0 0 e e m 0 0 0 0 0 0 0 0 0    bias 1
//
// FP8 Formats for Deep Learning: https://arxiv.org/abs/2209.05433
// Microscaling Data Formats for Deep Learning: https://arxiv.org/abs/2310.10537

struct bf16 {
    u16 bits;
};
struct f16 {
    u16 bits;
};
struct e8m0 {
    u8 bits;
};
struct e4m3 {
    u8 bits;
};

template <int EXPONENT_BITS, int MANTISSA_BITS>
DEVICE float small_float_value(u32 code) {
    constexpr int F16_SIGN_BIT = 15, F16_MANTISSA_BITS = 10, F16_BIAS = 15;
    constexpr int SIGN_BIT = EXPONENT_BITS + MANTISSA_BITS, OWN_BIAS = (1 << (EXPONENT_BITS - 1)) - 1;
    const u32 sign = code & (1 << SIGN_BIT), magnitude = code & ((1 << SIGN_BIT) - 1);
    const u32 bits = (sign << (F16_SIGN_BIT - SIGN_BIT)) | (magnitude << (F16_MANTISSA_BITS - MANTISSA_BITS));
    return f16_bits_to_f32(bits) * float(1 << (F16_BIAS - OWN_BIAS));
}

DEVICE float e2m1_value(u32 code) {
    return small_float_value<2, 1>(code);
}

DEVICE float widen(float x) {
    return x;
}
DEVICE float widen(i8 x) {
    return x;
}
DEVICE float widen(f16 x) {
    return f16_bits_to_f32(x.bits);
}
DEVICE float widen(e4m3 x) {
    return small_float_value<4, 3>(x.bits);
}

// A bf16 is the high half of an f32.
DEVICE float widen(bf16 x) {
    return __uint_as_float(u32(x.bits) << 16);
}

// An e8m0 is the exponent of an f32. Its zero means 2^-127, which in an f32 is subnormal.
DEVICE float widen(e8m0 x) {
    constexpr int MANTISSA_BITS = 23;
    constexpr u32 SMALLEST = 1u << (MANTISSA_BITS - 1);
    return __uint_as_float(max(u32(x.bits) << MANTISSA_BITS, SMALLEST));
}

DEVICE void assign(float& to, float x) {
    to = x;
}
DEVICE void assign(bf16& to, float x) {
    to.bits = f32_to_bf16_bits(x);
}

// Floats near 1.5 * 2^23 are one apart, so the sum rounds `x` to an integer and holds that in its low bits.
DEVICE void assign(i8& to, float x) {
    constexpr float ROUNDER = 1.5f * (1 << 23);
    to = __float_as_uint(x + ROUNDER);
}

// What `x` becomes by being stored as a T.
template <class T>
DEVICE float rounded(float x) {
    T stored;
    assign(stored, x);
    return widen(stored);
}

// An integer that sorts as the float does. Adding zero makes -0 into +0, so that the two are equal.
DEVICE u32 sort_key(float x) {
    constexpr u32 SIGN = 0x80000000u;
    const u32 bits = __float_as_uint(x + 0.0f);
    return bits & SIGN ? ~bits : bits | SIGN;
}

// The inverse of `sort_key`.
DEVICE float sorted_value(u32 key) {
    constexpr u32 SIGN = 0x80000000u;
    return __uint_as_float(key & SIGN ? key ^ SIGN : ~key);
}

// Memory.

// N neighbouring elements, aligned so that they move in one access, or 16 bytes at a time.
template <class T, int N>
struct alignas(sizeof(T) * N > 16 ? 16 : sizeof(T) * N) Pack {
    T at[N];
};

// A value in scratch memory, where `x[row][column]` is an element.
template <class T>
struct Rows {
    HOST_FIELDS(Rows);

    DEVICE T* operator[](int row) const {
        return data + (u64)row * stride;
    }
};

// Cooperation between threads.

// A kernel may start while the one before it is still running. Every kernel must call this before it reads
// anything that this step computes, and before it writes anything. Weights, the step table and the state
// that earlier steps left may be read before that. A warp must call it as one.
DEVICE void await_previous_kernel() {
    start_next_kernel();
    await_inputs();
}

// Offers an element of a result to the next kernel. Only a linker that merges the two has a use for it, and
// that has its own definition.
#ifndef IN_MEGAKERNEL
template <class T>
DEVICE void forward_result(const T& stored_at, T value) {}
#endif

template <class T>
DEVICE void store_and_forward(T& to, float x) {
    T value;
    assign(value, x);
    forward_result(to, value);
    to = value;
}

// Every one of N neighbouring lanes gets the same sum.
template <int N = WARP_SIZE>
DEVICE float warp_reduce_sum(float x) {
#pragma unroll
    for (int step = N / 2; step > 0; step /= 2) {
        x += shuffle_xor(x, step);
    }
    return x;
}

// Every one of N neighbouring lanes gets the same maximum.
template <int N = WARP_SIZE>
DEVICE float warp_reduce_max(float x) {
#pragma unroll
    for (int step = N / 2; step > 0; step /= 2) {
        x = fmaxf(x, shuffle_xor(x, step));
    }
    return x;
}

// The same for a whole warp's integers.
DEVICE u32 warp_reduce_max(u32 x) {
#ifdef VENDOR_WARP_MAX
    return VENDOR_WARP_MAX(x);
#else
#pragma unroll
    for (int step = WARP_SIZE / 2; step > 0; step /= 2) {
        x = max(x, shuffle_xor(x, step));
    }
    return x;
#endif
}

// Every thread of the block gets the same sum.
DEVICE float block_reduce_sum(float x) {
    __shared__ float warp_sums[WARP_SIZE];
    x = warp_reduce_sum(x);
    // Other warps may still be reading the sums of an earlier call.
    __syncthreads();
    if (lane_id() == 0) warp_sums[warp_id()] = x;
    __syncthreads();
    return warp_reduce_sum(lane_id() < blockDim.x / WARP_SIZE ? warp_sums[lane_id()] : 0.0f);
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

// Arithmetic that several kernels share.

#ifndef VENDOR_SIGMOID
DEVICE float sigmoid(float x) {
    return 1.0f / (1.0f + expf(-x));
}
#endif

DEVICE float softplus(float x) {
    // Above this the result rounds to `x`, and further on the exponential would overflow.
    constexpr float LINEAR_FROM = 20.0f;
    return x > LINEAR_FROM ? x : log1pf(expf(x));
}

HOST_STRUCT(Norm);

// What an RMS norm multiplies `count` elements by, given the sum of their squares.
DEVICE float inverse_rms(float squares, int count, float eps) {
    return 1.0f / sqrtf(squares / count + eps);
}

#endif
