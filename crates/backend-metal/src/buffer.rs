//! Names for a program's buffers, which providers use before those buffers exist.

/// Every adapter accepts a binding that starts at a multiple of this many bytes.
pub(crate) const BINDING_ALIGNMENT: usize = 256;
/// The size of an `f32` or a `u32`.
pub(crate) const WORD_BYTES: usize = 4;
/// The size of a `vec4f`, the widest element that a kernel loads.
pub(crate) const VEC4_BYTES: usize = 16;
/// Every binding covers at least this many bytes, which must hold one element of its array.
pub(crate) const MIN_BINDING_BYTES: usize = 64;

/// One of a program's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferId(pub(crate) usize);

/// Every value that passes from one op to another.
pub(crate) const SCRATCH: BufferId = BufferId(0);
/// The encoded step.
pub(crate) const STEP_TABLE: BufferId = BufferId(1);
/// The token that each output chose.
pub(crate) const CHOSEN_TOKENS: BufferId = BufferId(2);
/// The log-probabilities that go with each output's token.
pub(crate) const LOGPROBS: BufferId = BufferId(3);
/// How many compute passes have run to their end.
pub(crate) const PASS_COUNT: BufferId = BufferId(4);

/// An array of equal units, such as cache blocks. It may be larger than one binding can cover, so it is cut into
/// slices, each of which is a buffer.
#[derive(Clone, Debug)]
pub(crate) struct SlicedBuffer {
    pub(crate) slices: Vec<BufferId>,
    pub(crate) units_per_slice: usize,
    pub(crate) unit_bytes: usize,
}

/// A place in a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Location {
    pub(crate) buffer: BufferId,
    /// In bytes.
    pub(crate) offset: u64,
}

impl SlicedBuffer {
    pub(crate) fn locate(&self, unit: usize) -> Location {
        Location {
            buffer: self.slices[unit / self.units_per_slice],
            offset: (unit % self.units_per_slice * self.unit_bytes) as u64,
        }
    }
}
