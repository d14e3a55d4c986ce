//! Every kind of memory against every kind, around each threshold: the bytes and the route.

use std::ops::Range;

use gpu_attr::Placement;
use rankwire::{Backend, Communicator, MemoryKind, Route, Status};
use rankwire_suite::{BACKENDS, Case, Gpu, Kind, Setup, TestBuffer, fail, pattern};

use crate::{KIB, MIB, thresholds};

/// Bytes between two messages, which must stay as they are. It leaves most messages unaligned.
const GAP: usize = 61;
const HMEM: &str = "RANKWIRE_HMEM";
const IPC: &str = "RANKWIRE_IPC";

/// What one rank's routes must be.
#[derive(Clone, Copy, PartialEq)]
enum Rule {
    /// libfabric, with all GPU memory staged.
    Stages,
    /// libfabric, with large GPU buffers handed over.
    HandsOver,
    HandsOverButManaged,
    /// A real provider, which may refuse all but `cuMemAlloc` memory.
    HandsOverCudaDevice,
    /// A provider whose build decides.
    MayHandOver,
    OneNode,
    OneNodeWithoutIpc,
    OneNodeWithoutCopies,
    /// The driver refuses IPC, so a GPU can reach no other's memory.
    OneNodeRefused,
}

pub fn cases() -> Vec<Case> {
    use Rule::*;
    let mut cases = Vec::new();
    for backend in BACKENDS {
        let matrix = |setup, variant: &str, rules: [Rule; 2]| {
            let name = format!("every_kind_reaches_every_kind{variant}");
            Case::on_gpu(backend, name, 2, move |world, gpu| run(world, gpu, rules[world.rank()]))
                .over(setup)
        };
        let in_each_mode = |setup, rule| {
            [("auto", rule), ("0", Stages), ("1", rule)].map(|(mode, rule)| {
                matrix(setup, &format!("_with_hmem_{mode}"), [rule; 2]).env(HMEM, mode)
            })
        };
        let (is_cuda, hmem) = (backend == Backend::Cuda, Setup::with_hmem(backend));
        let direct = if is_cuda { HandsOverCudaDevice } else { HandsOver };
        let node = Setup::SharedMemory;
        cases.extend(in_each_mode(Setup::Tcp, Stages));
        cases.extend(in_each_mode(hmem, direct));
        cases.extend([
            matrix(hmem, "_when_the_sender_stages", [Stages, direct]).env_of(0, HMEM, "0"),
            matrix(hmem, "_when_the_receiver_stages", [direct, Stages]).env_of(1, HMEM, "0"),
            matrix(Setup::Tcp2, "", [Stages; 2]),
            matrix(Setup::FabricShm, "", [if is_cuda { MayHandOver } else { Stages }; 2]),
            matrix(node, "", [OneNode; 2]),
            matrix(node, "_without_ipc", [OneNodeWithoutIpc; 2]).env(IPC, "0"),
            matrix(node, "_without_cross_process_copies", [OneNodeWithoutCopies; 2])
                .env("RANKWIRE_CROSS_PROCESS_COPY", "0"),
        ]);
        if !is_cuda {
            cases.extend(in_each_mode(Setup::StrictWithoutHmem, Stages));
            cases.extend(in_each_mode(Setup::StrictRefusing, HandsOverButManaged));
            let refusing = |variant, switch| {
                matrix(node, variant, [OneNodeRefused; 2]).env("TEST_GPU", switch)
            };
            cases.extend([
                matrix(Setup::Tcp, "_with_unequal_chunks", [Stages; 2])
                    .env_of(0, "RANKWIRE_STAGING_CHUNK", "96KiB")
                    .env_of(1, "RANKWIRE_STAGING_CHUNKS", "1"),
                matrix(node, "_when_one_rank_has_no_ipc", [OneNodeWithoutIpc; 2])
                    .env_of(1, IPC, "0"),
                refusing("_when_export_is_refused", "refuse-ipc-export"),
                refusing("_when_mapping_is_refused", "refuse-ipc-open"),
            ]);
        }
    }
    cases
}

/// One message, as one of its ends sees it.
struct Cell {
    own: Kind,
    /// The sender's kind and the receiver's.
    pair: [Kind; 2],
    len: usize,
    /// The longest message that libfabric carries together with its envelope.
    eager: usize,
}

impl Rule {
    fn allows(self, cell: &Cell, status: &Status) -> bool {
        use Rule::*;
        match self {
            Stages => cell.fits_fabric(status, Some(false)),
            HandsOver => cell.fits_fabric(status, Some(true)),
            HandsOverButManaged => {
                let is_managed = |kind: MemoryKind| kind.placement() == Placement::Managed;
                cell.fits_fabric(status, Some(!matches!(cell.own, Kind::Gpu(it) if is_managed(it))))
            }
            HandsOverCudaDevice => {
                let is_plain = cell.own == Kind::Gpu(MemoryKind::CudaDevice);
                cell.fits_fabric(status, is_plain.then_some(true))
            }
            MayHandOver => cell.fits_fabric(status, None),
            OneNode | OneNodeWithoutIpc | OneNodeWithoutCopies | OneNodeRefused => {
                cell.fits_node(status, self)
            }
        }
    }
}

impl Cell {
    fn must_be_kept_from_host_transport(&self) -> bool {
        self.own.is_device() && self.len > 0
    }

    fn fits_fabric(&self, status: &Status, hands_over: Option<bool>) -> bool {
        let is_device = self.must_be_kept_from_host_transport();
        match (status.route(), status.is_staged()) {
            (Route::Inject | Route::Eager, staged) => self.len <= self.eager && staged == is_device,
            _ if self.len <= self.eager => false,
            (Route::Direct, false) => !is_device || hands_over != Some(false),
            (Route::Staged, true) => is_device && hands_over != Some(true),
            _ => false,
        }
    }

