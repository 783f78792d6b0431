//! What NVRTC is asked to compile for, given the GPU and the architectures that it knows.

use std::fmt;

use crate::hardware::OLDEST_ARCHITECTURE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Code {
    /// Machine code for the GPU's own architecture.
    Cubin,
    /// Assembly for an earlier architecture, which the driver compiles for any later one as it loads it.
    Ptx,
}

/// It displays as the value of `--gpu-architecture`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    pub(super) code: Code,
    /// The kernels use sm_90a's instructions.
    pub(super) hopper: bool,
    architecture: u32,
}

impl Target {
    /// The best target for a GPU of the compute capability `gpu`, if any of the `supported` ones can run on it.
    pub(super) fn choose(gpu: u32, hopper: bool, supported: &[u32]) -> Option<Self> {
        if supported.contains(&gpu) {
            return Some(Self { code: Code::Cubin, hopper, architecture: gpu });
        }
        // No earlier architecture has sm_90a's instructions.
        if hopper {
            return None;
        }
        let earlier = supported.iter().copied().filter(|known| (OLDEST_ARCHITECTURE..gpu).contains(known));
        Some(Self { code: Code::Ptx, hopper, architecture: earlier.max()? })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            Code::Cubin => write!(f, "sm_{}{}", self.architecture, if self.hopper { "a" } else { "" }),
            Code::Ptx => write!(f, "compute_{}", self.architecture),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_that_nvrtc_lacks_gets_ptx_for_the_latest_earlier_one() {
        let target = |gpu, hopper, supported: &[u32]| {
            Target::choose(gpu, hopper, supported).map(|found| found.to_string())
        };
        let before_blackwell = &[75, 80, 86, 89, 90];
        let with_blackwell = &[75, 80, 86, 89, 90, 100, 101, 120];
        assert_eq!(target(90, true, before_blackwell).unwrap(), "sm_90a");
        assert_eq!(target(120, false, with_blackwell).unwrap(), "sm_120");
        assert_eq!(target(120, false, before_blackwell).unwrap(), "compute_90");
        assert_eq!(target(103, false, with_blackwell).unwrap(), "compute_101");
        assert_eq!(target(90, true, &[80, 89]), None);
        assert_eq!(target(86, false, &[75, 90]), None);
    }
}
