// What the parts of the runtime share.
#pragma once
#include <mutex>

#include "card.h"
#include "module.h"

// The values of hipError_t that occur.
enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_CONFIGURATION = 9,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    NO_BINARY_FOR_GPU = 209,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    LAUNCH_FAILURE = 719,
    CAPTURE_UNSUPPORTED = 900,
};

// Of hipDeviceAttribute_t, hipMemcpyKind and an event's flags.
enum { INTEGRATED = 16, PROCESSORS = 63, SHARED_PER_BLOCK = 74, WAVE_SIZE = 87 };
enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2 };
enum { UNTIMED = 2 };
// Of hipDeviceProp_tR0600.
enum { PROPERTIES_BYTES = 1472, ARCH_NAME_AT = 1160 };

constexpr int SHARED_BYTES = 65536;
constexpr size_t PAGE_BYTES = 4096;
// Memory that is full of this byte is NaN in every float format, so reading it before writing it shows.
constexpr int NAN_BYTE = 0xff;

struct Module {
    void* library;
    stand_in::Context* context;
    std::mutex running;

    long static_shared_bytes() const {
        return context->shared_end - context->shared_start;
    }
};

struct Function {
    Module* module;
    const stand_in::Entry* entry;
    std::string name;
};

// Runs every block of a launch.
Status run_grid(const Function& function, stand_in::Index grid, unsigned threads, unsigned shared,
                void* const* arguments);

// Whether a range lies within one allocation of pinned host memory, or of device memory.
bool is_allocated(const void* start, size_t bytes, bool pinned);

// Adds a line to the card's log, if it keeps one.
__attribute__((format(printf, 1, 2))) void log_call(const char* format, ...);
