// Compiles only if the backend and the stand-in agree with AMD's headers. `src/header_check.rs` writes
// renames.h and claims.h from the backend's declarations.
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <amd_comgr/amd_comgr.h>
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>

#include <cstddef>
#include <type_traits>

// The stand-in, with `stand_in_` before the name of each call.
#include "renames.h"
#include "compiler.cpp"
#include "device.cpp"
#include "memory.cpp"
#include "stream.cpp"
#include "targets.cpp"

// Rust's names.
using c_char = char;
using c_int = int;
using c_uint = unsigned;
using c_ulonglong = unsigned long long;
using c_void = void;
using f32 = float;
using usize = size_t;
using Properties = hipDeviceProp_tR0600;

// A type without `const`, which HIP's releases place differently.
template <class T>
struct Bare {
    using type = T;
};
template <class T>
using bare = typename Bare<std::remove_const_t<T>>::type;
template <class T>
struct Bare<T*> {
    using type = bare<T>*;
};
template <class R, class... P>
struct Bare<R(P...)> {
    using type = bare<R>(bare<P>...);
};

// The stand-in has its own types for handles and enums, so its values need only be passed as AMD's are.
template <class Amd, class Own>
constexpr bool passed_alike() {
    using Target = std::remove_pointer_t<Amd>;
    if constexpr (std::is_pointer_v<Amd> && std::is_pointer_v<Own> && std::is_scalar_v<Target>) {
        return passed_alike<Target, std::remove_pointer_t<Own>>();
    }
    return sizeof(Amd) == sizeof(Own) && std::is_pointer_v<Amd> == std::is_pointer_v<Own> &&
           std::is_floating_point_v<Amd> == std::is_floating_point_v<Own>;
}

template <class R, class... P, class S, class... Q>
constexpr bool called_alike(R (*)(P...), S (*)(Q...)) {
    return (passed_alike<R, S>() && ... && passed_alike<P, Q>());
}

#define CALL(name, ...)                                                                             \
    static_assert(std::is_same_v<bare<decltype(name)>, bare<__VA_ARGS__>>, "the backend's " #name); \
    static_assert(called_alike(name, stand_in_##name), "the stand-in's " #name)

#include "claims.h"

// The stand-in's constants.
#define SAME(own, amd) static_assert(long(own) == long(amd))
SAME(SUCCESS, hipSuccess);
SAME(INVALID_VALUE, hipErrorInvalidValue);
SAME(OUT_OF_MEMORY, hipErrorOutOfMemory);
SAME(INVALID_CONFIGURATION, hipErrorInvalidConfiguration);
SAME(INVALID_DEVICE, hipErrorInvalidDevice);
SAME(INVALID_IMAGE, hipErrorInvalidImage);
SAME(NO_BINARY_FOR_GPU, hipErrorNoBinaryForGpu);
SAME(NOT_FOUND, hipErrorNotFound);
SAME(NOT_READY, hipErrorNotReady);
SAME(ILLEGAL_ADDRESS, hipErrorIllegalAddress);
SAME(LAUNCH_FAILURE, hipErrorLaunchFailure);
SAME(CAPTURE_UNSUPPORTED, hipErrorStreamCaptureUnsupported);
SAME(COMPILER_SUCCESS, HIPRTC_SUCCESS);
SAME(INVALID_OPTION, HIPRTC_ERROR_INVALID_OPTION);
SAME(COMPILATION_FAILED, HIPRTC_ERROR_COMPILATION);
SAME(INTEGRATED, hipDeviceAttributeIntegrated);
SAME(PROCESSORS, hipDeviceAttributeMultiprocessorCount);
SAME(SHARED_PER_BLOCK, hipDeviceAttributeMaxSharedMemoryPerBlock);
SAME(WAVE_SIZE, hipDeviceAttributeWarpSize);
SAME(HOST_TO_DEVICE, hipMemcpyHostToDevice);
SAME(DEVICE_TO_HOST, hipMemcpyDeviceToHost);
SAME(UNTIMED, hipEventDisableTiming);
SAME(PROPERTIES_BYTES, sizeof(Properties));
SAME(ARCH_NAME_AT, offsetof(Properties, gcnArchName));
