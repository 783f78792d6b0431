// What the portable kernels need from NVIDIA's compiler.
//
// Unlike every other header, this one is read only once in the megakernel, outside the phases' namespaces.
//
// Defines: HOPPER, where kernels may use sm_90a's instructions; IN_MEGAKERNEL.
#pragma once

// Takes the most threads that a block has, and then optionally how many blocks must fit an SM.
#define GLOBAL_KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#ifdef IN_MEGAKERNEL
#define KERNEL(...) DEVICE void
#else
#define KERNEL GLOBAL_KERNEL
#endif

#define DEVICE __device__ __forceinline__

// TMA copies to addresses that are less aligned than this lose a third of their speed.
#define DYNAMIC_SHARED(name) extern __shared__ __align__(128) u8 name[]

template <class T>
DEVICE T shuffle_xor(T x, int lanes) {
    return __shfl_xor_sync(~0u, x, lanes);
}

// Each of the selector's low four nibbles, which are below eight, chooses a byte of `high:low`. Unlike
// `__byte_perm`, this spends no instruction on masking them.
DEVICE u32 select_bytes(u32 low, u32 high, u32 selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
}

#define VENDOR_WARP_MAX(x) __reduce_max_sync(~0u, x)

// This is within a few units in the last place, and takes subnormals for zero. A full division, or care for
// those, would double the time of a gated epilogue.
DEVICE float sigmoid(float x) {
    constexpr float MINUS_LOG2_E = -1.44269504f;
    float y = x * MINUS_LOG2_E;
    asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
    return y;
}
#define VENDOR_SIGMOID

// Formula 7.1.26 of Abramowitz and Stegun, which is within 1e-7. It is shorter than `erff`, and an encoder's
// GEMMs are so shallow that their GELU is much of their work.
DEVICE float normal_cdf(float x) {
    constexpr float SQRT_HALF = 0.70710678f, LOG2_E = 1.44269504f;
    float t = fmaf(fabsf(x), 0.3275911f * SQRT_HALF, 1.0f), density = x * x * (-0.5f * LOG2_E);
    asm("rcp.approx.ftz.f32 %0, %0; ex2.approx.ftz.f32 %1, %1;" : "+f"(t), "+f"(density));
    constexpr float COEFFICIENTS[] = {1.0614054f, -1.4531521f, 1.4214138f, -0.28449672f, 0.2548296f};
    float series = 0.5f * COEFFICIENTS[0];
#pragma unroll
    for (int i = 1; i < 5; i++) {
        series = fmaf(series, t, 0.5f * COEFFICIENTS[i]);
    }
    const float tail = series * t * density;
    return x < 0 ? tail : 1.0f - tail;
}
#define VENDOR_NORMAL_CDF

DEVICE float f16_bits_to_f32(u16 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

DEVICE u16 f32_to_bf16_bits(float x) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

// With programmatic dependent launch, a kernel may start while the one before it still runs. Until this
// returns, it may read only what no kernel of this step writes, and may write nothing. At least one block of
// every kernel must call it.
DEVICE void await_inputs() {
#if HOPPER
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, once every block of this one has said so or ended.
DEVICE void start_next_kernel() {
#if HOPPER
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
