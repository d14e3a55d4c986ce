//! Turns what the ranks wait for into a short report. No I/O and no clock.

mod cycle;
mod fold;

pub use self::fold::name_ranks;
use self::fold::{Fact, fold};
use crate::{Arrival, Server, Snapshot, Wait};

/// Of each of a rank's two lists, this many different entries are told.
const MOST_TOLD: usize = 4;

const NO_ROOM: &str = ", which has no room for more unmatched messages; post its receives \
                       earlier, or raise RANKWIRE_UNEXPECTED_BYTES";
const MOST_LINES: usize = 40;

/// What is known of one rank.
#[derive(Clone, Debug)]
pub enum State {
    /// It has said what it waits for.
    Answered(Snapshot),
    /// It is in one of the launcher's barriers.
    Meeting,
    /// It has not answered.
    Silent,
    /// It has left the job, and its process goes on.
    Finalized,
    /// Its process has ended.
    Exited,
}

impl State {
    /// What the rank said, or else what the launcher knows of it.
    pub fn new(rank: usize, answer: Option<Snapshot>, server: &Server, has_exited: bool) -> State {
        match answer {
            _ if has_exited => State::Exited,
            Some(now) if !now.waits.is_empty() || !server.is_waiting(rank) => State::Answered(now),
            _ if server.is_waiting(rank) => State::Meeting,
            _ if server.has_finalized(rank) && !server.is_joined(rank) => State::Finalized,
            _ => State::Silent,
        }
    }

    fn waits(&self) -> &[Wait] {
        if let State::Answered(snapshot) = self { &snapshot.waits } else { &[] }
    }
}

/// The lines of the report.
pub fn report(states: &[State]) -> Vec<String> {
    let facts = (0..states.len()).flat_map(|rank| facts_of(rank, states)).collect();
    let mut lines = fold(facts, states.len());
    if lines.len() > MOST_LINES {
        let more = lines.len() - MOST_LINES;
        lines.truncate(MOST_LINES);
        lines.push(format!("and {more} more lines"));
    }
    lines.extend(cycle::describe(states));
    lines
}

fn facts_of(rank: usize, states: &[State]) -> Vec<(usize, Fact)> {
    let facts = match &states[rank] {
        State::Answered(Snapshot { waits, unmatched }) => {
            let mut facts = abridge(waits, |wait| waiting(rank, wait, states), "more operations");
            if waits.is_empty() {
                facts.push(Fact::plain(["waits", "wait"], "for nothing in the library"));
            }
            facts.extend(abridge(unmatched, holding, "more unmatched messages"));
            facts
        }
        State::Meeting => {
            vec![Fact::plain(["waits", "wait"], "for the other ranks in start-up or finalize")]
        }
        State::Silent => {
            vec![Fact::plain(["is", "are"], "outside the library or stopped (no answer in 1 s)")]
        }
        State::Finalized => vec![Fact::plain(["has", "have"], "finalized")],
        State::Exited => vec![Fact::plain(["has", "have"], "exited")],
    };
    facts.into_iter().map(|fact| (rank, fact)).collect()
}

fn abridge<T>(entries: &[T], tell: impl Fn(&T) -> Fact, more: &str) -> Vec<Fact> {
    let mut facts = Vec::new();
    for fact in entries.iter().take(Snapshot::MOST_ENTRIES).map(tell) {
        if facts.contains(&fact) {
            continue;
        }
        if facts.len() == MOST_TOLD {
            facts.push(Fact::plain(["has", "have"], more));
            break;
        }
        facts.push(fact);
    }
    facts
}

fn on(communicator: u32) -> String {
    if communicator == 0 { String::new() } else { format!(" on communicator {communicator}") }
}

fn holding(&Arrival { source, tag, communicator, len }: &Arrival) -> Fact {
    let before =
        format!("an unmatched message of {len} bytes, tag {tag}{}, from ", on(communicator));
    Fact { verb: ["holds", "hold"], before, peer: Some(source), after: String::new() }
}

fn waiting(rank: usize, wait: &Wait, states: &[State]) -> Fact {
    let verb = ["waits", "wait"];
    let fate = |peer: Option<u32>| match states.get(peer? as usize)? {
        State::Exited => Some(", which has exited".to_owned()),
        State::Finalized => Some(", which has finalized".to_owned()),
        _ => None,
    };
    match *wait {
        Wait::Receive { source, tag, communicator } => {
            let what = tag.map_or("any tag".into(), |tag| format!("tag {tag}"));
            let anyone = if source.is_none() { "any rank" } else { "" };
            let before = format!("for {what}{} from {anyone}", on(communicator));
            let after = near_miss(rank, (source, tag, communicator), states).or(fate(source));
            Fact { verb, before, peer: source, after: after.unwrap_or_default() }
        }
        Wait::Send { destination, tag, communicator }
        | Wait::EagerRoom { destination, tag, communicator } => {
            let (before, peer) =
                (format!("to send tag {tag}{} to ", on(communicator)), Some(destination));
            let is_full = matches!(wait, Wait::EagerRoom { .. }).then(|| NO_ROOM.to_owned());
            Fact { verb, before, peer, after: fate(peer).or(is_full).unwrap_or_default() }
        }
        Wait::Collective { ref name, communicator } => {
            let mut text = format!("in {}{}", name.escape_debug(), on(communicator));
            let absent: Vec<_> = absentees(wait, states).collect();
            if !absent.is_empty() {
                text += &format!(", without {}", name_ranks(&absent));
            }
            Fact::plain(verb, &text)
        }
    }
}

