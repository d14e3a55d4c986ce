//! How ranks agree where a large reduction is combined, when none knows the others' memory.
//!
//! Each rank fills in a census, and an allreduce keeps the maximum of every word.

use bytemuck::{Pod, Zeroable};
use gpu_mem::{Element, Operation};
use rankwire_core::collective::{Call, Collective, Placement, Reduction, Share};

use super::dissent::mismatch;
use super::reducer::Combiner;
use crate::Error;

/// The low bits of the vote on a call, which hold its length and nothing of its signature.
const LENGTH_BITS: u32 = 48;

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

/// How a rank would like to combine.
#[derive(Clone, Copy)]
pub(super) enum Wish {
    /// On its CPU.
    Host,
    /// On its CPU, and it reaches some rank over a network.
    Network,
    /// On the GPU with this name. It makes the device copies of `turns` of its pairs.
    Gpu { name: [u64; 2], turns: usize },
}

/// Short enough to share a cache line with its envelope.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Census {
    /// The reduction's length and signature, which its tag does not hold.
    call: Vote,
    /// A digest of the GPU's name, or 0.
    means: Vote,
    /// The rank's claim to lead, above its number. Without a GPU, whether it uses a network.
    claim: u64,
}

impl Census {
    pub const COMBINER: Combiner = Combiner::BuiltIn(Element::U64, Operation::Max);

    /// One rank's answers.
    pub fn new(len: usize, signature: u32, rank: usize, wish: Wish) -> Self {
        let (means, claim) = match wish {
            Wish::Host => (0, 0),
            Wish::Network => (0, 1),
            // The rank that already makes the device copies of most pairs should run the kernels
            // too, so that the GPU stays with one process.
            Wish::Gpu { name, turns } => {
                (name[0] ^ name[1], (turns as u64 + 1) << 32 | rank as u64)
            }
        };
        let call = Vote::new(len as u64 ^ u64::from(signature).reverse_bits());
        Self { call, means: Vote::new(means), claim }
    }

    /// A census that asks only whether every rank is present.
    pub fn roll_call(is_present: bool) -> Self {
        Self { claim: (!is_present).into(), ..Self::default() }
    }

    pub fn are_all_present(&self) -> bool {
        self.claim == 0
    }

    /// The allreduce that takes it.
    pub fn call() -> Call {
        let (len, element) = (size_of::<Self>(), size_of::<u64>());
        let reduction = Reduction { share: Share::All, len, element, commutes: true, operation: 0 };
        Call::new(Collective::Reduce(reduction), false)
    }

    /// The error for answers that differ on the call.
    #[cold]
    pub fn disagreement(&self) -> Error {
        let [most, least] = self.call.0;
        let [one, other] = [most, !least].map(|vote| vote % (1 << LENGTH_BITS));
        mismatch(match one == other {
            true => "the ranks' arguments differ".into(),
            false => {
                format!("one rank has {} bytes, and another {}", one.min(other), one.max(other))
            }
        })
    }

    /// What follows from all ranks' answers. `None` if they differ on the call.
    pub fn placement(&self, is_one_node: bool) -> Option<Placement> {
        let shared = (is_one_node && self.means.is_unanimous()).then_some(self.means.0[0]);
        self.call.is_unanimous().then_some(match (self.claim, shared) {
            (1, _) => Placement::Network,
            (0, _) => Placement::Host,
            (_, None) => Placement::Gpus,
            (claim, Some(_)) => Placement::OneGpu { leader: claim as u32 as usize },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn total([one, other]: [Census; 2]) -> Census {
        let words: [[u64; 5]; 2] = bytemuck::cast([one, other]);
        bytemuck::cast::<[u64; 5], _>(std::array::from_fn(|at| words[0][at].max(words[1][at])))
    }

    fn agreed(wishes: [Wish; 2], is_one_node: bool) -> Placement {
        total([0, 1].map(|rank| Census::new(9, 1, rank, wishes[rank])))
            .placement(is_one_node)
            .unwrap()
    }

    #[test]
    fn one_rank_leads_only_if_all_share_its_gpu() {
        let gpu = |name, turns| Wish::Gpu { name: [7, name], turns };
        assert_eq!(agreed([gpu(5, 1), gpu(5, 0)], true), Placement::OneGpu { leader: 0 });
        assert_eq!(agreed([gpu(5, 0), gpu(5, 1)], true), Placement::OneGpu { leader: 1 });
        assert_eq!(agreed([gpu(5, 0); 2], false), Placement::Gpus);
        assert_eq!(agreed([gpu(5, 0), gpu(6, 0)], true), Placement::Gpus);
        assert_eq!(agreed([gpu(5, 0), Wish::Host], true), Placement::Gpus);
        assert_eq!(agreed([gpu(5, 0), Wish::Network], true), Placement::Gpus);
    }

    #[test]
    fn one_rank_on_a_network_places_all_there() {
        assert_eq!(agreed([Wish::Network; 2], false), Placement::Network);
        assert_eq!(agreed([Wish::Host, Wish::Network], true), Placement::Network);
        assert_eq!(agreed([Wish::Host; 2], true), Placement::Host);
    }

    #[test]
    fn ranks_that_differ_on_the_call_get_no_placement() {
        for (len, signature) in [(8, 1), (9, 2), (10, 2)] {
            let answers =
                [Census::new(9, 1, 0, Wish::Host), Census::new(len, signature, 1, Wish::Host)];
            assert_eq!(total(answers).placement(true), None);
        }
    }
}
