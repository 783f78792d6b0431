//! The part of HIP's C interface that is used, declared once.
//!
//! The calls are found in the library at run time. With the `hip-sys` feature they are linked instead, and
//! each signature and constant must then agree with that crate's for this one to compile.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulonglong, c_void};
use std::mem::MaybeUninit;

use anyhow::{Result, anyhow};

use crate::library::calls;

/// `hipError_t`. An integer, because newer runtimes give codes that hip-sys's enum lacks.
pub(crate) type Status = u32;

macro_rules! declare {
    (
        $(type $type:ident = $ours:ty;)*
        $(const $constant:ident $(in $enum:ident)? = $value:literal;)*
        $(fn $function:ident($($parameter:ty),*) $(-> $result:ty)?;)*
    ) => {
        $(pub(crate) type $type = $ours;)*
        $(pub(crate) const $constant: u32 = $value;)*

        /// Expressions of C, and the values that they have here.
        #[cfg(test)]
        pub(crate) const VALUES: &[(&str, usize)] = &[
            $((concat!("sizeof(", stringify!($type), ")"), size_of::<$type>()),)*
            $((stringify!($constant), $constant as usize),)*
        ];

        calls!(Api -> hipError_t {
            $(fn $function($($parameter),*) $(-> $result)?;)*
            fn hipGetDevicePropertiesR0600(*mut Properties, c_int);
        });

        #[cfg(not(feature = "hip-sys"))]
        impl Api {
            pub(crate) fn find(folders: &[std::path::PathBuf]) -> Result<Self> {
                // SAFETY: the signatures are those of HIP 6 and 7.
                unsafe { Self::of(crate::library::load("libamdhip64", [7, 6], folders)?) }
            }
        }

        #[cfg(feature = "hip-sys")]
        mod linked {
            use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

            use hip_sys::hiprt::{self, hipError_t, $($type),*};

            use crate::library::first;

            $(const _: () = assert!(size_of::<$type>() == size_of::<super::$type>());)*
            $(const _: () = assert!(hiprt::$($enum::)?$constant as u32 == super::$constant);)*
            const _: () = assert!(size_of::<hipError_t>() == size_of::<super::Status>());

            // It is newer than hip-sys.
            unsafe extern "C" {
                fn hipGetDevicePropertiesR0600(properties: *mut super::Properties, device: c_int) -> super::Status;
            }

            impl super::Api {
                #[allow(clippy::missing_transmute_annotations, clippy::useless_transmute, clippy::unnecessary_wraps)]
                pub(crate) fn find(_: &[std::path::PathBuf]) -> anyhow::Result<Self> {
                    Ok(Self {
                        $($function: {
                            let theirs: unsafe extern "C" fn($($parameter),*) -> first!($($result,)? hipError_t) =
                                hiprt::$function;
                            // SAFETY: the two differ only in integers for enums, and untyped handles for typed.
                            unsafe { std::mem::transmute(theirs) }
                        },)*
                        hipGetDevicePropertiesR0600,
                    })
                }
            }
        }
    };
}

