//! Checks of the kernels' translation for Apple's GPUs, and of their results on a Vulkan adapter.

mod msl;
mod vulkan;
