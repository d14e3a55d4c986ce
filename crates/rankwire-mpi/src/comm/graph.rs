//! Graph topologies, whole and distributed. Ranks are never reordered.

use std::sync::Arc;

use rankwire::Communicator;
use rankwire::topology::{Graph, Grid};

use super::{Comm, get, publish};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure, fail};
use crate::info::check_hints;

/// A rank's neighbours, and what the program has said of them.
pub struct Topology {
    graph: Graph,
    kind: Kind,
    /// Whether both ends list each edge. Programs make other graphs, only to query them.
    is_paired: bool,
}

#[derive(Clone)]
enum Kind {
    Grid,
    Whole(Arc<Whole>),
    /// With the weights of the sources and of the destinations, if it has any.
    Distributed(Option<Arc<[Vec<i32>; 2]>>),
}

/// A graph that every rank knows all of.
struct Whole {
    /// Where each rank's neighbours end in `edges`.
    ends: Vec<i32>,
    edges: Vec<i32>,
}

impl Topology {
    pub(super) fn of_grid(grid: &Grid) -> Self {
        Self { graph: grid.as_graph(), kind: Kind::Grid, is_paired: true }
    }

    pub(super) fn with_communicator(&self, ranks: Communicator) -> Result<Self> {
        Ok(Self { graph: self.graph.with_communicator(ranks)?, kind: self.kind.clone(), ..*self })
    }
}

impl Comm {
    pub(super) fn child_graph(&self, topology: Topology) -> Self {
        let child = self.child(Communicator::clone(&topology.graph));
        Self { topology: Some(topology), ..child }
    }

    /// The graph of its neighbour collectives.
    pub fn neighbours(&self) -> Result<&Graph> {
        let Some(Topology { graph, is_paired, .. }) = &self.topology else {
            return Err(fail!(
                ERR_TOPOLOGY,
                "the communicator has no topology; make a grid or a graph"
            ));
        };
        ensure!(*is_paired, ERR_TOPOLOGY, "the graph has an edge that only one of its ends lists");
        Ok(graph)
    }

    fn kind(&self) -> Option<&Kind> {
        self.topology.as_ref().map(|topology| &topology.kind)
    }
}

pub fn topo_test(comm: Handle, kind: Ptr<i32>) -> Result {
    kind.set(match get(comm)?.kind() {
        Some(Kind::Grid) => CART,
        Some(Kind::Whole(_)) => GRAPH,
        Some(Kind::Distributed(_)) => DIST_GRAPH,
        None => UNDEFINED,
    })
}

fn list(values: Ptr<i32>, len: impl Into<i64>) -> Result<Vec<i32>> {
    let len = len.into();
    ensure!(len >= 0, ERR_ARG, "the number of nodes or edges, {len}, is negative");
    values.to_vec(len)
}

/// Writes as many values as there is room for.
fn give(to: Ptr<i32>, room: i32, values: impl IntoIterator<Item = i32>) -> Result {
    ensure!(room >= 0, ERR_ARG, "the length of an array, {room}, is negative");
    to.fill(values.into_iter().take(room as usize))
}

impl Whole {
    fn new(comm: &Comm, nodes: i32, ends: Ptr<i32>, edges: Ptr<i32>) -> Result<Self> {
        let size = comm.ranks.size();
        ensure!(i64::from(nodes) <= size as i64, ERR_ARG, "{nodes} nodes do not fit {size} ranks");
        let ends = list(ends, nodes)?;
        let rises = ends.is_sorted() && ends.first().is_none_or(|&first| first >= 0);
        ensure!(rises, ERR_ARG, "the index must hold running totals of the nodes' edges");
        let edges = list(edges, ends.last().copied().unwrap_or(0))?;
        if let Some(stray) = edges.iter().find(|node| !(0..nodes).contains(node)) {
            return Err(fail!(ERR_RANK, "an edge leads to node {stray}, in a graph of {nodes}"));
        }
        Ok(Self { ends, edges })
    }

    fn is_symmetric(&self) -> bool {
        let sorted = |pair: fn(i32, i32) -> (i32, i32)| {
            let of = |node| self.neighbours(node as usize).iter().map(move |&to| pair(node, to));
            let mut pairs: Vec<_> = (0..self.ends.len() as i32).flat_map(of).collect();
            pairs.sort_unstable();
            pairs
        };
        sorted(|from, to| (from, to)) == sorted(|from, to| (to, from))
    }

