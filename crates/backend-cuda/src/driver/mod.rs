//! NVIDIA's driver API, as the [`Driver`](celer_gpu_kernels::Driver) and the
//! [`Stream`](celer_gpu_kernels::Stream) that the shared GPU code runs on.

mod api;
mod device;
mod stream;

pub(crate) use api::{major_of, output, version};
pub(crate) use device::CudaDriver;