/// The ranks that keep a collective of the whole job waiting. The members of other communicators
/// are not known here.
fn absentees<'a>(wait: &'a Wait, states: &'a [State]) -> impl Iterator<Item = usize> + 'a {
    let of_world = matches!(wait, Wait::Collective { communicator: 0, .. });
    (0..if of_world { states.len() } else { 0 }).filter(move |&r| !states[r].waits().contains(wait))
}

/// A message for `rank` that differs in only one respect from the one that it waits for.
fn near_miss(
    rank: usize,
    (source, tag, communicator): (Option<u32>, Option<u32>, u32),
    states: &[State],
) -> Option<String> {
    let State::Answered(snapshot) = &states[rank] else { return None };
    let arrived = snapshot.unmatched.iter().map(|it| (it.source, it.tag, it.communicator));
    let senders_waits = source.and_then(|source| states.get(source as usize)).map(State::waits);
    let held_back = senders_waits.unwrap_or_default().iter().filter_map(|wait| match *wait {
        Wait::Send { destination, tag, communicator }
        | Wait::EagerRoom { destination, tag, communicator }
            if destination as usize == rank =>
        {
            Some((source?, tag, communicator))
        }
        _ => None,
    });
    let misses = arrived.chain(held_back).filter_map(|(from, sent, sent_on)| {
        let who = if source.is_some() { "which".into() } else { format!("and rank {from}") };
        let fits = |wanted: Option<u32>, found| wanted.is_none_or(|wanted| wanted == found);
        match (fits(source, from), fits(tag, sent), communicator == sent_on) {
            (true, false, true) => Some((0, format!(", {who} sent tag {sent}"))),
            (true, true, false) => Some((1, format!(", {who} sent it on communicator {sent_on}"))),
            (false, true, true) if tag.is_some() => Some((2, format!(", but rank {from} sent it"))),
            _ => None,
        }
    });
    misses.min_by_key(|&(likelihood, _)| likelihood).map(|(_, text)| text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn receive(source: usize, tag: u32) -> Wait {
        Wait::Receive { source: Some(source as u32), tag: Some(tag), communicator: 0 }
    }

    fn waits(waits: impl IntoIterator<Item = Wait>) -> State {
        State::Answered(Snapshot { waits: waits.into_iter().collect(), unmatched: Vec::new() })
    }

    #[test]
    fn a_message_that_differs_in_one_respect_is_pointed_out() {
        for ((source, tag, communicator), words) in [
            ((1, 8, 0), ", which sent tag 8"),
            ((1, 7, 3), ", which sent it on communicator 3"),
            ((2, 7, 0), ", but rank 2 sent it"),
            ((2, 8, 0), ", which has exited"),
        ] {
            let unmatched = vec![Arrival { source, tag, communicator, len: 16 }];
            let waiting = State::Answered(Snapshot { waits: vec![receive(1, 7)], unmatched });
            let lines = report(&[waiting, State::Exited, State::Silent]);
            assert_eq!(lines[0], format!("rank 0 waits for tag 7 from rank 1{words}"));
            assert!(lines[1].starts_with("rank 0 holds an unmatched message of 16 bytes, tag "));
        }
    }

    #[test]
    fn a_ring_of_receives_is_one_line_and_a_cycle() {
        let states: Vec<_> = (0..1000).map(|rank| waits([receive((rank + 1) % 1000, 7)])).collect();
        let lines = [
            "ranks 0-999 wait for tag 7 from the next rank",
            "1000 ranks wait in a cycle: 0 -> 1 -> 2 -> 3 -> 4 -> 5 -> ... -> 999 -> 0",
        ];
        assert_eq!(report(&states), lines);
    }

    #[test]
    fn ranks_that_wait_for_one_rank_are_folded_and_make_no_cycle() {
        let mut states = vec![waits([receive(2, 1), receive(2, 1)]); 6];
        states[2] = State::Silent;
        let lines = [
            "ranks 0-1, 3-5 wait for tag 1 from rank 2",
            "rank 2 is outside the library or stopped (no answer in 1 s)",
        ];
        assert_eq!(report(&states), lines);
    }

    #[test]
    fn a_collective_names_who_is_missing() {
        let mut states =
            vec![waits([Wait::Collective { name: "barrier".into(), communicator: 0 }]); 3];
        states[2] = waits([Wait::Send { destination: 1, tag: 4, communicator: 0 }]);
        let lines = [
            "ranks 0-1 wait in barrier, without rank 2",
            "rank 2 waits to send tag 4 to rank 1",
            "2 ranks wait in a cycle: 2 -> 1 -> 2",
        ];
        assert_eq!(report(&states), lines);
    }

    #[test]
    fn a_report_stays_short_whatever_ranks_say() {
        let state = |rank: u32| waits((0..64).map(|tag| receive(4_000_000, rank * 64 + tag)));
        assert_eq!(report(&(0..500).map(state).collect::<Vec<_>>()).len(), MOST_LINES + 1);
    }
}
