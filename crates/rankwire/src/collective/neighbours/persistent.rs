//! Neighbour collectives that are checked, planned and matched once.
//!
//! In the handshake each rank tells each neighbour the id to send under, and digests of the lengths
//! that it will send and expects. So both ends of an edge see a disagreement, and neither waits.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::BuildHasher;
use std::sync::Arc;

use rankwire_core::collective::Edge;
use rankwire_core::{Envelope, Pattern, RequestId};
use rustc_hash::FxBuildHasher;
use spin::mutex::SpinMutex;

use super::NeighbourBlocks;
use super::blocks::check_received;
use super::exchange::{Exchange, complete};
use super::plan::{BUNDLE_ON_NETWORK, BUNDLE_ON_NODE, Plan};
use crate::buffer::{Loan, Span};
use crate::collective::dissent::mismatch;
use crate::layout::{Layout, SharedLoan};
use crate::p2p::{Handshake, Terms};
use crate::progress::{Activity, Purpose, Step, Worker};
use crate::request::Held;
use crate::topology::{Graph, NEIGHBOURS_ID};
use crate::{BufferMut, Error, Request, Result, Status};

const NAME: &str = "neighbour_exchange";

/// An exchange, and the handshake that addresses its messages.
struct Matched {
    exchange: Exchange,
    handshake: Handshake,
    /// What each neighbour was told, by its rank.
    terms: BTreeMap<usize, Terms>,
    /// Whether the plan's messages have their ids.
    is_addressed: bool,
    /// Why every run fails. The edges that both ends agree on are still served.
    refusal: Option<Error>,
}

impl Matched {
    fn new(graph: &Graph, blocks: Result<NeighbourBlocks>) -> Result<Self> {
        let mut terms = BTreeMap::new();
        let peers = graph.edges.outgoing().chain(graph.edges.incoming());
        // An id of 0 says that this rank has failed.
        terms.extend(peers.map(|edge| (edge.peer, Terms::default())));
        let plan = blocks.and_then(|blocks| {
            let (blocks, id) = (blocks.checked(graph)?, graph.private_id()?);
            let mut told = terms.clone();
            let mut digest = |place: usize, Edge { block, peer }, blocks: &[Loan]| {
                let terms = told.entry(peer).or_default();
                terms[0] = id.into();
                terms[place] = FxBuildHasher.hash_one((1, terms[place], blocks[block].len()));
            };
            graph.edges.outgoing().for_each(|edge| digest(1, edge, &blocks.sent));
            graph.edges.incoming().for_each(|edge| digest(2, edge, &blocks.received));
            plan(graph, blocks).inspect(|_| terms = told)
        });
        let (communicator, tag) = (NEIGHBOURS_ID, graph.context.id + 1);
        let address = |(&rank, &terms): (&usize, &Terms)| {
            let peer = graph.context.members.in_job(rank)?;
            let pattern = Pattern { communicator, source: Some(peer), tag: Some(tag) };
            Ok(((Envelope { communicator, peer, tag }, terms), pattern))
        };
        let (sent, awaited) = terms.iter().map(address).collect::<Result<(Vec<_>, Vec<_>)>>()?;
        let handshake = Handshake::start(&graph.context, NAME, sent, awaited);
        let plan = plan.map_err(|it| it.during(format_args!("rank {}: {NAME}", graph.rank())))?;
        let exchange = Exchange::new(graph, NAME, plan);
        Ok(Self { exchange, handshake, terms, is_addressed: false, refusal: None })
    }