    fn neighbours(&self, node: usize) -> &[i32] {
        let start = node.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.edges[start as usize..self.ends[node] as usize]
    }
}

fn whole(comm: Handle) -> Result<Arc<Whole>> {
    match get(comm)?.kind() {
        Some(Kind::Whole(whole)) => Ok(Arc::clone(whole)),
        _ => Err(fail!(ERR_TOPOLOGY, "the communicator was not made by MPI_Graph_create")),
    }
}

pub fn graph_create(
    comm: Handle,
    nodes: i32,
    ends: Ptr<i32>,
    edges: Ptr<i32>,
    _may_reorder: i32,
    new: Ptr<Handle>,
) -> Result {
    let comm = new.set(COMM_NULL).and(super::intra(comm))?;
    let whole = Arc::new(Whole::new(&comm, nodes, ends, edges)?);
    let part = comm.ranks.split_some((comm.ranks.rank() < whole.ends.len()).then_some(0), 0)?;
    let child = part.map(|ranks| {
        let own: Vec<_> =
            whole.neighbours(ranks.rank()).iter().map(|&it| Some(it as usize)).collect();
        let graph = Graph::unchecked(ranks, own.clone(), own);
        comm.child_graph(Topology {
            graph,
            is_paired: whole.is_symmetric(),
            kind: Kind::Whole(whole),
        })
    });
    publish(child, new)
}

pub fn graph_map(
    comm: Handle,
    nodes: i32,
    ends: Ptr<i32>,
    edges: Ptr<i32>,
    new_rank: Ptr<i32>,
) -> Result {
    let comm = get(comm)?;
    let (rank, whole) = (comm.ranks.rank(), Whole::new(&comm, nodes, ends, edges)?);
    new_rank.set(if rank < whole.ends.len() { rank as i32 } else { UNDEFINED })
}

pub fn graphdims_get(comm: Handle, nodes: Ptr<i32>, edges: Ptr<i32>) -> Result {
    let whole = whole(comm)?;
    nodes.set(whole.ends.len() as i32).and(edges.set(whole.edges.len() as i32))
}

pub fn graph_get(
    comm: Handle,
    room_for_ends: i32,
    room_for_edges: i32,
    ends: Ptr<i32>,
    edges: Ptr<i32>,
) -> Result {
    let whole = whole(comm)?;
    give(ends, room_for_ends, whole.ends.iter().copied())?;
    give(edges, room_for_edges, whole.edges.iter().copied())
}

pub fn graph_neighbors_count(comm: Handle, rank: i32, count: Ptr<i32>) -> Result {
    count.set(whole(comm)?.neighbours(get(comm)?.member(rank, ERR_RANK)?).len() as i32)
}

pub fn graph_neighbors(comm: Handle, rank: i32, room: i32, neighbours: Ptr<i32>) -> Result {
    let (whole, node) = (whole(comm)?, get(comm)?.member(rank, ERR_RANK)?);
    give(neighbours, room, whole.neighbours(node).iter().copied())
}

/// `None` for `MPI_UNWEIGHTED`.
fn weights(values: Ptr<i32>, len: usize) -> Result<Option<Vec<i32>>> {
    if values.address() == UNWEIGHTED {
        return Ok(None);
    }
    let has_array = len == 0 || values.address() != WEIGHTS_EMPTY;
    ensure!(
        has_array,
        ERR_ARG,
        "MPI_WEIGHTS_EMPTY stands for no weights, and there are {len} edges"
    );
    let weights = list(values, len as i64)?;
    ensure!(weights.iter().all(|&weight| weight >= 0), ERR_ARG, "a weight is negative");
    Ok(Some(weights))
}

