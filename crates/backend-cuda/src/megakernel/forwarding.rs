//! Finds the phases whose results can reach the next phase ahead of the grid barrier. forwarding.cuh says how.

use celer_gpu_kernels::{Address, Tensor, kernel_struct};

/// While one is being sent to, another is being received from and a third is being cleared.
pub(super) const BUFFERS: usize = 3;
/// A larger value belongs to a long phase, to which the barrier matters little.
pub(super) const BUFFER_BYTES: usize = 1 << 20;
/// The zeroed memory that a program needs.
pub(super) const MEMORY_BYTES: usize = BUFFERS * BUFFER_BYTES;

kernel_struct! {
    #[derive(Default)]
    pub(super) struct ForwardedCopy {
        /// What is added to an address in the value, with wrapping. It is zero if there is no copy.
        offset: u64,
    }
}

/// The values of a phase that may be forwarded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ports {
    pub(crate) input: Option<Region>,
    /// Ahead of the barrier, the phase also reads a value that is not part of that.
    pub(crate) has_other_input: bool,
    /// The phase sends all of this.
    pub(crate) output: Option<Region>,
    /// It also writes a value that another phase might read in that way.
    pub(crate) has_other_output: bool,
}

/// The same columns of some rows of bf16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Region {
    start: u64,
    row_bytes: u64,
    pitch: u64,
    rows: usize,
}

impl Region {
    /// The first rows of a tensor, if they can be read as vectors of bf16.
    pub(crate) fn of(tensor: Tensor, rows: usize) -> Option<Self> {
        let bytes = |elements: usize| (elements * tensor.dtype.bytes()) as u64;
        let (row_bytes, pitch) = (bytes(tensor.width), bytes(tensor.stride));
        let region = Self { start: tensor.data.0, row_bytes, pitch, rows };
        tensor.is_aligned_bf16().then_some(region)
    }

    /// The narrowest region that has both, if they lie in the same rows.
    pub(crate) fn union(self, other: Self) -> Option<Self> {
        let start = self.start.min(other.start);
        let row_bytes = self.first_row_end().max(other.first_row_end()) - start;
        let same_rows = (self.pitch, self.rows) == (other.pitch, other.rows) && row_bytes <= self.pitch;
        same_rows.then_some(Self { start, row_bytes, ..self })
    }

    /// Whether an address may belong to the value whose columns these are.
    pub(crate) fn may_share_value(&self, address: Address) -> bool {
        (self.first_row_end().saturating_sub(self.pitch)..self.start + self.pitch).contains(&address.0)
    }

    fn first_row_end(&self) -> u64 {
        self.start + self.row_bytes
    }

    fn bytes(&self) -> usize {
        self.rows * self.pitch as usize
    }
}

/// A value that one phase forwards to the next.
#[derive(Clone, Copy, Default)]
pub(super) struct Link {
    pub(super) copy: ForwardedCopy,
    /// How much of its buffer is to be cleared afterwards.
    pub(super) bytes: usize,
}

/// What each phase of a launch receives. `memory` has [`MEMORY_BYTES`].
pub(super) fn links(phases: &[Ports], memory: Address) -> Vec<Link> {
    let link = |receiver: usize| {
        let (from, to) = (phases[receiver.checked_sub(1)?], phases[receiver]);
        let sent = from.output?;
        let sends_all = sent.union(to.input?) == Some(sent) && !(from.has_other_output && to.has_other_input);
        // The last phase would have no phase after it to clear the copy.
        let is_cleared = receiver + 1 < phases.len();
        let buffer = memory.plus(receiver % BUFFERS * BUFFER_BYTES);
        let copy = ForwardedCopy { offset: buffer.0.wrapping_sub(sent.start) };
        (sends_all && is_cleared && sent.bytes() <= BUFFER_BYTES)
            .then_some(Link { copy, bytes: sent.bytes() })
    };
    (0..phases.len()).map(|receiver| link(receiver).unwrap_or_default()).collect()
}

#[cfg(test)]
mod tests {
    use celer_core::DType;

    use super::*;

    const MEMORY: Address = Address(1 << 30);

    /// Some columns of a value that is 64 wide.
    fn columns(value: u64, first: usize, width: usize, rows: usize) -> Option<Region> {
        let data = Address(value << 32).plus(2 * first);
        Region::of(Tensor { width, ..Tensor::packed(data, 64, DType::Bf16) }, rows)
    }

    fn is_linked(from: Ports, to: Ports) -> bool {
        links(&[from, to, Ports::default()], MEMORY)[1].copy.offset != 0
    }

    fn is_forwarded(output: Option<Region>, input: Option<Region>) -> bool {
        is_linked(Ports { output, ..Ports::default() }, Ports { input, ..Ports::default() })
    }

    #[test]
    fn nothing_is_forwarded_to_a_phase_that_might_read_another_result_too_early() {
        let value = columns(1, 0, 64, 1);
        let plain = Ports { input: value, output: value, ..Ports::default() };
        let busy = Ports { has_other_input: true, has_other_output: true, ..plain };
        assert!(is_linked(plain, busy) && is_linked(busy, plain));
        assert!(!is_linked(busy, busy));
    }

    #[test]
    fn an_input_is_forwarded_only_if_all_of_it_is_sent() {
        let sent = columns(1, 8, 32, 4);
        assert!(is_forwarded(sent, sent));
        assert!(is_forwarded(sent, columns(1, 16, 24, 4)));
        for unsent in
            [columns(1, 0, 16, 4), columns(1, 16, 32, 4), columns(1, 8, 32, 5), columns(2, 8, 32, 4)]
        {
            assert!(!is_forwarded(sent, unsent), "{unsent:?}");
        }
    }

    #[test]
    fn only_aligned_bf16_that_fits_a_buffer_is_forwarded() {
        let most_rows = BUFFER_BYTES / 128;
        assert!(is_forwarded(columns(1, 0, 64, most_rows), columns(1, 0, 64, most_rows)));
        let floats = Region::of(Tensor::packed(Address(64), 64, DType::F32), 1);
        for region in [columns(1, 0, 64, most_rows + 1), columns(1, 4, 32, 1), floats] {
            assert!(!is_forwarded(region, region), "{region:?}");
        }
    }

    #[test]
    fn the_buffers_are_used_in_turn_and_the_last_phase_receives_nothing() {
        let value = columns(1, 0, 64, 1);
        let links = links(&[Ports { input: value, output: value, ..Ports::default() }; 6], MEMORY);
        let buffer = |link: &Link| {
            (link.bytes > 0)
                .then(|| (link.copy.offset.wrapping_add(1 << 32) - MEMORY.0) as usize / BUFFER_BYTES)
        };
        assert_eq!(
            Vec::from_iter(links.iter().map(buffer)),
            [None, Some(1), Some(2), Some(0), Some(1), None]
        );
    }
}
