//! Finds ranks that wait for each other in a circle.

use super::{State, absentees};
use crate::Wait;

/// A longer cycle is shown without its middle.
const MOST_SHOWN: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    NotYet,
    OnPath,
    Done,
}

/// One cycle of waits, if there is any.
pub fn describe(states: &[State]) -> Option<String> {
    let cycle = find(states)?;
    let mut steps: Vec<_> = cycle.iter().chain(&cycle[..1]).map(usize::to_string).collect();
    if cycle.len() > MOST_SHOWN {
        steps.splice(MOST_SHOWN - 2..cycle.len() - 1, ["...".to_owned()]);
    }
    Some(match cycle[..] {
        [rank] => format!("rank {rank} waits for itself"),
        _ => format!("{} ranks wait in a cycle: {}", cycle.len(), steps.join(" -> ")),
    })
}

fn find(states: &[State]) -> Option<Vec<usize>> {
    let awaited = |rank: usize| {
        states[rank].waits().iter().flat_map(|wait| {
            let peer = match *wait {
                Wait::Receive { source, .. } => source,
                Wait::Send { destination, .. } | Wait::EagerRoom { destination, .. } => {
                    Some(destination)
                }
                Wait::Collective { .. } => None,
            };
            let peer = peer.map(|peer| peer as usize).filter(|&peer| peer < states.len());
            peer.into_iter().chain(absentees(wait, states))
        })
    };
    let mut visits = vec![Visit::NotYet; states.len()];
    for root in 0..states.len() {
        if visits[root] != Visit::NotYet {
            continue;
        }
        let mut path = vec![(root, awaited(root))];
        while let Some((rank, peers)) = path.last_mut() {
            visits[*rank] = Visit::OnPath;
            match peers.find(|&peer| visits[peer] != Visit::Done) {
                Some(peer) if visits[peer] == Visit::OnPath => {
                    let ranks = path.iter().map(|&(rank, _)| rank);
                    return Some(ranks.skip_while(|&rank| rank != peer).collect());
                }
                Some(peer) => path.push((peer, awaited(peer))),
                None => {
                    visits[*rank] = Visit::Done;
                    path.pop();
                }
            }
        }
    }
    None
}
