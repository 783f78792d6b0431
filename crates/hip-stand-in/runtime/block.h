// Runs a block's threads as fibers on one host thread.
//
// The lanes of a wave take turns in a ring, each running up to its next cross-lane operation. A wave runs all
// the way to its barrier before the next wave starts, so a missing barrier gives wrong results rather than
// luck.
#pragma once
#include <setjmp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "fiber.h"
#include "matrix_core.h"
#include "runtime.h"

namespace stand_in {

struct Block {
    // Where a kernel that faults jumps to, with its `Status`, and what it did wrong.
    sigjmp_buf escape;
    const char* fault;

    ~Block() {
        munmap(stacks, MAX_THREADS * STACK_BYTES);
    }

    // Makes the function's module call back into this block.
    void attach(const Function& function, void* const* launch_arguments) {
        entry = function.entry;
        arguments = launch_arguments;
        context = function.module->context;
        context->block = this;
        context->barrier = barrier;
        context->permute = permute;
        context->mma = mma;
        context->dynamic_shared = dynamic_shared;
    }

    // Runs the block that the context names, to its end.
    void run(int threads, int dynamic_shared_bytes) {
        memset(dynamic_shared, NAN_BYTE, dynamic_shared_bytes);
        memset(context->shared_start, NAN_BYTE, context->shared_end - context->shared_start);
        for (int thread = 0; thread < threads; thread++) {
            fibers[thread] = {};
            fibers[thread].stack = new_fiber(stacks + (thread + 1) * STACK_BYTES, run_thread, this);
        }
        running = threads;
        while (running > 0) {
            for (int first = 0; first < threads; first += wave_size) {
                run_wave(first, std::min(first + wave_size, threads));
            }
        }
    }

    [[noreturn]] void fail(Status status, const char* why) {
        fault = why;
        siglongjmp(escape, status);
    }

private:
    static constexpr int MAX_THREADS = 1024;
    // Not a whole number of pages, so that the tops of the stacks spread over the cache.
    static constexpr size_t STACK_BYTES = (32 << 10) + 7 * 64;

    struct Fiber {
        void* stack;
        // Its neighbours in the ring of lanes that are running.
        int next, previous;
        bool ended;
    };

    // What a lane gives to a shuffle.
    struct Offer {
        uint64_t round;
        int value;
    };

    Fiber fibers[MAX_THREADS];
    char* stacks = (char*)mmap(nullptr, MAX_THREADS* STACK_BYTES, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    void* host_stack;
    // The threads that have not ended.
    int running;

    Context* context;
    const Entry* entry;
    void* const* arguments;
    const int wave_size = card().wave_size();
    alignas(16) unsigned char dynamic_shared[SHARED_BYTES];

    // Counts passes round the ring. What a lane offers in one round is taken in the next.
    uint64_t round = 0;
    Offer offers[2][MAX_WAVE_SIZE] = {};
    MatrixCore matrix_core;

    int lane() const {
        return context->thread.x & (wave_size - 1);
    }

    // Lets every other lane of the ring have its turn.
    void yield() {
        const int self = context->thread.x;
        const int next = fibers[self].next;
        if (next <= self) round++;
        context->thread.x = next;
        if (next != self) switch_stack(&fibers[self].stack, fibers[next].stack);
    }

    // Leaves the ring until the whole block has.
    static void barrier(Block* block) {
        Fiber& self = block->fibers[block->context->thread.x];
        const bool is_last = &block->fibers[self.next] == &self;
        if (is_last) {
            switch_stack(&self.stack, block->host_stack);
            return;
        }
        block->fibers[self.previous].next = self.next;
        block->fibers[self.next].previous = self.previous;
        block->yield();
    }

    static int permute(Block* block, int source_lane, int value) {
        const uint64_t round = block->round;
        Offer* offers = block->offers[round % 2];
        offers[block->lane()] = {round, value};
        block->yield();
        const Offer& offer = offers[source_lane & (block->wave_size - 1)];
        if (offer.round != round || source_lane >= block->wave_size) {
            block->fail(LAUNCH_FAILURE, "a shuffle reads a lane that takes no part in it");
        }
        return offer.value;
    }

    template <Layout LAYOUT>
    void mma_in(const void* a, const void* b, float* accumulator) {
        const uint64_t own_round = round;
        const int own_lane = lane();
        matrix_core.give_fragments<LAYOUT>(own_round, own_lane, a, b);
        yield();
        if (const char* why = matrix_core.multiply_once<LAYOUT>(own_round, wave_size))
            fail(LAUNCH_FAILURE, why);
        matrix_core.accumulate<LAYOUT>(own_lane, accumulator);
    }

    static void mma(Block* block, Layout layout, const void* a, const void* b, float* accumulator) {
        switch (layout) {
            case GFX11:
                return block->mma_in<GFX11>(a, b, accumulator);
            case GFX12:
                return block->mma_in<GFX12>(a, b, accumulator);
            case MFMA:
                return block->mma_in<MFMA>(a, b, accumulator);
        }
    }

    // The whole life of a fiber. It never comes back from its last barrier.
    static void run_thread(void* own_block) {
        Block* block = (Block*)own_block;
        block->entry->call(block->arguments);
        block->fibers[block->context->thread.x].ended = true;
        block->running--;
        barrier(block);
    }

    // Runs the threads from `first` up to `end` until each is at a barrier or has ended.
    void run_wave(int first, int end) {
        int ring[MAX_WAVE_SIZE];
        int length = 0;
        for (int thread = first; thread < end; thread++) {
            if (!fibers[thread].ended) ring[length++] = thread;
        }
        if (length == 0) return;
        for (int i = 0; i < length; i++) {
            const int next = ring[i + 1 < length ? i + 1 : 0];
            fibers[ring[i]].next = next;
            fibers[next].previous = ring[i];
        }
        // So that nothing which the last wave offered can pass for this one's.
        round += 2;
        context->thread.x = ring[0];
        switch_stack(&host_stack, fibers[ring[0]].stack);
    }
};

} // namespace stand_in
