//! Shares out places in the provider's send queue, so that slow peers cannot starve the others.

/// A number of places, of which the last half go one to a peer.
pub(crate) struct Share {
    free: usize,
    reserved: usize,
    held: Vec<u32>,
}

impl Share {
    pub fn new(places: usize, peers: usize) -> Self {
        Self { free: places.max(1), reserved: places / 2, held: vec![0; peers] }
    }

    #[inline]
    pub fn admits(&self, peer: usize) -> bool {
        self.free > if self.held[peer] == 0 { 0 } else { self.reserved }
    }

    #[inline]
    pub fn take(&mut self, peer: usize) {
        self.free -= 1;
        self.held[peer] += 1;
    }

    #[inline]
    pub fn give_back(&mut self, peer: usize) {
        self.free += 1;
        self.held[peer] -= 1;
    }
}
