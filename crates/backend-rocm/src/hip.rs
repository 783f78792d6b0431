//! The part of HIP's C interface that is used, declared once.
//!
//! The calls are found in the library at run time. With the `hip-sys` feature they are linked instead, and
//! each signature and constant must then agree with that crate's for this one to compile.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulonglong, c_void};
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use libloading::Library;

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

        pub(crate) struct Api {
            $(pub(crate) $function: unsafe extern "C" fn($($parameter),*) -> result!($($result,)? Status),)*
            pub(crate) hipGetDevicePropertiesR0600: GetProperties,
        }

        #[cfg(not(feature = "hip-sys"))]
        impl Api {
            pub(crate) fn find(folders: &[PathBuf]) -> Result<Self> {
                let library = load("libamdhip64", [7, 6], folders)?;
                // SAFETY: the signatures are those of HIP 6 and 7, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        $($function: *library.get(stringify!($function))?,)*
                        hipGetDevicePropertiesR0600: *library.get("hipGetDevicePropertiesR0600")?,
                    })
                }
            }
        }

        #[cfg(feature = "hip-sys")]
        mod linked {
            use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

            use hip_sys::hiprt::{self, hipError_t, $($type),*};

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
                            let theirs: unsafe extern "C" fn($($parameter),*) -> result!($($result,)? hipError_t) =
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

/// The first of its types.
macro_rules! result {
    ($first:ty $(, $default:ty)?) => {
        $first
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
type GetProperties = unsafe extern "C" fn(*mut Properties, c_int) -> Status;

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

/// Looks in `folders`, then on the loader's path, then in ROCm's usual place. The library stays loaded for
/// good, since HIP's threads and exit handlers outlive any device.
pub(crate) fn load(stem: &str, versions: [u8; 2], folders: &[PathBuf]) -> Result<&'static Library> {
    for folder in folders.iter().map(PathBuf::as_path).chain(["", "/opt/rocm/lib"].map(Path::new)) {
        for version in versions {
            let path = folder.join(format!("{stem}.so.{version}"));
            // SAFETY: loading one of ROCm's libraries runs only its own initialisers.
            match unsafe { Library::new(&path) } {
                Ok(library) => return Ok(Box::leak(Box::new(library))),
                Err(error) if path.is_file() => {
                    return Err(anyhow!(error).context(format!("{} does not load", path.display())));
                }
                Err(_) => {}
            }
        }
    }
    bail!("ROCm 6 or 7 is not installed ({stem} was not found); if it is somewhere unusual, set ROCM_PATH")
}

/// A C string in a buffer of fixed size.
pub(crate) fn text(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}
