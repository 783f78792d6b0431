// The part of the HIP language that celer's kernels use, for the host's compiler. It includes no system
// header, which keeps each compile short.
#include "module.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
// So shared memory is all of a module's zero-initialised data, which the runtime fills with NaN for each
// block.
#define __shared__ static

extern "C" {
extern char __bss_start[], _end[];
__attribute__((visibility("default"))) stand_in::Context context = {__bss_start, _end};
}

#define threadIdx context.thread
#define blockIdx context.block_index
#define blockDim context.block_size
#define gridDim context.grid_size

#define ceil __builtin_ceil
#define erff __builtin_erff
#define exp2f __builtin_exp2f
#define expf __builtin_expf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define log1pf __builtin_log1pf
#define logf __builtin_logf
#define sincosf __builtin_sincosf
#define sqrtf __builtin_sqrtf
#define tanhf __builtin_tanhf

template <class T>
T min(T a, T b) {
    return b < a ? b : a;
}

template <class T>
T max(T a, T b) {
    return a < b ? b : a;
}

inline float __uint_as_float(unsigned x) {
    return __builtin_bit_cast(float, x);
}

inline unsigned __float_as_uint(float x) {
    return __builtin_bit_cast(unsigned, x);
}

// One thread runs at a time, so a plain update is atomic.
template <class T>
T atomicExch(T* at, T x) {
    const T old = *at;
    *at = x;
    return old;
}

template <class T, class U>
T atomicAdd(T* at, U x) {
    return atomicExch(at, T(*at + x));
}

template <class T>
T atomicMax(T* at, T x) {
    return atomicExch(at, max(*at, x));
}

inline unsigned atomicInc(unsigned* at, unsigned limit) {
    return atomicExch(at, *at >= limit ? 0 : *at + 1);
}

// Only the selectors below eight are implemented, each of which chooses a byte of `high:low`.
inline unsigned stand_in_perm(unsigned high, unsigned low, unsigned selectors) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int shift = 0; shift < 32; shift += 8) {
        const unsigned selector = selectors >> shift & 0xff;
        if (selector >= 8) __builtin_trap();
        result |= (bytes >> (8 * selector) & 0xff) << shift;
    }
    return result;
}
#define __builtin_amdgcn_perm stand_in_perm

inline void __threadfence() {}
#define __builtin_amdgcn_sched_barrier(mask)

inline void __syncthreads() {
    context.barrier(context.block);
}
// The instruction names a lane by the byte address of its word.
#define __builtin_amdgcn_ds_bpermute(address, value) context.permute(context.block, (address) / 4, value)

namespace stand_in {

template <Layout LAYOUT, class Operand, class Accumulator>
Accumulator mma(Operand a, Operand b, Accumulator accumulator) {
    static_assert(sizeof(Operand) == operand_elements(LAYOUT) * sizeof(short));
    static_assert(sizeof(Accumulator) == accumulator_elements(LAYOUT) * sizeof(float));
    context.mma(context.block, LAYOUT, &a, &b, (float*)&accumulator);
    return accumulator;
}

// Calls a kernel with an array of pointers to its arguments, by reading one argument at each level.
template <auto KERNEL, class... Rest>
struct Unpack {
    template <class... Done>
    static void call(void* const*, Done... done) {
        KERNEL(done...);
    }
};

template <auto KERNEL, class Next, class... Rest>
struct Unpack<KERNEL, Next, Rest...> {
    template <class... Done>
    static void call(void* const* arguments, Done... done) {
        Unpack<KERNEL, Rest...>::call(arguments + 1, done..., *(Next*)*arguments);
    }
};

template <auto KERNEL, class... Parameters>
constexpr Entry entry(void (*)(Parameters...), int max_threads) {
    return {Unpack<KERNEL, Parameters...>::template call<>, max_threads, {sizeof(Parameters)...}};
}

} // namespace stand_in

// As with the real compiler, a target has only its own matrix instruction.
#if defined(__GFX11__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 stand_in::mma<stand_in::GFX11>
#elif defined(__GFX12__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 stand_in::mma<stand_in::GFX12>
#elif defined(__GFX9__)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) stand_in::mma<stand_in::MFMA>(a, b, c)
#endif
