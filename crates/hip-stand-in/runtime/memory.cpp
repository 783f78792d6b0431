// Allocations. Each ends at a guard page, has another before it, and starts full of NaN.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "runtime.h"

namespace {

enum Kind { DEVICE, MANAGED, PINNED };

// Wide enough to catch an overrun by a whole row.
constexpr size_t GUARD = 1 << 20, PAGE = 4096;
// A larger allocation is left as zeros, so that an unused cache takes up no memory.
constexpr size_t MOST_POISONED = 16 << 20;

struct Allocation {
  size_t bytes;
  Kind kind;
  char* mapping;
  size_t mapped;
};

std::mutex guard;
auto& allocations = *new std::map<const char*, Allocation>;
size_t device_bytes;

Status allocate(const char* call, void** out, size_t bytes, Kind kind) {
  std::lock_guard lock(guard);
  const bool fits = kind != DEVICE || bytes <= card().grants - device_bytes;
  log_call("%s %zu%s", call, bytes, fits ? "" : " refused");
  const size_t padded = (bytes + 15) / 16 * 16, pages = (padded + PAGE - 1) / PAGE * PAGE, mapped = pages + 2 * GUARD;
  if (!fits) return OUT_OF_MEMORY;
  void* mapping = mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return OUT_OF_MEMORY;
  char* open = (char*)mapping + GUARD;
  mprotect(open, pages, PROT_READ | PROT_WRITE);
  if (pages <= MOST_POISONED) memset(open, 0xff, pages);
  *out = open + pages - padded;
  allocations[(char*)*out] = {bytes, kind, (char*)mapping, mapped};
  if (kind == DEVICE) device_bytes += bytes;
  return SUCCESS;
}

Status release(const char* call, void* start, bool pinned) {
  std::lock_guard lock(guard);
  log_call("%s", call);
  const auto found = allocations.find((char*)start);
  if (found == allocations.end() || (found->second.kind == PINNED) != pinned) return INVALID_VALUE;
  munmap(found->second.mapping, found->second.mapped);
  if (found->second.kind == DEVICE) device_bytes -= found->second.bytes;
  allocations.erase(found);
  return SUCCESS;
}

}  // namespace

bool is_allocated(const void* start, size_t bytes, bool pinned) {
  std::lock_guard lock(guard);
  auto found = allocations.upper_bound((const char*)start);
  if (found-- == allocations.begin()) return false;
  return (found->second.kind == PINNED) == pinned && (const char*)start + bytes <= found->first + found->second.bytes;
}

API Status hipMalloc(void** out, size_t bytes) { return allocate(__func__, out, bytes, DEVICE); }
API Status hipExtMallocWithFlags(void** out, size_t bytes, unsigned) { return allocate(__func__, out, bytes, DEVICE); }
API Status hipMallocManaged(void** out, size_t bytes, unsigned) { return allocate(__func__, out, bytes, MANAGED); }
API Status hipHostMalloc(void** out, size_t bytes, unsigned) { return allocate(__func__, out, bytes, PINNED); }
API Status hipFree(void* start) { return release(__func__, start, false); }
API Status hipHostFree(void* start) { return release(__func__, start, true); }

API Status hipMemGetInfo(size_t* free, size_t* total) {
  std::lock_guard lock(guard);
  *free = (*total = card().memory) - device_bytes;
  return SUCCESS;
}
