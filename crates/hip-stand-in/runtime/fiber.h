// Fibers: functions that each have a stack, and that take turns on one host thread.
//
// `swapcontext` would do, but it makes a system call at every switch, and a kernel switches at every shuffle.
#pragma once

#ifndef __x86_64__
#error "the context switch is written for x86-64"
#endif

// Suspends the caller, leaving its stack pointer in `from`, and resumes the fiber whose stack pointer is
// `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to);

// Prepares the stack that ends at `top`, and gives its stack pointer. The first switch to it calls
// `function(argument)`, which must never return.
void* new_fiber(char* top, void (*function)(void*), void* argument);
