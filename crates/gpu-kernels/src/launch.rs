//! One launch of a kernel, described before anything is compiled.

use std::any::Any;
use std::borrow::Cow;

use anyhow::{Result, bail};
use celer_gpu_runtime::layout::{KernelStruct, KernelValue};

use crate::{KernelSource, Tensor};

/// The most rows in a step of a vision tower. Kernels count the elements of a value in 32 bits.
pub const MAX_PATCHES: usize = 1 << 16;
/// The widest wave of any GPU. A block that is a multiple of this wastes no lanes.
const WIDEST_WAVE: usize = 64;
/// The largest block of a kernel whose block size follows its input.
pub(crate) const MAX_THREADS: usize = 256;

/// The block size for work that could use `wanted` threads.
pub(crate) fn block_threads(wanted: usize) -> usize {
    wanted.next_multiple_of(WIDEST_WAVE).min(MAX_THREADS)
}

/// One launch of a kernel. [`KernelSource::launch`] makes it, and [`Self::args`] gives it its arguments.
pub struct Launch {
    pub kernel: KernelSource,
    /// The blocks along x, y and z.
    pub grid: [u32; 3],
    /// The threads in a block.
    pub threads: u32,
    /// Bytes of dynamic shared memory.
    pub shared: u32,
    /// The blocks along the grid's z run together and can read each other's shared memory.
    pub clustered: bool,
    /// All the blocks run at once, so they may wait for each other.
    pub cooperative: bool,
    /// A [linker](crate::Linker) may run the kernel as a function inside another one. See [`Self::inlinable`].
    pub inlinable: bool,
    /// A linker may run each of its blocks several times, even at once. See [`Self::replicable`].
    pub replicable: bool,
    /// The result that the kernel offers to the next, if any. See [`Self::forwards`].
    pub forwarded: Option<Forwarded>,
    /// The value of each of the kernel's parameters. Nearly every kernel has just one, its argument struct.
    pub args: Vec<Arg>,
    /// Its name in a profile, if that is more than its kernel's.
    pub(crate) label: Option<String>,
    pub(crate) attachment: Option<Box<dyn Any + Send>>,
}

/// Some rows of a result that a kernel offers to the next.
#[derive(Clone, Copy)]
pub struct Forwarded {
    pub result: Tensor,
    pub rows: usize,
    /// The kernel also writes a value that the next one might read.
    pub has_other_results: bool,
}

/// The value of one of a kernel's parameters.
pub enum Arg {
    Bytes(Vec<u8>),
    /// One that is made at the launch, such as a tensor map, which only the driver can encode.
    Deferred(Box<dyn Fn() -> Result<Vec<u8>> + Send>),
    /// The address of a copy of these bytes in device memory, for what is too large to be a parameter. It is
    /// replaced by that address before the launch reaches a stream.
    Table(Vec<u8>),
}

impl Arg {
    pub fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        match self {
            Self::Bytes(bytes) => Ok(bytes.into()),
            Self::Deferred(make) => make().map(Cow::Owned),
            Self::Table(_) => bail!("a table has not been uploaded"),
        }
    }
}

impl<T: KernelValue> From<T> for Arg {
    fn from(value: T) -> Self {
        Self::Bytes(value.to_bytes())
    }
}

impl KernelSource {
    /// A launch with a grid of blocks, each of this many threads. It has no arguments yet.
    pub fn launch(&self, grid: [usize; 3], threads: usize) -> Launch {
        Launch {
            kernel: self.clone(),
            grid: grid.map(|blocks| blocks as u32),
            threads: threads as u32,
            shared: 0,
            clustered: false,
            cooperative: false,
            inlinable: false,
            replicable: false,
            forwarded: None,
            args: Vec::new(),
            label: None,
            attachment: None,
        }
    }
}

impl Launch {
    /// Gives each block this much dynamic shared memory, which `DYNAMIC_SHARED` names in the kernel.
    pub fn shared(self, bytes: usize) -> Self {
        Self { shared: bytes as u32, ..self }
    }

    /// Lets a [linker](crate::Linker) run the kernel as a function inside another one. That suits a short kernel
    /// with one argument struct and little shared memory, whose blocks never wait for each other, and in which no
    /// thread returns while others still have a barrier to reach.
    pub fn inlinable(self) -> Self {
        Self { inlinable: true, ..self }
    }

    /// Lets a linker run the whole grid wherever its results are needed, which is quicker than passing them on. That
    /// suits a very short [inlinable](Self::inlinable) kernel that reads nothing that it writes.
    pub fn replicable(self) -> Self {
        Self { replicable: true, ..self }
    }

    /// Says that an [inlinable](Self::inlinable) kernel calls `forward_result` with every element in these rows of a
    /// result, which is its only one. A linker may then pass them straight to the next kernel.
    pub fn forwards(self, result: Tensor, rows: usize) -> Self {
        self.forwards_one_of(1, result, rows)
    }

    /// The same for a kernel that has this many results.
    pub fn forwards_one_of(self, results: usize, result: Tensor, rows: usize) -> Self {
        Self { forwarded: Some(Forwarded { result, rows, has_other_results: results > 1 }), ..self }
    }

    /// Leaves a value for the backend's own linker, which this crate doesn't look at.
    pub fn attach(self, attachment: impl Any + Send) -> Self {
        Self { attachment: Some(Box::new(attachment)), ..self }
    }

    /// What was attached, if it has this type.
    pub fn attachment<T: Any>(&self) -> Option<&T> {
        self.attachment.as_ref()?.downcast_ref()
    }

    /// Passes the kernel's argument struct, and declares that struct to the compiler.
    pub fn args<T: KernelStruct>(self, args: T) -> Self {
        Self { kernel: self.kernel.declare::<T>(), ..self }.arg(args)
    }

    /// Adds a further parameter, for what can't be a field of the argument struct, such as a tensor map.
    pub fn arg(mut self, value: impl Into<Arg>) -> Self {
        self.args.push(value.into());
        self
    }
}
