//! One launch of a kernel, described before anything is compiled.

use std::borrow::Cow;

use anyhow::Result;
use bytemuck::Pod;

use crate::Kernel;

pub struct Launch {
    pub kernel: Kernel,
    pub grid: [u32; 3],
    pub threads: u32,
    /// Bytes of dynamic shared memory.
    pub shared: u32,
    /// The blocks along the grid's z run together and can read each other's shared memory.
    pub clustered: bool,
    pub args: Vec<Arg>,
    /// The op that it serves, and the widths of its first input and output.
    pub(crate) purpose: Option<(&'static str, [usize; 2])>,
}

pub enum Arg {
    Bytes(Vec<u8>),
    /// One that only the driver can make, such as a tensor map.
    FromDriver(Box<dyn Fn() -> Result<Vec<u8>> + Send>),
}

impl Arg {
    pub fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        match self {
            Self::Bytes(bytes) => Ok(bytes.into()),
            Self::FromDriver(make) => make().map(Cow::Owned),
        }
    }
}

impl<T: Pod> From<T> for Arg {
    fn from(value: T) -> Self {
        Self::Bytes(bytemuck::bytes_of(&value).to_vec())
    }
}

impl Kernel {
    pub fn launch(&self, grid: [usize; 3], threads: usize) -> Launch {
        let (grid, threads) = (grid.map(|blocks| blocks as u32), threads as u32);
        Launch {
            kernel: self.clone(),
            grid,
            threads,
            shared: 0,
            clustered: false,
            args: Vec::new(),
            purpose: None,
        }
    }
}

impl Launch {
    pub fn shared(self, bytes: usize) -> Self {
        Self { shared: bytes as u32, ..self }
    }

    /// Adds the next argument, whose layout must be that of the kernel's parameter.
    pub fn arg(mut self, value: impl Into<Arg>) -> Self {
        self.args.push(value.into());
        self
    }

    /// Its name in a profile.
    pub(crate) fn label(&self) -> String {
        match self.purpose {
            Some((op, [from, to])) => format!("{op} {from}->{to} ({})", self.kernel.entry),
            None => self.kernel.entry.to_owned(),
        }
    }

    /// Adds an `int`.
    pub fn int(self, value: usize) -> Self {
        self.arg(value as i32)
    }
}