declare! {
    type hipStream_t = *mut c_void;
    type hipEvent_t = *mut c_void;
    type hipGraph_t = *mut c_void;
    type hipGraphExec_t = *mut c_void;
    type hipModule_t = *mut c_void;
    type hipFunction_t = *mut c_void;
    type hipDeviceAttribute_t = u32;
    type hipMemcpyKind = u32;
    type hipStreamCaptureMode = u32;

    const hipSuccess in hipError_t = 0;
    const hipErrorOutOfMemory in hipError_t = 2;
    const hipErrorNoDevice in hipError_t = 100;
    const hipErrorNotReady in hipError_t = 600;
    const hipDeviceAttributeIntegrated in hipDeviceAttribute_t = 16;
    const hipDeviceAttributeMultiprocessorCount in hipDeviceAttribute_t = 63;
    const hipDeviceAttributeMaxSharedMemoryPerBlock in hipDeviceAttribute_t = 74;
    const hipDeviceAttributeWarpSize in hipDeviceAttribute_t = 87;
    const hipMemcpyHostToDevice in hipMemcpyKind = 1;
    const hipMemcpyDeviceToHost in hipMemcpyKind = 2;
    const hipMemcpyDeviceToDevice in hipMemcpyKind = 3;
    const hipStreamCaptureModeRelaxed in hipStreamCaptureMode = 2;
    const hipStreamNonBlocking = 1;
    const hipEventDefault = 0;
    const hipEventDisableTiming = 2;
    const hipDeviceMallocFinegrained = 1;
    const hipMemAttachGlobal = 1;
    const hipHostMallocDefault = 0;

    fn hipInit(c_uint);
    fn hipRuntimeGetVersion(*mut c_int);
    fn hipGetErrorString(hipError_t) -> *const c_char;
    fn hipGetDeviceCount(*mut c_int);
    fn hipSetDevice(c_int);
    fn hipDeviceGetAttribute(*mut c_int, hipDeviceAttribute_t, c_int);
    fn hipDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    fn hipMemGetInfo(*mut usize, *mut usize);
    fn hipMalloc(*mut *mut c_void, usize);
    fn hipExtMallocWithFlags(*mut *mut c_void, usize, c_uint);
    fn hipMallocManaged(*mut *mut c_void, usize, c_uint);
    fn hipFree(*mut c_void);
    fn hipHostMalloc(*mut *mut c_void, usize, c_uint);
    fn hipHostFree(*mut c_void);
    fn hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t);
    fn hipMemsetAsync(*mut c_void, c_int, usize, hipStream_t);
    fn hipStreamCreateWithFlags(*mut hipStream_t, c_uint);
    fn hipStreamSynchronize(hipStream_t);
    fn hipStreamQuery(hipStream_t);
    fn hipStreamDestroy(hipStream_t);
    fn hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode);
    fn hipStreamEndCapture(hipStream_t, *mut hipGraph_t);
    fn hipEventCreateWithFlags(*mut hipEvent_t, c_uint);
    fn hipEventRecord(hipEvent_t, hipStream_t);
    fn hipEventQuery(hipEvent_t);
    fn hipEventSynchronize(hipEvent_t);
    fn hipEventElapsedTime(*mut f32, hipEvent_t, hipEvent_t);
    fn hipEventDestroy(hipEvent_t);
    fn hipModuleLoadData(*mut hipModule_t, *const c_void);
    fn hipModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char);
    fn hipModuleLaunchKernel(
        hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, hipStream_t,
        *mut *mut c_void, *mut *mut c_void
    );
    fn hipModuleUnload(hipModule_t);
    fn hipGraphInstantiateWithFlags(*mut hipGraphExec_t, hipGraph_t, c_ulonglong);
    fn hipGraphLaunch(hipGraphExec_t, hipStream_t);
    fn hipGraphExecDestroy(hipGraphExec_t);
    fn hipGraphDestroy(hipGraph_t);
}

type hipError_t = Status;

/// `hipDeviceProp_tR0600`, whose layout is fixed from HIP 6.0 on. hip-sys has only the older one.
#[repr(C, align(8))]
pub(crate) struct Properties {
    pub(crate) name: [u8; 256],
    _between: [u8; 904],
    pub(crate) gcnArchName: [u8; 256],
    _rest: [u8; 56],
}

impl Api {
    /// Turns a status into an error that reads well.
    pub(crate) fn check(&self, status: Status) -> Result<()> {
        if status == hipSuccess {
            return Ok(());
        }
        // SAFETY: it gives a static string for any code.
        let text = unsafe { CStr::from_ptr((self.hipGetErrorString)(status)) };
        Err(anyhow!("{} (HIP error {status})", text.to_string_lossy()))
    }

    /// What a call writes through its pointer. `T` is plain data, for which zero is a value.
    ///
    /// # Safety
    /// Whatever `call` writes is a valid `T`.
    pub(crate) unsafe fn output<T>(&self, call: impl FnOnce(*mut T) -> Status) -> Result<T> {
        let mut value = MaybeUninit::zeroed();
        self.check(call(value.as_mut_ptr()))?;
        // SAFETY: the caller's promise.
        Ok(unsafe { value.assume_init() })
    }
}
