//! Why an offer failed, in a form that fits the word that both ends read.

use crate::Reason;

/// A cause. [`Why::reason`] words it.
#[allow(missing_docs, reason = "the words below explain them")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Why {
    Declined,
    TooShort,
    Closed,
    CopiesOff,
    KernelDenies,
    KernelCannotReach,
    IpcOff,
    PlainHost,
    SmallIntoHost,
    NotExported,
    OtherBackend,
    NotMapped,
    CopyFailed,
    NoBounce,
    Layout,
}

/// In the order of [`Why`].
const REASONS: [&str; 15] = [
    "the receiver turned the offer down",
    "the offer is shorter than what was asked of it",
    "the peer has closed its transport",
    "cross-process copies are switched off",
    "the kernel forbids copies between processes",
    "the kernel cannot copy this memory between processes",
    "GPU IPC is switched off",
    "the GPU cannot reach the peer's ordinary host memory",
    "small messages into host memory are faster staged",
    "neither buffer can be exported to another process",
    "the two buffers belong to different GPU backends",
    "the driver refused to map the peer's buffer",
    "the GPU failed to copy between the two buffers",
    "no device bounce buffer could be had",
    "the layouts cannot be copied straight into each other",
];

impl Why {
    /// The cause as users read it.
    pub fn reason(self) -> Reason {
        Self::reason_of(self as usize)
    }

    pub(super) fn reason_of(code: usize) -> Reason {
        Reason(REASONS[code])
    }
}
