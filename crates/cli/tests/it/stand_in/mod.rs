//! The ROCm backend as its users meet it, with the stand-in HIP runtime for a GPU.

mod device;
mod first_use;
mod fusions;
mod kernels;
mod machine;
mod pretend_gpu;
