//! Memory that one rank makes and others of its node map, for a use of their own.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use rankwire_core::SharedMemory;
use rustix::io::Result;

use crate::descriptors::Label;
use crate::node::Node;
use crate::region::{self, Region};

/// It keeps no descriptor, so the memory goes when its last mapping does.
struct Mapping(Region);

impl SharedMemory for Mapping {
    fn address(&self) -> usize {
        self.0.address()
    }

    fn reserve(&mut self, range: Range<usize>) -> bool {
        self.0.prefault(range.start, range.len())
    }
}

fn map_file(file: &OwnedFd, len: usize) -> Result<Box<dyn SharedMemory>> {
    Ok(Box::new(Mapping(Region::map(file.as_fd(), 0, len)?)))
}

/// Makes the memory, and leaves its file with each of the `members`.
pub fn share(
    node: &Node,
    key: u64,
    len: usize,
    mut members: impl Iterator<Item = usize>,
) -> Result<Box<dyn SharedMemory>> {
    let file = region::memory_file("rankwire-collectives")?;
    region::resize(file.as_fd(), len)?;
    let memory = map_file(&file, len)?;
    members
        .try_for_each(|member| node.send(member, Label::Shared(key), file.as_fd()))
        .map(|()| memory)
}

pub fn map(node: &mut Node, owner: usize, key: u64, len: usize) -> Option<Box<dyn SharedMemory>> {
    let file = node.take_descriptor(owner, Label::Shared(key))?;
    // Touching a page past the file's end would be a bus error.
    (rustix::fs::fstat(&file).ok()?.st_size as usize == len).then(|| map_file(&file, len).ok())?
}
