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

pub(crate) fn processors(folders: &[PathBuf]) -> Result<Vec<&'static str>> {
    const FAILED: &str = "libamd_comgr did not list its targets";
    let (library, mut count, mut known) = (library::load("libamd_comgr", [3, 2], folders)?, 0, Vec::new());
    // SAFETY: the signatures are amd_comgr.h's, and each name is a static string.
    unsafe {
        let api = Api::of(library)?;
        ensure!((api.amd_comgr_get_isa_count)(&mut count) == 0, FAILED);
        for index in 0..count {
            let mut name = ptr::null();
            ensure!((api.amd_comgr_get_isa_name)(index, &mut name) == 0, FAILED);
            known.extend(CStr::from_ptr(name).to_str()?.strip_prefix("amdgcn-amd-amdhsa--"));
        }
    }
    Ok(known)
}
