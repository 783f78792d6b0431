// The switch between fibers, for the System V ABI of x86-64.
#include "fiber.h"

extern "C" __attribute__((visibility("hidden"))) void start_fiber();

asm(R"(
  .pushsection .text
  .globl switch_stack
  .hidden switch_stack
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

namespace {

// What `switch_stack` leaves on a suspended fiber's stack: the callee-saved registers and a return address.
struct SavedFrame {
    void* r12;
    void (*r13)(void*);
    void *r14, *r15, *rbx, *rbp;
    void (*resume_at)();
};

} // namespace

void* new_fiber(char* top, void (*function)(void*), void* argument) {
    SavedFrame* frame = (SavedFrame*)top - 1;
    frame->r12 = argument;
    frame->r13 = function;
    frame->resume_at = start_fiber;
    return frame;
}