    /// Gives each message its id, and drops those of neighbours that disagree.
    #[cold]
    fn address(&mut self, answers: Result<Vec<Terms>>) {
        let mut ids = BTreeMap::new();
        let answers = answers.inspect_err(|it| self.refusal = Some(it.clone())).unwrap_or_default();
        for ((&rank, &[own_id, sent, due, _]), [id, coming, expected, _]) in
            self.terms.iter().zip(answers)
        {
            let cause = if id == 0 {
                "could not make it, and its own error says why"
            } else if (sent, due) != (expected, coming) {
                "gives other lengths to the blocks that it exchanges with this rank"
            } else {
                ids.insert(rank, [id as u32, own_id as u32]);
                continue;
            };
            self.refusal = Some(mismatch(format!("rank {rank} {cause}")));
        }
        let Plan { outward, inward, .. } = &mut self.exchange.plan;
        for (side, half) in [outward, inward].into_iter().enumerate() {
            half.transfers.retain_mut(|it| {
                ids.get(&it.rank).map(|ids| it.envelope.communicator = ids[side]).is_some()
            });
        }
        self.is_addressed = true;
    }
}

fn plan(graph: &Graph, blocks: NeighbourBlocks) -> Result<Plan> {
    let context = &graph.context;
    let most = |rank| {
        let is_on_node = |peer| context.progress.enter().worker.engine.limits_for(peer).one_node;
        match context.members.find(rank).is_some_and(is_on_node) {
            true => BUNDLE_ON_NODE,
            false => BUNDLE_ON_NETWORK,
        }
    };
    let allocate = |len, is_for_gpu| graph.workshop().lock().host(len, is_for_gpu);
    Plan::bundled(context, &graph.edges, blocks, most, allocate)
}

impl Activity for Matched {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        if !self.is_addressed && !self.exchange.gives_up(worker) {
            let Some(answers) = self.handshake.answers() else { return Step::Waiting };
            self.address(answers.clone());
        }
        self.exchange.advance(worker).map(|outcome| match &self.refusal {
            None => outcome,
            Some(refusal) => {
                let rank = self.exchange.context.rank;
                Err(refusal.clone().during(format_args!("rank {rank}: {NAME}")))
            }
        })
    }

    fn purpose(&self) -> Option<Purpose> {
        self.exchange.purpose()
    }
}

impl Drop for Matched {
    fn drop(&mut self) {
        self.exchange.forget_plan();
    }
}

/// One run, which shares the plan with its owner. The two never use it at once.
struct Round(Arc<SpinMutex<Matched>>);

impl Activity for Round {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        self.0.lock().advance(worker)
    }

    fn purpose(&self) -> Option<Purpose> {
        self.0.lock().purpose()
    }
}

/// A persistent exchange of a binding's blocks.
pub struct PlannedExchange {
    graph: Graph,
    matched: Arc<SpinMutex<Matched>>,
}

impl PlannedExchange {
    /// Makes it, as a neighbour collective that does not block.
    pub fn new(graph: &Graph, blocks: Result<NeighbourBlocks>) -> Result<Self> {
        let matched = Arc::new(SpinMutex::new(Matched::new(graph, blocks)?));
        Ok(Self { graph: graph.clone(), matched })
    }

    /// Starts one run. The request keeps `owner` until it has ended.
    ///
    /// # Safety
    /// The last run has ended.
    pub unsafe fn start<B: Send>(&self, owner: B) -> Request<B> {
        let round = Box::new(Round(Arc::clone(&self.matched)));
        Request::start(Held::new(owner, false), &self.graph.context, round)
    }

    /// Starts one run as a bare request in the pool of the graph's worker, for the caller to free.
    ///
    /// # Safety
    /// The last run has ended.
    #[inline]
    pub unsafe fn post(&self) -> RequestId {
        self.graph.context.progress.enter().start(Box::new(Round(Arc::clone(&self.matched))))
    }
}

/// A buffer, and the parts of it that go to and come from a graph's neighbours at each step. See
/// [`Graph::neighbour_exchange`].
pub struct NeighbourExchange<B> {
    planned: PlannedExchange,
    buffer: B,
    sent: Vec<Layout>,
    received: Vec<Layout>,
    /// The memory that the plan was made for.
    memory: Span,
}

