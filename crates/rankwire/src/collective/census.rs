//! How ranks agree where a large reduction is combined, when none knows the others' memory.
//!
//! Each rank fills in a census, and an allreduce keeps the maximum of every word.

use bytemuck::{Pod, Zeroable};
use gpu_mem::{Device, Element, Operation};
use rankwire_core::collective::{Call, Collective, Placement, Reduction, Share};

use super::reducer::Combiner;

/// A number and its complement, whose maxima show whether all ranks gave the same.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Vote([u64; 2]);

impl Vote {
    fn new(number: u64) -> Self {
        Self([number, !number])
    }

    fn is_unanimous(self) -> bool {
        self.0[0] == !self.0[1]
    }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Census {
    /// The reduction's length, of which a tag holds only a digest.
    len: Vote,
    /// The name of the rank's GPU, or zeros.
    gpu: [Vote; 2],
    uses_gpu: u64,
    /// The rank's claim to lead, above its number.
    claim: u64,
}

impl Census {
    pub const COMBINER: Combiner = Combiner::BuiltIn(Element::U64, Operation::Max);

    /// One rank's answers. `gpu` is where it would combine.
    pub fn new(len: usize, gpu: Option<&Device>) -> Self {
        let name: [u64; 2] = bytemuck::cast(gpu.map(Device::uuid).unwrap_or_default().0);
        Self {
            len: Vote::new(len as u64),
            gpu: name.map(Vote::new),
            uses_gpu: gpu.is_some().into(),
            claim: 0,
        }
    }

    /// The rank that already makes the device copies of most pairs should run the kernels too, so
    /// that the GPU stays with one process. `turns` counts this rank's.
    pub fn claim_lead(&mut self, rank: usize, turns: usize) {
        self.claim = (turns as u64) << 32 | rank as u64;
    }

    /// The allreduce that takes it.
    pub fn call() -> Call {
        let (len, element) = (size_of::<Self>(), size_of::<u64>());
        let reduction = Reduction { share: Share::All, len, element, commutes: true, operation: 0 };
        Call::new(Collective::Reduce(reduction), false)
    }

    /// What follows from all ranks' answers. `None` if they differ on the length.
    pub fn placement(&self, is_one_node: bool) -> Option<Placement> {
        self.len.is_unanimous().then_some(if self.uses_gpu == 0 {
            Placement::Host
        } else if is_one_node && self.gpu.iter().all(|vote| vote.is_unanimous()) {
            Placement::OneGpu { leader: self.claim as u32 as usize }
        } else {
            Placement::Gpus
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The placement for ranks with these lengths and GPUs, where GPU 0 is none.
    fn agreed(ranks: &[(u64, u64)], is_one_node: bool) -> Option<Placement> {
        let mut total = Census::default();
        for &(len, gpu) in ranks {
            let (len, uses_gpu) = (Vote::new(len), (gpu != 0).into());
            let own = Census { len, gpu: [Vote::new(0), Vote::new(gpu)], uses_gpu, claim: 0 };
            let words = bytemuck::cast_slice_mut::<_, u64>(std::slice::from_mut(&mut total));
            words
                .iter_mut()
                .zip(bytemuck::cast_slice::<_, u64>(&[own]))
                .for_each(|(a, b)| *a = *b.max(a));
        }
        total.placement(is_one_node)
    }

    #[test]
    fn one_rank_leads_only_if_all_share_its_gpu() {
        assert!(matches!(agreed(&[(9, 5), (9, 5)], true), Some(Placement::OneGpu { .. })));
        assert_eq!(agreed(&[(9, 5), (9, 5)], false), Some(Placement::Gpus));
        assert_eq!(agreed(&[(9, 5), (9, 6)], true), Some(Placement::Gpus));
        assert_eq!(agreed(&[(9, 5), (9, 0)], true), Some(Placement::Gpus));
        assert_eq!(agreed(&[(9, 0), (9, 0)], true), Some(Placement::Host));
        assert_eq!(agreed(&[(9, 0), (8, 0)], true), None);
    }
}
