//! The choice of an instruction set at run time.

use celer_env_config::CpuLevel;

#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub(crate) enum Level {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon<false>),
    #[cfg(target_arch = "aarch64")]
    NeonI8mm(Neon<true>),
}

impl Level {
    /// The best one that `cap` allows.
    pub(crate) fn detect(cap: Option<CpuLevel>) -> Self {
        let found = match cap {
            #[cfg(target_arch = "x86_64")]
            None | Some(CpuLevel::Avx512) => {
                Avx512::detect().map(Self::Avx512).or(Avx2::detect().map(Self::Avx2))
            }
            #[cfg(target_arch = "x86_64")]
            Some(CpuLevel::Avx2) => Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            None | Some(CpuLevel::Neon) => {
                Neon::detect().map(Self::NeonI8mm).or(Neon::detect().map(Self::Neon))
            }
            _ => None,
        };
        found.unwrap_or(Self::Portable(Portable))
    }

    /// Its name as a [`CpuLevel`], and then its extensions.
    pub(crate) fn features(self) -> Vec<&'static str> {
        match self {
            Self::Portable(_) => vec!["portable"],
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => vec!["avx2"],
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(s) => ["avx512", "vnni"].into_iter().chain(s.with_bf16().map(|_| "bf16")).collect(),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => vec!["neon", "dotprod"],
            #[cfg(target_arch = "aarch64")]
            Self::NeonI8mm(_) => vec!["neon", "dotprod", "i8mm"],
        }
    }
}

/// Turns a generic `fn(impl Simd, &mut Loader, &Call)` into a [`Build`](crate::Build) function, which calls
/// the instance for the device's level.
macro_rules! with_simd {
    ($build:expr) => {
        |loader, call| match loader.level {
            $crate::simd::Level::Portable(s) => $build(s, loader, call),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx2(s) => $build(s, loader, call),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512(s) => $build(s, loader, call),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::Neon(s) => $build(s, loader, call),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::NeonI8mm(s) => $build(s, loader, call),
        }
    };
}
pub(crate) use with_simd;