impl Graph {
    /// Makes a persistent exchange of parts of one buffer, with a layout for each destination and
    /// one for each source. A part that is received into may overlap no other.
    ///
    /// Making it is a neighbour collective, which does not block. Its steps then match only each
    /// other. A step joins a peer's short blocks into one message, and packs all the short blocks
    /// of a GPU in one batch.
    ///
    /// ```
    /// use rankwire::layout::Layout;
    /// use rankwire::topology::Axis;
    /// # let world = rankwire::init()?;
    /// let ring = world.grid(&[Axis::periodic(world.size())])?.expect("a member").as_graph();
    /// let cell = |index| Layout::of::<u8>().indexed([index..index + 1]);
    /// let (edges, ghosts) = ([cell(1)?, cell(2)?], [cell(0)?, cell(3)?]);
    /// let mut halo = ring.neighbour_exchange(vec![0_u8, 1, 2, 0], &edges, &ghosts)?;
    /// halo.run()?;
    /// assert_eq!(halo.buffer(), &[2, 1, 2, 1]);
    /// # Ok::<(), rankwire::Error>(())
    /// ```
    pub fn neighbour_exchange<B: BufferMut>(
        &self,
        mut buffer: B,
        sent: &[Layout],
        received: &[Layout],
    ) -> Result<NeighbourExchange<B>> {
        let memory = check_received(received, sent).and_then(|()| buffer.lend_mut());
        let memory = memory.map(|whole| *whole.span());
        let blocks = memory.clone().and_then(|memory| parts(memory, sent, received));
        let planned = PlannedExchange::new(self, blocks)?;
        let (sent, received) = (sent.to_vec(), received.to_vec());
        Ok(NeighbourExchange { planned, buffer, sent, received, memory: memory? })
    }
}

fn parts(memory: Span, sent: &[Layout], received: &[Layout]) -> Result<NeighbourBlocks> {
    let whole = SharedLoan::new(Loan { buffer: memory.into(), gate: None });
    let each = |layouts: &[Layout]| layouts.iter().map(|it| whole.part(it)).collect::<Result<_>>();
    Ok(NeighbourBlocks { sent: each(sent)?, received: each(received)? })
}

impl<B: BufferMut> NeighbourExchange<B> {
    /// Does one step, and blocks until it has ended.
    pub fn run(&mut self) -> Result<()> {
        self.lend()?;
        complete(&self.planned.graph.context, &mut *self.planned.matched.lock())
    }

    /// Starts one step. The request gives this value back, for the next.
    pub fn start(self) -> Request<Self>
    where
        B: Send + 'static,
    {
        let context = Arc::clone(&self.planned.graph.context);
        let round = Round(Arc::clone(&self.planned.matched));
        let mut held = Held::new(self, B::IS_INLINE);
        match held.get().lend() {
            Ok(()) => Request::start(held, &context, Box::new(round)),
            Err(error) => Request::failed(held, error),
        }
    }

    /// The buffer.
    pub fn buffer(&self) -> &B {
        &self.buffer
    }

    /// The buffer, to change between steps. If it is swapped with another, the next step plans
    /// anew. That step fails before it sends anything if the layouts leave the new buffer.
    pub fn buffer_mut(&mut self) -> &mut B {
        &mut self.buffer
    }

    /// Gives the buffer back.
    pub fn into_inner(self) -> B {
        self.buffer
    }

    /// Sees to it that the plan is that of the buffer's present memory.
    fn lend(&mut self) -> Result<()> {
        let whole = self.buffer.lend_mut()?;
        let name = |span: &Span| (span.address(), span.len(), *span.attributes());
        let mut matched = self.planned.matched.lock();
        if name(whole.span()) != name(&self.memory) {
            let blocks = parts(*whole.span(), &self.sent, &self.received)?;
            let plan = plan(&self.planned.graph, blocks)?;
            matched.exchange.forget_plan();
            (matched.exchange.plan, matched.is_addressed) = (plan, false);
            self.memory = *whole.span();
        }
        matched.exchange.gate = whole.gate;
        Ok(())
    }
}

impl<B> fmt::Debug for NeighbourExchange<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sent, received) = (self.sent.len(), self.received.len());
        write!(f, "NeighbourExchange({sent} blocks to send, {received} to receive)")
    }
}
