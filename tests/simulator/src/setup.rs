//! The shape of a simulated job, and how badly its hardware behaves.

use fastrand::Rng;
use rankwire_core::{Config, Limits};

/// The largest payload of a simulated packet.
pub const EAGER: usize = 1024;

/// What a job runs on. Every `f32` is a chance.
#[derive(Clone, Debug)]
pub struct Setup {
    /// Ranks in the job.
    pub ranks: usize,
    /// Ranks to a node. With 0 even a rank's messages to itself cross the network.
    pub node_size: usize,
    /// The transport between nodes.
    pub network: Limits,
    /// The transport within a node.
    pub node: Limits,
    /// Every engine's settings.
    pub config: Config,
    /// The packets that may be under way between two ranks.
    pub queue: usize,
    /// That something which could happen in a poll is put off.
    pub delay: f32,
    /// That a post finds its queue full.
    pub busy: f32,
    /// That a registration or an offer is refused, declined or fails.
    pub refusal: f32,
    /// That a GPU copy, or the work behind a gate, fails.
    pub gpu_failure: f32,
    /// That a packet is damaged or repeated. If not 0, only safety is checked.
    pub damage: f32,
    /// Whether a fragment to a dead rank ends quietly, and does not fail its transport.
    pub survives: bool,
    /// Whether the node's transport packs layouts itself.
    pub takes_layouts: bool,
    /// Whether GPUs make strided copies.
    pub copies_strided: bool,
    /// Whether the first fragment of a transfer waits until no other comes.
    pub has_stragglers: bool,
    /// Whether the engines add their peers while running, as they would those of another job.
    pub adds_peers: bool,
}

impl Setup {
    /// Hardware that behaves, with the default settings.
    pub fn calm(ranks: usize, node_size: usize) -> Self {
        let network = Limits {
            inject: 64,
            eager: EAGER,
            bulk: isize::MAX as usize,
            staged_bulk: isize::MAX as usize,
            hmem: false,
            one_node: false,
            offer_from: usize::MAX,
            mapped_offer_from: usize::MAX,
            access_from: 100,
            access_below: usize::MAX,
            coalesces: false,
        };
        Self {
            ranks,
            node_size,
            network,
            node: Limits {
                inject: EAGER,
                one_node: true,
                offer_from: EAGER + 1,
                mapped_offer_from: 512,
                ..network
            },
            config: Config { chunk: 4096, arena: 8192, ..Config::default() },
            queue: 64,
            delay: 0.0,
            busy: 0.0,
            refusal: 0.0,
            gpu_failure: 0.0,
            damage: 0.0,
            survives: false,
            takes_layouts: true,
            copies_strided: true,
            has_stragglers: false,
            adds_peers: false,
        }
    }

    /// Any mix of transports, tight limits and bad behaviour.
    pub fn random(seed: u64, ranks: usize) -> Self {
        let rng = &mut Rng::with_seed(!seed);
        let mut setup = Self::calm(ranks, pick(rng, &[0, 1, 2, 3, ranks]));
        setup.network.hmem = rng.bool();
        setup.network.coalesces = rng.bool();
        setup.network.bulk = pick(rng, &[300, 4096, 1 << 30]);
        setup.network.staged_bulk = pick(rng, &[3000, 1 << 30]);
        setup.node.offer_from = pick(rng, &[512, EAGER + 1, 8192]);
        setup.config = Config {
            chunk: pick(rng, &[100, 1000, 4096, 16384]),
            chunks: pick(rng, &[1, 2, 8]),
            arena: pick(rng, &[0, 3000, 16384]),
            eager_room: pick(rng, &[0, 200, 1500, 5000, 40_000, 200_000, 64 << 20]),
            max_pending: pick(rng, &[8, 1 << 22, 1 << 22]),
            hmem_allowed: rng.u8(..4) > 0,
            ..setup.config
        };
        (setup.takes_layouts, setup.copies_strided) = (rng.u8(..4) > 0, rng.u8(..4) > 0);
        setup.queue = pick(rng, &[1, 3, 64]);
        setup.delay = pick(rng, &[0.0, 0.3, 0.8]);
        setup.busy = pick(rng, &[0.0, 0.1, 0.5]);
        setup.refusal = pick(rng, &[0.0, 0.1, 0.6]);
        setup.gpu_failure = pick(rng, &[0.0, 0.0, 0.05]);
        setup
    }

    /// The transport between two ranks: 0 is the network, 1 the node's.
    pub(crate) fn link(&self, a: usize, b: usize) -> usize {
        usize::from(self.node_size > 0 && a / self.node_size == b / self.node_size)
    }

    pub(crate) fn limits(&self, link: usize) -> Limits {
        [self.network, self.node][link]
    }
}

pub(crate) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
