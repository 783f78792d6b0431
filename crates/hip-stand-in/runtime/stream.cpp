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

// It gives NOT_READY if it hangs.
using Work = std::function<Status()>;
using Graph = std::vector<Work>;

struct Stream {
    // Unfinished work runs only once in this many queries, so that a caller which polls has to poll.
    static constexpr int QUERIES_PER_RUN = 8;

    std::deque<Work> queue;
    // Counts of all the work so far. A position in the stream is such a count.
    uint64_t queued = 0;
    uint64_t done = 0;
    // While a graph is being captured, work goes there instead.
    Graph* capture = nullptr;
    Status error = SUCCESS;
    int queries = 0;

    void add(Work work) {
        if (capture) {
            capture->push_back(std::move(work));
        } else {
            queue.push_back(std::move(work));
            queued++;
        }
    }

    Status run_to(uint64_t position) {
        if (capture) return CAPTURE_UNSUPPORTED;
        while (error == SUCCESS && done < position) {
            error = queue.front()();
            queue.pop_front();
            done++;
        }
        return error;
    }

    Status query(uint64_t position) {
        // A card that is to hang is late nowhere else, so that a short watchdog finds the hang however slow
        // the host is.
        if (done < position && !card().ever_hangs()) {
            queries++;
            if (queries % QUERIES_PER_RUN != 0) return NOT_READY;
        }
        return run_to(position);
    }

    Status wait(uint64_t position) {
        while (run_to(position) == NOT_READY)
            pause();
        return run_to(position);
    }
};

struct Event {
    bool timed;
    // Null until it is recorded.
    Stream* stream = nullptr;
    uint64_t position = 0;
    std::chrono::steady_clock::time_point time = {};
};

namespace {

constexpr unsigned MAX_GRID_Y_AND_Z = 65535;

// Whole pages are handed back rather than written, so a large cache costs nothing until it is used.
void zero(char* start, size_t bytes) {
    const size_t head_bytes = std::min(bytes, -uintptr_t(start) % PAGE_BYTES);
    const size_t whole_page_bytes = (bytes - head_bytes) / PAGE_BYTES * PAGE_BYTES;
    memset(start, 0, head_bytes);
    madvise(start + head_bytes, whole_page_bytes, MADV_DONTNEED);
    memset(start + head_bytes + whole_page_bytes, 0, bytes - head_bytes - whole_page_bytes);
}

bool is_valid_shape(const Function& function, stand_in::Index grid, unsigned threads) {
    if (grid.x == 0 || grid.y == 0 || grid.z == 0 || threads == 0) return false;
    if (grid.y > MAX_GRID_Y_AND_Z || grid.z > MAX_GRID_Y_AND_Z) return false;
    return threads <= unsigned(function.entry->max_threads) && uint64_t(grid.x) * threads <= UINT32_MAX;
}

// The caller may free the arguments as soon as the launch is queued.
std::vector<std::vector<char>> copy_arguments(const stand_in::Entry& entry, void** arguments) {
    std::vector<std::vector<char>> copies;
    for (int i = 0; entry.sizes[i] != 0; i++) {
        const char* bytes = (const char*)arguments[i];
        copies.emplace_back(bytes, bytes + entry.sizes[i]);
    }
    return copies;
}

} // namespace

API Status hipStreamCreateWithFlags(Stream** stream, unsigned) {
    *stream = new Stream;
    return SUCCESS;
}

API Status hipStreamQuery(Stream* stream) {
    return stream->query(stream->queued);
}

API Status hipStreamSynchronize(Stream* stream) {
    log_call("%s", __func__);
    return stream->wait(stream->queued);
}

API Status hipStreamDestroy(Stream* stream) {
    stream->wait(stream->queued);
    delete stream;
    return SUCCESS;
}

API Status hipEventCreateWithFlags(Event** event, unsigned flags) {
    const bool timed = (flags & UNTIMED) == 0;
    *event = new Event{timed};
    return SUCCESS;
}

API Status hipEventDestroy(Event* event) {
    delete event;
    return SUCCESS;
}

API Status hipEventQuery(Event* event) {
    return event->stream ? event->stream->query(event->position) : SUCCESS;
}

API Status hipEventSynchronize(Event* event) {
    log_call("%s", __func__);
    return event->stream ? event->stream->wait(event->position) : SUCCESS;
}

API Status hipEventRecord(Event* event, Stream* stream) {
    stream->add([event] {
        event->time = std::chrono::steady_clock::now();
        return SUCCESS;
    });
    event->stream = stream;
    event->position = stream->queued;
    return SUCCESS;
}

API Status hipEventElapsedTime(float* millis, Event* start, Event* end) {
    for (const Event* event : {start, end}) {
        if (!event->timed || !event->stream) return INVALID_VALUE;
        if (event->stream->done < event->position) return NOT_READY;
    }
    *millis = std::chrono::duration<float, std::milli>(end->time - start->time).count();
    return SUCCESS;
}

// Stricter than HIP: the host's side must be pinned.
API Status hipMemcpyAsync(void* to, const void* from, size_t bytes, int kind, Stream* stream) {
    if (!is_allocated(to, bytes, kind == DEVICE_TO_HOST)) return INVALID_VALUE;
    if (!is_allocated(from, bytes, kind == HOST_TO_DEVICE)) return INVALID_VALUE;
    stream->add([=] {
        memcpy(to, from, bytes);
        return SUCCESS;
    });
    return SUCCESS;
}

API Status hipMemsetAsync(void* start, int value, size_t bytes, Stream* stream) {
    if (value != 0 || !is_allocated(start, bytes, false)) return INVALID_VALUE;
    stream->add([=] {
        zero((char*)start, bytes);
        return SUCCESS;
    });
    return SUCCESS;
}

API Status hipModuleLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                 unsigned threads_y, unsigned threads_z, unsigned shared, Stream* stream,
                                 void** arguments, void** extra) {
    log_call("launch %s %u %u %u %u", function->name.c_str(), x, y, z, threads);
    const stand_in::Index grid = {x, y, z};
    if (!is_valid_shape(*function, grid, threads)) return INVALID_CONFIGURATION;
    if (threads_y != 1 || threads_z != 1 || extra) return INVALID_VALUE;
    if (function->module->static_shared_bytes() + shared > SHARED_BYTES) return INVALID_VALUE;
    auto copies = copy_arguments(*function->entry, arguments);
    stream->add([=]() mutable {
        if (function->name == card().hangs_in) return NOT_READY;
        if (function->name == card().skips) return SUCCESS;
        void* pointers[stand_in::MAX_PARAMETERS];
        for (size_t i = 0; i < copies.size(); i++)
            pointers[i] = copies[i].data();
        return run_grid(*function, grid, threads, shared, pointers);
    });
    return SUCCESS;
}

API Status hipStreamBeginCapture(Stream* stream, int) {
    if (stream->capture) return INVALID_VALUE;
    stream->capture = new Graph;
    return SUCCESS;
}

API Status hipStreamEndCapture(Stream* stream, Graph** graph) {
    *graph = stream->capture;
    stream->capture = nullptr;
    return *graph ? SUCCESS : INVALID_VALUE;
}

API Status hipGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
    *executable = new Graph(*graph);
    return SUCCESS;
}

API Status hipGraphLaunch(Graph* executable, Stream* stream) {
    log_call("%s", __func__);
    for (Work& work : *executable)
        stream->add(std::ref(work));
    return SUCCESS;
}

API Status hipGraphDestroy(Graph* graph) {
    delete graph;
    return SUCCESS;
}

API Status hipGraphExecDestroy(Graph* executable) {
    delete executable;
    return SUCCESS;
}
