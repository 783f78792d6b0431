// Allocations. Each ends at a guard page, has another before it, and starts full of NaN.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "runtime.h"

namespace {

enum Kind { DEVICE, MANAGED, PINNED };

// Wide enough to catch an overrun by a whole row.
constexpr size_t GUARD_BYTES = 1 << 20;
// That of a kernel's widest load.
constexpr size_t ALIGNMENT = 16;
// A larger allocation is left as zeros, so that an unused cache takes up no memory.
constexpr size_t MAX_POISONED_BYTES = 16 << 20;

// | guard | unused, under a page | the caller's bytes | guard |
// ^ mapping                      ^ its key in `allocations`
struct Allocation {
    size_t bytes;
    Kind kind;
    char* mapping;
    size_t mapped_bytes;
};

std::mutex allocations_mutex;
auto& allocations = *new std::map<const char*, Allocation>;
size_t device_bytes;

size_t round_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) / unit * unit;
}

Status allocate(const char* call, void** out, size_t bytes, Kind kind) {
    std::lock_guard lock(allocations_mutex);
    const bool fits = kind != DEVICE || bytes <= card().grants - device_bytes;
    log_call("%s %zu%s", call, bytes, fits ? "" : " refused");
    if (!fits) return OUT_OF_MEMORY;

    const size_t padded_bytes = round_up(bytes, ALIGNMENT);
    const size_t open_bytes = round_up(padded_bytes, PAGE_BYTES);
    const size_t mapped_bytes = open_bytes + 2 * GUARD_BYTES;
    void* mapping =
        mmap(nullptr, mapped_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) return OUT_OF_MEMORY;
    char* open = (char*)mapping + GUARD_BYTES;
    mprotect(open, open_bytes, PROT_READ | PROT_WRITE);
    if (open_bytes <= MAX_POISONED_BYTES) memset(open, NAN_BYTE, open_bytes);

    char* start = open + open_bytes - padded_bytes;
    allocations[start] = {bytes, kind, (char*)mapping, mapped_bytes};
    if (kind == DEVICE) device_bytes += bytes;
    *out = start;
    return SUCCESS;
}

Status release(const char* call, void* start, bool pinned) {
    std::lock_guard lock(allocations_mutex);
    log_call("%s", call);
    const auto found = allocations.find((char*)start);
    if (found == allocations.end()) return INVALID_VALUE;
    const Allocation& allocation = found->second;
    if ((allocation.kind == PINNED) != pinned) return INVALID_VALUE;
    munmap(allocation.mapping, allocation.mapped_bytes);
    if (allocation.kind == DEVICE) device_bytes -= allocation.bytes;
    allocations.erase(found);
    return SUCCESS;
}

} // namespace

bool is_allocated(const void* start, size_t bytes, bool pinned) {
    std::lock_guard lock(allocations_mutex);
    const auto after = allocations.upper_bound((const char*)start);
    if (after == allocations.begin()) return false;
    const auto& [first_byte, allocation] = *std::prev(after);
    const bool is_within = (const char*)start + bytes <= first_byte + allocation.bytes;
    return is_within && (allocation.kind == PINNED) == pinned;
}

API Status hipMalloc(void** out, size_t bytes) {
    return allocate(__func__, out, bytes, DEVICE);
}

API Status hipExtMallocWithFlags(void** out, size_t bytes, unsigned) {
    return allocate(__func__, out, bytes, DEVICE);
}

API Status hipMallocManaged(void** out, size_t bytes, unsigned) {
    return allocate(__func__, out, bytes, MANAGED);
}

API Status hipHostMalloc(void** out, size_t bytes, unsigned) {
    return allocate(__func__, out, bytes, PINNED);
}

API Status hipFree(void* start) {
    return release(__func__, start, false);
}

API Status hipHostFree(void* start) {
    return release(__func__, start, true);
}

API Status hipMemGetInfo(size_t* free, size_t* total) {
    std::lock_guard lock(allocations_mutex);
    *total = card().memory;
    *free = card().memory - device_bytes;
    return SUCCESS;
}
