//! Communicators whose ranks have neighbours.

use std::hash::BuildHasher;
use std::ops::{Deref, Range};
use std::sync::Arc;

use rankwire_core::collective::Edges;

use super::Grid;
use crate::collective::{InPlace, Op};
use crate::{Communicator, Error, ErrorKind, Result};

/// A communicator on which each rank has sources and destinations, for neighbour collectives.
///
/// A rank may be its own neighbour, and may list a neighbour several times. The nth edge to a rank
/// is then that rank's nth from this one.
///
/// ```
/// let world = rankwire::init()?;
/// let (rank, size) = (world.rank(), world.size());
/// let ring = world.graph(&[(rank + size - 1) % size], &[(rank + 1) % size])?;
/// let mut previous = 0;
/// ring.neighbour_allgather(&rank, &mut previous)?;
/// assert_eq!(Some(previous), ring.sources()[0]);
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Graph {
    communicator: Communicator,
    pub(crate) edges: Arc<Edges>,
}

/// Graphs. Each call is a [collective](crate::collective), and keeps the ranks' order.
impl Communicator {
    /// Makes a graph in which this rank receives from `sources` and sends to `destinations`.
    ///
    /// It fails on every rank unless both ends list each edge.
    pub fn graph(&self, sources: &[usize], destinations: &[usize]) -> Result<Graph> {
        self.refuse_inter("graph")?;
        let [sources, destinations] =
            [sources, destinations].map(|ranks| ranks.iter().copied().map(Some).collect());
        let graph = Graph::unchecked(self.duplicate()?, sources, destinations);
        let text = "graph: the ranks disagree on an edge; list it among the destinations of one \
                    end and the sources of the other, equally often";
        if graph.are_edges_paired()? {
            Ok(graph)
        } else {
            Err(Error::new(ErrorKind::Mismatch, text))
        }
    }

    /// Makes a graph of all ranks' edges, each from a source to a destination. Any rank may give
    /// any edge. A rank's neighbours are in the order of the ranks that gave them.
    pub fn graph_of_edges(&self, edges: &[(usize, usize)]) -> Result<Graph> {
        let weighted: Vec<_> = edges.iter().map(|&(from, to)| [from, to, 0]).collect();
        self.graph_of_weighted_edges(&weighted).map(|(graph, _)| graph)
    }

    /// As [`Self::graph_of_edges`], with a weight for each. Gives those of the sources and of the
    /// destinations too.
    #[doc(hidden)]
    pub fn graph_of_weighted_edges(
        &self,
        edges: &[[usize; 3]],
    ) -> Result<(Graph, [Vec<usize>; 2])> {
        let ranks = self.refuse_inter("graph").and_then(|()| self.duplicate())?;
        let checked = ranks.all_are_members(edges.iter().flat_map(|&[from, to, _]| [from, to]));
        ranks.sum_if_all_are_sound(checked, 0)?;
        // Each end is told: the rank, whether it sends, its neighbour and the weight.
        let ends =
            |&[from, to, weight]: &[usize; 3]| [[to, 0, from, weight], [from, 1, to, weight]];
        let mut sent: Vec<[usize; 4]> = edges.iter().flat_map(ends).collect();
        sent.sort_by_key(|end| end[0]);
        let (mut counts, mut due) = (vec![0; self.size()], vec![0; self.size()]);
        sent.iter().for_each(|end| counts[end[0]] += 1);
        ranks.alltoall(&counts, &mut due)?;
        let mut own = vec![[0; 4]; due.iter().sum()];
        ranks.alltoallv(&sent, &mut own, &side_by_side(&counts), &side_by_side(&due))?;
        let [(sources, incoming), (destinations, outgoing)] = [0, 1].map(|sends| {
            own.iter().filter(|end| end[1] == sends).map(|end| (Some(end[2]), end[3])).unzip()
        });
        Ok((Graph::unchecked(ranks, sources, destinations), [incoming, outgoing]))
    }

    fn all_are_members(&self, mut ranks: impl Iterator<Item = usize>) -> Result<()> {
        ranks.try_for_each(|rank| self.context.members.in_job(rank).map(drop))
    }

    /// The sum of the ranks' numbers. Fails on all ranks if the check has on one.
    fn sum_if_all_are_sound(&self, checked: Result<()>, number: u64) -> Result<u64> {
        let mut sums = [checked.is_err().into(), number];
        let summed = self.allreduce(InPlace, &mut sums, Op::Sum);
        checked.and(summed).map_err(|error| error.during("graph"))?;
        let text =
            "graph: another rank has named a rank that is missing, and its own error says which";
        if sums[0] == 0 { Ok(sums[1]) } else { Err(Error::new(ErrorKind::Mismatch, text)) }
    }
}

fn side_by_side(counts: &[usize]) -> Vec<Range<usize>> {
    let mut end = 0;
    let next = |count| {
        end += count;
        end - count..end
    };
    counts.iter().copied().map(next).collect()
}

impl Grid {
    /// This grid as a graph, on the same communicator. It sends no message.
    ///
    /// Its sources, and its destinations, are the lower and then the upper neighbour along each
    /// axis. What a rank sends downwards arrives from above, even if both neighbours are one rank.
    pub fn as_graph(&self) -> Graph {
        let along = |axis| <[_; 2]>::from(self.shift(axis, 1).expect("it is one of the axes"));
        let sources: Vec<_> = (0..self.axes().len()).flat_map(along).collect();
        let edges = Edges { destinations: sources.clone(), sources, is_grid: true };
        Graph { communicator: Communicator::clone(self), edges: Arc::new(edges) }
    }
}

impl Graph {
    /// A graph whose edges the caller has checked. With bad ones its collectives fail or hang.
    #[doc(hidden)]
    pub fn unchecked(
        communicator: Communicator,
        sources: Vec<Option<usize>>,
        destinations: Vec<Option<usize>>,
    ) -> Self {
        Self { communicator, edges: Arc::new(Edges { sources, destinations, is_grid: false }) }
    }

    /// Finds, as a collective, whether both ends list each edge.
    #[doc(hidden)]
    pub fn are_edges_paired(&self) -> Result<bool> {
        // The hasher must not be linear, or edges that swap their ends would cancel.
        let hasher = std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default();
        let (rank, edges) = (self.rank(), &self.edges);
        let sent = edges.outgoing().map(|edge| hasher.hash_one((rank, edge.peer)));
        let due = edges.incoming().map(|edge| hasher.hash_one((edge.peer, rank)).wrapping_neg());
        let checked =
            self.all_are_members(edges.outgoing().chain(edges.incoming()).map(|it| it.peer));
        Ok(self.sum_if_all_are_sound(checked, sent.chain(due).fold(0, u64::wrapping_add))? == 0)
    }

    /// The same graph on another communicator in which this rank has the same place among as many,
    /// such as a duplicate of this one.
    pub fn with_communicator(&self, communicator: Communicator) -> Result<Self> {
        if (self.rank(), self.size()) != (communicator.rank(), communicator.size()) {
            let own = &self.communicator;
            return Err(Error::invalid(format!(
                "a graph on {own:?} cannot lie on {communicator:?}"
            )));
        }
        Ok(Self { communicator, edges: Arc::clone(&self.edges) })
    }

    /// The rank that each block of an output comes from. `None` lies beyond the end of a grid.
    pub fn sources(&self) -> &[Option<usize>] {
        &self.edges.sources
    }

    /// The rank that each block of an input goes to. `None` lies beyond the end of a grid.
    pub fn destinations(&self) -> &[Option<usize>] {
        &self.edges.destinations
    }
}

impl Deref for Graph {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.communicator
    }
}
