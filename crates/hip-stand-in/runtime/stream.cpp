// Streams, events and graphs. Work runs as late as it may, when the host waits for it, so a buffer that is
// read too soon or changed too early shows. A stream belongs to one thread at a time.
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#include "runtime.h"

namespace {

// It gives NOT_READY if it hangs.
using Work = std::function<Status()>;
using Graph = std::vector<Work>;

struct Stream {
  std::deque<Work> queue;
  uint64_t queued = 0, done = 0;
  Graph* capture = nullptr;
  Status error = SUCCESS;
  int askings = 0;

  Status add(Work work) {
    if (capture) return capture->push_back(std::move(work)), SUCCESS;
    queue.push_back(std::move(work));
    queued++;
    return SUCCESS;
  }

  Status run_to(uint64_t place) {
    if (capture) return CAPTURE_UNSUPPORTED;
    for (; !error && done < place; done++, queue.pop_front()) error = queue.front()();
    return error;
  }

  // Unfinished work runs only at every eighth time of asking. A card that is to hang is late nowhere else,
  // so that a short watchdog finds the hang however slow the host is.
  Status query(uint64_t place) {
    return done < place && card().hangs_in == "-" && ++askings % 8 ? NOT_READY : run_to(place);
  }

  Status wait(uint64_t place) {
    while (run_to(place) == NOT_READY) pause();
    return run_to(place);
  }
};

struct Event {
  bool timed;
  Stream* stream = nullptr;
  uint64_t place = 0;
  std::chrono::steady_clock::time_point time = {};
};

// Whole pages are handed back rather than written, so a large cache costs nothing until it is used.
void zero(char* start, size_t bytes) {
  const size_t head = std::min(bytes, -uintptr_t(start) % 4096), pages = (bytes - head) / 4096 * 4096;
  memset(start, 0, head);
  madvise(start + head, pages, MADV_DONTNEED);
  memset(start + head + pages, 0, bytes - head - pages);
}

}  // namespace

// The types are private to this file, so the calls take them as untyped pointers.
#define STREAM ((Stream*)stream)
#define EVENT ((Event*)event)

API Status hipStreamCreateWithFlags(void** stream, unsigned) { return *stream = new Stream, SUCCESS; }
API Status hipStreamQuery(void* stream) { return STREAM->query(STREAM->queued); }
API Status hipStreamSynchronize(void* stream) { return log_call("%s", __func__), STREAM->wait(STREAM->queued); }
API Status hipStreamDestroy(void* stream) { return STREAM->wait(STREAM->queued), delete STREAM, SUCCESS; }

API Status hipEventQuery(void* event) { return EVENT->stream ? EVENT->stream->query(EVENT->place) : SUCCESS; }
API Status hipEventDestroy(void* event) { return delete EVENT, SUCCESS; }

API Status hipEventCreateWithFlags(void** event, unsigned flags) {
  return *event = new Event{!(flags & UNTIMED)}, SUCCESS;
}

API Status hipEventSynchronize(void* event) {
  log_call("%s", __func__);
  return EVENT->stream ? EVENT->stream->wait(EVENT->place) : SUCCESS;
}

API Status hipEventRecord(void* event, void* stream) {
  STREAM->add([event] { return EVENT->time = std::chrono::steady_clock::now(), SUCCESS; });
  EVENT->stream = STREAM;
  EVENT->place = STREAM->queued;
  return SUCCESS;
}

API Status hipEventElapsedTime(float* millis, void* start, void* end) {
  for (void* event : {start, end}) {
    if (!EVENT->timed || !EVENT->stream) return INVALID_VALUE;
    if (EVENT->stream->done < EVENT->place) return NOT_READY;
  }
  *millis = std::chrono::duration<float, std::milli>(((Event*)end)->time - ((Event*)start)->time).count();
  return SUCCESS;
}

// Stricter than HIP: the host's side must be pinned.
API Status hipMemcpyAsync(void* to, const void* from, size_t bytes, int kind, void* stream) {
  const bool valid =
      is_allocated(to, bytes, kind == DEVICE_TO_HOST) && is_allocated(from, bytes, kind == HOST_TO_DEVICE);
  return valid ? STREAM->add([=] { return memcpy(to, from, bytes), SUCCESS; }) : INVALID_VALUE;
}

API Status hipMemsetAsync(void* start, int value, size_t bytes, void* stream) {
  if (value || !is_allocated(start, bytes, false)) return INVALID_VALUE;
  return STREAM->add([=] { return zero((char*)start, bytes), SUCCESS; });
}

API Status hipModuleLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                 unsigned threads_y, unsigned threads_z, unsigned shared, void* stream,
                                 void** arguments, void** extra) {
  log_call("launch %s %u %u %u %u", function->name.c_str(), x, y, z, threads);
  const bool fits = threads <= unsigned(function->entry->most_threads) && y <= 65535 && z <= 65535;
  if (!x || !y || !z || !threads || !fits || uint64_t(x) * threads >> 32) return INVALID_CONFIGURATION;
  if (threads_y != 1 || threads_z != 1 || extra) return INVALID_VALUE;
  if (function->module->fixed_shared() + shared > SHARED_BYTES) return INVALID_VALUE;
  std::vector<std::vector<char>> copies;
  for (const unsigned* size = function->entry->sizes; *size; size++, arguments++) {
    copies.emplace_back((char*)*arguments, (char*)*arguments + *size);
  }
  return STREAM->add([=]() mutable {
    if (function->name == card().hangs_in) return NOT_READY;
    if (function->name == card().skips) return SUCCESS;
    void* pointers[std::size(function->entry->sizes)];
    for (size_t i = 0; i < copies.size(); i++) pointers[i] = copies[i].data();
    return run_grid(*function, {x, y, z}, threads, shared, pointers);
  });
}

API Status hipStreamBeginCapture(void* stream, int) {
  return STREAM->capture ? INVALID_VALUE : (STREAM->capture = new Graph, SUCCESS);
}

API Status hipStreamEndCapture(void* stream, void** graph) {
  *graph = STREAM->capture;
  STREAM->capture = nullptr;
  return *graph ? SUCCESS : INVALID_VALUE;
}

API Status hipGraphInstantiateWithFlags(void** ready, void* graph, unsigned long long) {
  return *ready = new Graph(*(Graph*)graph), SUCCESS;
}

API Status hipGraphLaunch(void* ready, void* stream) {
  log_call("%s", __func__);
  for (Work& work : *(Graph*)ready) STREAM->add(std::ref(work));
  return SUCCESS;
}

API Status hipGraphDestroy(void* graph) { return delete (Graph*)graph, SUCCESS; }
API Status hipGraphExecDestroy(void* ready) { return delete (Graph*)ready, SUCCESS; }
