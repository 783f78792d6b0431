//! AMD's code object manager, which lists the processors that the compiler knows.

#![allow(non_camel_case_types)]

use std::ffi::{CStr, c_char, c_uint};
use std::path::PathBuf;
use std::ptr;

use anyhow::{Result, ensure};

use crate::library::{self, calls};

type amd_comgr_status_t = c_uint;

calls!(Api -> amd_comgr_status_t {
    fn amd_comgr_get_isa_count(*mut usize);
    fn amd_comgr_get_isa_name(usize, *mut *const c_char);
});

const SUCCESS: amd_comgr_status_t = 0;

/// The processors that the compiler knows, such as `gfx1151`.
pub(crate) fn processors(folders: &[PathBuf]) -> Result<Vec<&'static str>> {
    const FAILED: &str = "libamd_comgr did not list its targets";
    let library = library::load("libamd_comgr", [3, 2], folders)?;
    // SAFETY: the signatures are amd_comgr.h's.
    let api = unsafe { Api::of(library)? };

    let mut count = 0;
    // SAFETY: it writes the count.
    ensure!(unsafe { (api.amd_comgr_get_isa_count)(&mut count) } == SUCCESS, FAILED);
    let mut known = Vec::new();
    for index in 0..count {
        let mut pointer = ptr::null();
        // SAFETY: it writes a pointer to a static string.
        let name = unsafe {
            ensure!((api.amd_comgr_get_isa_name)(index, &mut pointer) == SUCCESS, FAILED);
            CStr::from_ptr(pointer).to_str()?
        };
        known.extend(name.strip_prefix("amdgcn-amd-amdhsa--"));
    }
    Ok(known)
}
