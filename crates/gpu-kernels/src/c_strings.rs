//! Lists of strings, as NVRTC and hipRTC take their headers and options.

use std::ffi::{CString, c_char, c_int};

use anyhow::Result;

/// A C array of C strings.
pub struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    pub fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Self> {
        let owners = texts.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners })
    }

    pub fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }

    pub fn as_ptr(&self) -> *const *const c_char {
        self.pointers.as_ptr()
    }
}
