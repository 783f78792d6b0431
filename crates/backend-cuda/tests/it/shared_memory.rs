//! The kernels suit a GPU that gives a block only 99 KB of shared memory, as the RTX 30, 40 and 50 series do.

use celer_conformance::{Level, Options};
use celer_core::DeviceOptions;

use crate::idle::{Counting, Idle};

const BLOCK_BYTES: usize = 99 << 10;
/// The driver keeps 1 KB of an SM's shared memory for each block.
const SM_BYTES: usize = BLOCK_BYTES + (1 << 10);

/// The launches of a decoder with the shapes of an 8B model, in steps of many sizes.
fn launches(shared_memory: usize) -> Vec<(&'static str, usize)> {
    let device = |driver| {
        celer_backend_cuda::device_with_compiler(
            driver,
            Counting::default(),
            false,
            &DeviceOptions::default(),
        )
    };
    let driver = Idle::with_shared_memory(shared_memory);
    let options = Options { level: Level::Full, filter: "model/4096x14336".into(), jobs: 1 };
    celer_conformance::run(&device(driver.clone()), &device(Idle::default()), &options, |_, _, _| {});
    driver.launched()
}

#[test]
fn every_kernel_fits_and_attention_stays_in_the_megakernel() {
    let (small, ample) = (launches(SM_BYTES), launches(2 * SM_BYTES));
    for &(kernel, bytes) in &small {
        assert!(bytes <= BLOCK_BYTES, "{kernel} takes {bytes} bytes");
    }
    let megakernels =
        |all: &[(&str, usize)]| all.iter().filter(|(kernel, _)| *kernel == "megakernel").count();
    assert!(megakernels(&ample) > 0);
    assert_eq!(megakernels(&small), megakernels(&ample));
}
