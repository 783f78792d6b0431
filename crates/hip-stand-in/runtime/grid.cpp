// Runs the blocks of a launch one after another, and turns a kernel's bad access into an error.
#include <signal.h>

#include <memory>

#include "block.h"

using stand_in::Block;

namespace {

// The block that this host thread is running, if any.
thread_local Block* active;
struct sigaction earlier_handler;

// A kernel that touches a guard page fails its stream, as on a GPU. Other faults are not ours.
void on_fault(int signal, siginfo_t* info, void* state) {
    if (active) active->fail(ILLEGAL_ADDRESS, "an access lies outside its allocation, or is misaligned");
    if (earlier_handler.sa_flags & SA_SIGINFO) {
        earlier_handler.sa_sigaction(signal, info, state);
    } else {
        sigaction(signal, &earlier_handler, nullptr);
    }
}

__attribute__((constructor)) void catch_faults() {
    struct sigaction action = {};
    action.sa_sigaction = on_fault;
    action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
    sigaction(SIGSEGV, &action, &earlier_handler);
}

} // namespace

Status run_grid(const Function& function, stand_in::Index grid, unsigned threads, unsigned shared,
                void* const* arguments) {
    static thread_local const auto block = std::make_unique<Block>();
    std::lock_guard lock(function.module->running);
    block->attach(function, arguments);
    stand_in::Context& context = *function.module->context;
    context.block_size = {threads, 1, 1};
    context.grid_size = grid;

    stand_in::Index& index = context.block_index;
    if (const int status = sigsetjmp(block->escape, 0)) {
        active = nullptr;
        fprintf(stderr, "stand-in: in `%s`, block (%u, %u, %u), thread %u: %s\n", function.name.c_str(),
                index.x, index.y, index.z, context.thread.x, block->fault);
        return Status(status);
    }
    active = block.get();
    for (index.z = 0; index.z < grid.z; index.z++) {
        for (index.y = 0; index.y < grid.y; index.y++) {
            for (index.x = 0; index.x < grid.x; index.x++)
                block->run(threads, shared);
        }
    }
    active = nullptr;
    return SUCCESS;
}