pub fn dist_graph_create_adjacent(
    comm: Handle,
    source_count: i32,
    sources: Ptr<i32>,
    source_weights: Ptr<i32>,
    destination_count: i32,
    destinations: Ptr<i32>,
    destination_weights: Ptr<i32>,
    info: Handle,
    _may_reorder: i32,
    new: Ptr<Handle>,
) -> Result {
    let comm = new.set(COMM_NULL).and(check_hints(info)).and(super::intra(comm))?;
    let peers = |ranks, count: i32| -> Result<Vec<_>> {
        list(ranks, count)?.into_iter().map(|rank| crate::p2p::destination(&comm, rank)).collect()
    };
    let (sources, destinations) =
        (peers(sources, source_count)?, peers(destinations, destination_count)?);
    let (incoming, outgoing) = (
        weights(source_weights, sources.len())?,
        weights(destination_weights, destinations.len())?,
    );
    let weights = match (incoming, outgoing) {
        (Some(incoming), Some(outgoing)) => Some([incoming, outgoing]),
        (Some(given), None) | (None, Some(given)) if !given.is_empty() => {
            return Err(fail!(
                ERR_ARG,
                "pass MPI_UNWEIGHTED for both lists of weights, or for neither"
            ));
        }
        _ => None,
    };
    let graph = Graph::unchecked(comm.ranks.duplicate()?, sources, destinations);
    let (kind, is_paired) = (Kind::Distributed(weights.map(Arc::new)), graph.are_edges_paired()?);
    publish(Some(comm.child_graph(Topology { graph, kind, is_paired })), new)
}

pub fn dist_graph_create(
    comm: Handle,
    count: i32,
    sources: Ptr<i32>,
    degrees: Ptr<i32>,
    destinations: Ptr<i32>,
    edge_weights: Ptr<i32>,
    info: Handle,
    _may_reorder: i32,
    new: Ptr<Handle>,
) -> Result {
    let comm = new.set(COMM_NULL).and(check_hints(info)).and(super::intra(comm))?;
    let mut starts = Vec::new();
    for (source, degree) in list(sources, count)?.into_iter().zip(list(degrees, count)?) {
        ensure!(degree >= 0, ERR_ARG, "the degree {degree} is negative");
        starts.extend(std::iter::repeat_n(comm.member(source, ERR_RANK)?, degree as usize));
    }
    let given = weights(edge_weights, starts.len())?;
    let edge = |(index, to)| {
        let weight = given.as_ref().map_or(0, |given: &Vec<i32>| given[index]);
        Ok([starts[index], comm.member(to, ERR_RANK)?, weight as usize])
    };
    let ends = list(destinations, starts.len() as i64)?.into_iter().enumerate();
    let (graph, own) =
        comm.ranks.graph_of_weighted_edges(&ends.map(edge).collect::<Result<Vec<_>>>()?)?;
    let own = own.map(|weights| weights.into_iter().map(|weight| weight as i32).collect());
    let kind = Kind::Distributed(given.map(|_| Arc::new(own)));
    publish(Some(comm.child_graph(Topology { graph, kind, is_paired: true })), new)
}

fn distributed(comm: &Comm) -> Result<(&Graph, Option<&[Vec<i32>; 2]>)> {
    match &comm.topology {
        Some(Topology { graph, kind: Kind::Distributed(weights), .. }) => {
            Ok((graph, weights.as_deref()))
        }
        _ => Err(fail!(ERR_TOPOLOGY, "the communicator is not a distributed graph")),
    }
}

pub fn dist_graph_neighbors_count(
    comm: Handle,
    sources: Ptr<i32>,
    destinations: Ptr<i32>,
    is_weighted: Ptr<i32>,
) -> Result {
    let comm = get(comm)?;
    let (graph, weights) = distributed(&comm)?;
    sources.set(graph.sources().len() as i32)?;
    destinations.set(graph.destinations().len() as i32)?;
    is_weighted.set(weights.is_some().into())
}

pub fn dist_graph_neighbors(
    comm: Handle,
    room_for_sources: i32,
    sources: Ptr<i32>,
    source_weights: Ptr<i32>,
    room_for_destinations: i32,
    destinations: Ptr<i32>,
    destination_weights: Ptr<i32>,
) -> Result {
    let comm = get(comm)?;
    let (graph, weights) = distributed(&comm)?;
    let sides = [
        (graph.sources(), room_for_sources, sources, source_weights),
        (graph.destinations(), room_for_destinations, destinations, destination_weights),
    ];
    for (side, (peers, room, ranks, their_weights)) in sides.into_iter().enumerate() {
        give(ranks, room, peers.iter().map(|peer| peer.map_or(PROC_NULL, |rank| rank as i32)))?;
        let is_wanted = !matches!(their_weights.address(), UNWEIGHTED | WEIGHTS_EMPTY);
        if let Some(weights) = weights.filter(|_| is_wanted) {
            give(their_weights, room, weights[side].iter().copied())?;
        }
    }
    Ok(())
}
