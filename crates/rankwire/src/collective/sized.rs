//! Collectives that size their own output: one call moves the lengths, and a second the bytes.
//!
//! Both take their places among the communicator's calls at the start, so that collectives which are
//! started later keep one order on all ranks.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::launch::Background;
use super::task::{Arguments, Task};
use crate::buffer::{Lend, LendMut, Room};
use crate::communicator::Context;
use crate::progress::{Activity, Purpose, Step, Worker};
use crate::request::Held;
use crate::{Communicator, Error, Operation, Request, Result, Status};

/// Who sends to whom. A number is the root.
#[derive(Clone, Copy)]
pub(super) enum Shape {
    Broadcast(usize),
    Gather(usize),
    Allgather,
    Scatter(usize),
    Alltoall,
}

impl Shape {
    /// How many blocks a rank sends, and how many it receives.
    fn counts(self, rank: usize, size: usize) -> [usize; 2] {
        let at = |root, count| if rank == root { count } else { 0 };
        match self {
            Self::Broadcast(root) => [at(root, 1), 1],
            Self::Gather(root) => [1, at(root, size)],
            Self::Allgather => [1, size],
            Self::Scatter(root) => [at(root, size), 1],
            Self::Alltoall => [size, size],
        }
    }

    /// Lends the buffers, which must then stay until the call has ended. Without `ranges` of each,
    /// all blocks have one length.
    fn describe(
        self,
        (task, context): (&mut Task, &Context),
        (input, output): (&[u8], &mut [u8]),
        ranges: Option<[&[Range<usize>]; 2]>,
    ) -> Result<()> {
        let input = (!matches!(self, Self::Broadcast(_))).then(|| input.lend()).transpose()?;
        let arguments: Arguments<'_> = task.lend(context, [input, Some(output.lend_mut()?)], 1);
        let [sent, received] = [0, 1].map(|side| ranges.map(|ranges| ranges[side]));
        match self {
            Self::Broadcast(root) => arguments.broadcast(root),
            Self::Gather(root) => arguments.gather(received, root),
            Self::Allgather => arguments.allgather(received),
            Self::Scatter(root) => arguments.scatter(sent, root),
            Self::Alltoall => arguments.alltoall(ranges),
        }
    }
}

/// Blocks of bytes, side by side.
#[derive(Default)]
struct Blocks {
    bytes: Vec<u8>,
    lens: Vec<usize>,
}

impl Blocks {
    fn ranges(&self) -> Vec<Range<usize>> {
        let mut end = 0;
        let next = |&len: &usize| {
            end += len;
            end - len..end
        };
        self.lens.iter().map(next).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    Lengths,
    Bytes,
}

struct Exchange {
    shape: Shape,
    stage: Stage,
    of_lengths: Background,
    of_bytes: Background,
    sent: Blocks,
    received: Blocks,
    /// Takes what was received, at the end.
    result: Arc<OnceLock<Blocks>>,
}

impl Exchange {
    /// Makes room for the bytes, and describes their call.
    fn follow_lengths(&mut self, outcome: Result<Status>) {
        let Self { shape, sent, received, .. } = self;
        self.of_bytes.describe(|task, context| {
            outcome.map_err(Error::into_cause)?;
            let total = received.lens.iter().fold(0_usize, |sum, &len| sum.saturating_add(len));
            received.bytes = match shape {
                Shape::Broadcast(root) if *root == context.rank => std::mem::take(&mut sent.bytes),
                _ => Room::new(total)?.0,
            };
            let ranges = [sent.ranges(), received.ranges()];
            let buffers = (&sent.bytes[..], &mut received.bytes[..]);
            shape.describe((task, context), buffers, Some([&ranges[0], &ranges[1]]))
        });
    }
}

impl Activity for Exchange {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        if self.stage != Stage::Bytes {
            let step = self.of_lengths.advance(worker);
            if std::mem::replace(&mut self.stage, Stage::Lengths) == Stage::New {
                self.of_bytes.reserve(worker);
            }
            let Step::Done(outcome) = step else { return step };
            self.follow_lengths(outcome);
            self.stage = Stage::Bytes;
        }
        let step = self.of_bytes.advance(worker);
        if let Step::Done(_) = step {
            self.result.get_or_init(|| std::mem::take(&mut self.received));
        }
        step
    }

    fn purpose(&self) -> Option<Purpose> {
        self.of_lengths.purpose()
    }
}

impl Communicator {
    /// Starts a collective of blocks of any lengths, and gives each that arrived to `decode`.
    ///
    /// `encode` makes this rank's block of each index, of which it has `count`. Neither is looked at
    /// on a rank that sends nothing.
    pub(super) fn start_sized<B: AsRef<[u8]>, T: 'static, R: 'static>(
        &self,
        (name, shape): (&'static str, Shape),
        (count, encode): (usize, impl Fn(usize) -> Result<B>),
        decode: fn(&[u8]) -> Result<T>,
        collect: fn(Vec<T>) -> R,
    ) -> Operation<R> {
        if let Err(error) = self.refuse_inter(name) {
            return Operation::failed(error);
        }
        let (rank, mut sent) = (self.rank(), Blocks::default());
        let [sends, receives] = shape.counts(rank, self.size());
        let mut received = Blocks { bytes: Vec::new(), lens: vec![0; receives] };
        let of_lengths = self.background(name, |task| {
            if sends > 0 && count != sends {
                return Err(Error::invalid(match shape {
                    Shape::Broadcast(_) => "the root has passed `None`; give it the value".into(),
                    _ => format!("the input has {count} parts; give one for each of {sends} ranks"),
                }));
            }
            for index in 0..sends {
                let block = encode(index)?;
                sent.bytes.extend_from_slice(block.as_ref());
                sent.lens.push(block.as_ref().len());
            }
            if let Shape::Broadcast(_) = shape {
                received.lens[0] = sent.bytes.len();
            }
            let lens =
                (bytemuck::cast_slice(&sent.lens), bytemuck::cast_slice_mut(&mut received.lens));
            shape.describe((task, &self.context), lens, None)
        });
        let (of_bytes, result) = (self.background(name, |_| Ok(())), Arc::<OnceLock<_>>::default());
        let (stage, shared) = (Stage::New, Arc::clone(&result));
        let work = Exchange { shape, stage, of_lengths, of_bytes, sent, received, result: shared };
        let request = Request::start(Held::new((), false), &self.context, Box::new(work));
        Operation::new(request, move |request| {
            request.wait()?;
            let blocks: &Blocks = result.get().expect("the exchange has ended");
            let decode_block = |(index, range): (usize, Range<usize>)| {
                let sender = match shape {
                    Shape::Broadcast(root) | Shape::Scatter(root) => root,
                    _ => index,
                };
                decode(&blocks.bytes[range]).map_err(|error| {
                    error.during(format_args!("rank {rank}: {name}: the part from rank {sender}"))
                })
            };
            let decoded = blocks.ranges().into_iter().enumerate().map(decode_block);
            decoded.collect::<Result<_>>().map(collect)
        })
    }
}

/// The block of a call in which a rank receives one.
pub(super) fn only<T>(mut blocks: Vec<T>) -> T {
    blocks.pop().expect("there is one block")
}
