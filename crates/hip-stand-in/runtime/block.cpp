// Runs a block's threads as fibers on one host thread.
//
// The lanes of a wave take turns in a ring, each running up to its next cross-lane operation. A wave runs all the
// way to its barrier before the next wave starts, so a missing barrier gives wrong results rather than luck.
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include <cmath>
#include <cstring>
#include <memory>

#include "runtime.h"

#ifndef __x86_64__
#error "the context switch is written for x86-64"
#endif

extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to), start_fiber();

// A new fiber finds its block in r12, and its function in r13.
asm(R"(
  .pushsection .text
switch_stack:
  .irp r, rbp, rbx, r15, r14, r13, r12
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r12, r13, r14, r15, rbx, rbp
  pop %\r
  .endr
  ret
start_fiber:
  mov %r12, %rdi
  call *%r13
  .popsection
)");

namespace stand_in {

constexpr int MOST_THREADS = 1024, WIDEST_WAVE = 64;
// Not a whole number of pages, so that the tops of the stacks spread over the cache.
constexpr size_t STACK = (32 << 10) + 7 * 64;

struct Block {
  struct Fiber {
    void* stack;
    int next, previous;
    bool ended;
  } fibers[MOST_THREADS];
  char* stacks = (char*)mmap(nullptr, MOST_THREADS * STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  void* host;
  sigjmp_buf escape;
  const char* fault;

  Context* context;
  const Entry* entry;
  void* const* arguments;
  const int wave = card().wave();
  int running;
  alignas(16) unsigned char shared[SHARED_BYTES];

  // Counts passes round the ring. What a lane offers in one round is taken in the next.
  uint64_t round = 0;
  struct Offer { uint64_t round; int value; } offers[2][WIDEST_WAVE] = {};
  struct Operands { uint64_t round; uint16_t a[16], b[16]; } operands[WIDEST_WAVE] = {};
  uint64_t product_round = 0;
  float product[16][16];

  ~Block() { munmap(stacks, MOST_THREADS * STACK); }

  int lane() const { return context->thread.x & (wave - 1); }

  [[noreturn]] void fail(const char* why) {
    fault = why;
    siglongjmp(escape, LAUNCH_FAILURE);
  }

  void pass_on() {
    const int self = context->thread.x, next = fibers[self].next;
    round += next <= self;
    context->thread.x = next;
    if (next != self) switch_stack(&fibers[self].stack, fibers[next].stack);
  }

  // Leaves the ring until the whole block has.
  static void barrier(Block* block) {
    Fiber& self = block->fibers[block->context->thread.x];
    if (&block->fibers[self.next] == &self) return switch_stack(&self.stack, block->host);
    block->fibers[self.previous].next = self.next;
    block->fibers[self.next].previous = self.previous;
    block->pass_on();
  }

  static int permute(Block* block, int from, int value) {
    const uint64_t round = block->round;
    block->offers[round % 2][block->lane()] = {round, value};
    block->pass_on();
    const Offer& offer = block->offers[round % 2][from & (block->wave - 1)];
    if (offer.round != round || from >= block->wave) block->fail("a shuffle reads a lane that takes no part in it");
    return offer.value;
  }

  // Each lane holds `held` neighbours of row `lane % 16`, of A and of B. The product is A times B transposed.
  void find_product(int held) {
    float a[16][16], b[16][16];
    const auto widen = [](uint16_t bits) { return __builtin_bit_cast(float, uint32_t(bits) << 16); };
    for (int lane = 0; lane < wave; lane++) {
      const Operands& own = operands[lane];
      if (own.round != product_round) fail("a lane is missing from a matrix instruction");
      if (held == 16 && memcmp(&own, &operands[lane % 16], sizeof own)) fail("a wave's halves have different operands");
      for (int i = 0, k = lane / 16 * held % 16; i < held; i++, k++) {
        a[lane % 16][k] = widen(own.a[i]);
        b[k][lane % 16] = widen(own.b[i]);
      }
    }
    for (int row = 0; row < 16; row++) {
      float sums[16] = {};
      for (int k = 0; k < 16; k++) {
        for (int col = 0; col < 16; col++) sums[col] += a[row][k] * b[k][col];
      }
      memcpy(product[row], sums, sizeof sums);
    }
  }

  template <Layout LAYOUT, int HELD, int RESULTS> void multiply(const void* a, const void* b, float* sums) {
    const uint64_t mine = round;
    const int self = lane();
    operands[self].round = mine;
    memcpy(operands[self].a, a, 2 * HELD);
    memcpy(operands[self].b, b, 2 * HELD);
    pass_on();
    if (product_round != mine) product_round = mine, find_product(HELD);
    for (int i = 0; i < RESULTS; i++) {
      sums[i] += product[LAYOUT == GFX11 ? 2 * i + self / 16 : i + RESULTS * (self / 16)][self % 16];
    }
  }

  static void multiply_any(Block* block, Layout layout, const void* a, const void* b, float* sums) {
    if (layout == GFX11) return block->multiply<GFX11, 16, 8>(a, b, sums);
    if (layout == GFX12) return block->multiply<GFX12, 8, 8>(a, b, sums);
    block->multiply<MFMA, 4, 4>(a, b, sums);
  }

  static void thread(Block* block) {
    block->entry->call(block->arguments);
    block->fibers[block->context->thread.x].ended = true;
    block->running--;
    barrier(block);
  }

  // Runs the wave that starts at `first` until each of its lanes is at a barrier or has ended.
  void run_wave(int first, int end) {
    int head = -1, tail = -1;
    for (int self = first; self < end; self++) {
      if (fibers[self].ended) continue;
      (head < 0 ? head : fibers[tail].next) = self;
      fibers[self].previous = tail;
      tail = self;
    }
    if (head < 0) return;
    fibers[head].previous = tail;
    fibers[tail].next = head;
    round += 2;
    context->thread.x = head;
    switch_stack(&host, fibers[head].stack);
  }

  void run(int threads, int shared_bytes) {
    memset(shared, 0xff, shared_bytes);
    memset(context->shared_start, 0xff, context->shared_end - context->shared_start);
    for (int self = 0; self < threads; self++) {
      void** frame = (void**)(stacks + (self + 1) * STACK) - 7;
      frame[0] = this;
      frame[1] = (void*)thread;
      frame[6] = (void*)start_fiber;
      fibers[self] = {frame, 0, 0, false};
    }
    for (running = threads; running;) {
      for (int first = 0; first < threads; first += wave) run_wave(first, std::min(first + wave, threads));
    }
  }
};

}  // namespace stand_in

namespace {

thread_local stand_in::Block* active;
struct sigaction earlier;

// A kernel that touches a guard page fails its stream, as on a GPU. Other faults are not ours.
void on_fault(int signal, siginfo_t* info, void* state) {
  if (active) {
    active->fault = "an access lies outside its allocation, or is misaligned";
    siglongjmp(active->escape, ILLEGAL_ADDRESS);
  }
  if (earlier.sa_flags & SA_SIGINFO) return earlier.sa_sigaction(signal, info, state);
  sigaction(signal, &earlier, nullptr);
}

__attribute__((constructor)) void catch_faults() {
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
  sigaction(SIGSEGV, &action, &earlier);
}

}  // namespace

Status run_grid(const Function& function, stand_in::Index grid, unsigned threads, unsigned shared,
                void* const* arguments) {
  using stand_in::Block;
  static thread_local const auto block = std::make_unique<Block>();
  std::lock_guard lock(function.module->running);
  stand_in::Context& context = *function.module->context;
  context = {{}, {}, {threads, 1, 1}, grid, block.get(), Block::barrier, Block::permute, Block::multiply_any,
             context.shared_start, context.shared_end, block->shared};
  block->context = &context;
  block->entry = function.entry;
  block->arguments = arguments;

  auto& [x, y, z] = context.block_index;
  if (const int status = sigsetjmp(block->escape, 0)) {
    active = nullptr;
    fprintf(stderr, "stand-in: in `%s`, block (%u, %u, %u), thread %u: %s\n", function.name.c_str(), x, y, z,
            context.thread.x, block->fault);
    return Status(status);
  }
  active = block.get();
  for (z = 0; z < grid.z; z++) {
    for (y = 0; y < grid.y; y++) {
      for (x = 0; x < grid.x; x++) block->run(threads, shared);
    }
  }
  active = nullptr;
  return SUCCESS;
}