    fn fits_node(&self, status: &Status, rule: Rule) -> bool {
        let pair = self.pair;
        let (is_large, has_gpu) = (self.len >= MIB, pair.iter().any(|kind| kind.is_device()));
        let has_shared = pair.contains(&Kind::SharedHost);
        let both_plain = pair.iter().all(|kind| {
            Backend::ALL.iter().any(|it| *kind == Kind::Gpu(it.description().device_memory))
        });
        let has_ipc = matches!(rule, Rule::OneNode | Rule::OneNodeWithoutCopies);
        let may_copy = has_shared || rule != Rule::OneNodeWithoutCopies;
        match status.route() {
            Route::Cooperative => !has_gpu && may_copy && !status.is_staged(),
            Route::Ipc | Route::Bounce => {
                let may_map = has_ipc || (rule == Rule::OneNodeRefused && !both_plain);
                has_gpu && may_map && !status.is_staged()
            }
            Route::Ring | Route::Staged => {
                let is_forbidden = status.reason().contains("the kernel forbids");
                // A sender that may not copy offers only shared memory, to save a round trip.
                let offers = pair[0] == Kind::SharedHost || rule != Rule::OneNodeWithoutCopies;
                let has_faster = if has_gpu { both_plain && has_ipc } else { offers };
                status.is_staged() == self.must_be_kept_from_host_transport()
                    && (!is_large || !has_faster || is_forbidden)
            }
            _ => false,
        }
    }
}

fn run(world: &Communicator, gpu: &Gpu, rule: Rule) {
    let edges = thresholds::of_routes(world, 1 - world.rank());
    let eager = edges.last().copied().unwrap_or(0);
    let mut end = GAP;
    let places: Vec<_> = thresholds::sizes_around(&edges, &[0, 1, 8, 4 * KIB, 200_000])
        .into_iter()
        .map(|len| {
            end += len + GAP;
            end - GAP - len..end - GAP
        })
        .collect();
    let (kinds, mut seed) = (gpu.kinds(), 0);
    let buffers: Vec<_> = kinds.iter().map(|&kind| gpu.buffer(kind, end)).collect();
    for (&from, source) in kinds.iter().zip(&buffers) {
        for (&to, target) in kinds.iter().zip(&buffers) {
            for is_early in [true, false] {
                seed += 1;
                let timing = if is_early { "early" } else { "late" };
                let name = |len| format!("{from}>{to} {len} B {timing}");
                let (own, outcomes) = if world.rank() == 0 {
                    source.fill(.., seed);
                    (from, send(world, source, &places, is_early))
                } else {
                    target.fill(.., !seed);
                    let outcomes = receive(world, target, &places, is_early);
                    check_bytes(&target.read(..), &places, seed, &name);
                    (to, outcomes)
                };
                for (len, outcome) in places.iter().map(Range::len).zip(outcomes) {
                    let cell = Cell { own, pair: [from, to], len, eager };
                    match outcome {
                        Ok(it) if it.bytes() == len && rule.allows(&cell, &it) => {}
                        Ok(it) => {
                            let (route, staged, why) = (it.route(), it.is_staged(), it.reason());
                            let name = name(len);
                            fail(format!(
                                "{name}: {} B, {route}, staged={staged}, {why}",
                                it.bytes()
                            ));
                        }
                        Err(error) => fail(format!("{}: {error}", name(len))),
                    }
                }
            }
        }
    }
}

type Outcomes = Vec<rankwire::Result<Status>>;

fn wait(requests: Vec<rankwire::Request<rankwire::RawBuffer>>) -> Outcomes {
    requests.into_iter().map(|request| Ok(request.wait()?.1)).collect()
}

fn send(
    world: &Communicator,
    buffer: &TestBuffer,
    places: &[Range<usize>],
    early: bool,
) -> Outcomes {
    let parts = places.iter().map(|place| buffer.part(place.clone())).zip(0..);
    world.barrier().unwrap();
    if early {
        parts.map(|(part, tag)| world.send(&part, 1, tag)).collect()
    } else {
        wait(parts.map(|(part, tag)| world.isend(part, 1, tag)).collect())
    }
}

fn receive(
    world: &Communicator,
    buffer: &TestBuffer,
    places: &[Range<usize>],
    early: bool,
) -> Outcomes {
    let parts = places.iter().map(|place| buffer.part(place.clone())).zip(0_u32..);
    if early {
        let requests = parts.map(|(part, tag)| world.irecv(part, 0, tag)).collect();
        world.barrier().unwrap();
        return wait(requests);
    }
    world.barrier().unwrap();
    parts
        .map(|(mut part, tag)| world.probe(0, tag).and_then(|_| world.recv(&mut part, 0, tag)))
        .collect()
}

fn check_bytes(found: &[u8], places: &[Range<usize>], seed: u64, name: &dyn Fn(usize) -> String) {
    let (sent, before) = (pattern(seed, found.len()), pattern(!seed, found.len()));
    for place in places {
        let [found_here, sent_here] = [found, &sent].map(|bytes| &bytes[place.clone()]);
        if found_here != sent_here {
            let first = found_here.iter().zip(sent_here).take_while(|(a, b)| a == b).count();
            fail(format!("{}: wrong from byte {first}", name(place.len())));
        }
        for gap in [place.start - GAP..place.start, place.end..place.end + GAP] {
            if found[gap.clone()] != before[gap] {
                fail(format!("{}: wrote beside the buffer", name(place.len())));
            }
        }
    }
}
