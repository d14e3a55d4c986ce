//! Runs the schedules of many ranks in one thread, as strictly as their contract allows.
//!
//! A send ends only when it is received, and no two steps of a round may touch the same bytes
//! unless both only read them.

use std::collections::{HashMap, VecDeque};

use rankwire_core::collective::{Area, Call, Place, Schedule, Step, Topology};

pub type Combine = fn(u64, u64) -> u64;

/// Memory is words, so every length is a multiple of this.
pub const WORD: usize = 8;

/// What memory holds before it is written.
pub const UNTOUCHED: u64 = 0xdead_beef_dead_beef;

pub struct Rank {
    pub call: Call,
    pub input: Vec<u64>,
    pub output: Vec<u64>,
}

/// What a run cost.
#[derive(Debug, Default)]
pub struct Cost {
    /// The longest chain of messages, each sent after the one before was received.
    pub depth: usize,
    /// The most messages that one rank sent and received.
    pub busiest: usize,
    /// The most rounds of messages that one rank waited for.
    pub rounds: usize,
    /// The time taken, if a rank can send one byte and receive one in each unit of it.
    pub time: usize,
    pub scratch: usize,
    /// The sender, receiver and length of every message.
    pub messages: Vec<(usize, usize, usize)>,
    /// The rank of every step that combines.
    pub combiners: Vec<usize>,
}

#[derive(Default)]
struct State {
    schedule: Schedule,
    next_step: usize,
    next_segment: Option<usize>,
    scratch: Vec<u64>,
    open: usize,
    depth: usize,
    messages: usize,
    rounds: usize,
    /// When its last send and its last receive ended, or else its round began.
    sent_at: usize,
    received_at: usize,
}

struct Machine<'a> {
    ranks: &'a mut [Rank],
    states: Vec<State>,
    sends: HashMap<(usize, usize), VecDeque<(Place, usize)>>,
    receives: HashMap<(usize, usize), VecDeque<Place>>,
    runnable: Vec<usize>,
    combine: Combine,
    cost: Cost,
}

pub fn run(topology: &Topology, ranks: &mut [Rank], combine: Combine) -> Cost {
    let size = ranks.len();
    let mut machine = Machine {
        ranks,
        states: (0..size).map(|_| State { next_segment: Some(0), ..State::default() }).collect(),
        sends: HashMap::new(),
        receives: HashMap::new(),
        runnable: (0..size).collect(),
        combine,
        cost: Cost::default(),
    };
    while let Some(rank) = machine.runnable.pop() {
        machine.advance(topology, rank);
    }
    for (rank, state) in machine.states.iter().enumerate() {
        assert_eq!(state.open, 0, "rank {rank} is stuck in {:?}", state.schedule);
        machine.cost.depth = machine.cost.depth.max(state.depth);
        machine.cost.busiest = machine.cost.busiest.max(state.messages);
    }
    machine.cost
}

impl Machine<'_> {
    fn advance(&mut self, topology: &Topology, rank: usize) {
        loop {
            let state = &mut self.states[rank];
            let Some(&step) = state.schedule.steps().get(state.next_step) else {
                let Some(start) = state.next_segment else { return };
                state.next_segment =
                    state.schedule.plan(&self.ranks[rank].call, topology, rank, start);
                check_rounds(state.schedule.steps());
                let rounds = state.schedule.steps().split(|&step| step == Step::Wait);
                let is_message =
                    |step: &Step| matches!(step, Step::Send { .. } | Step::Receive { .. });
                state.rounds += rounds.filter(|round| round.iter().any(is_message)).count();
                self.cost.rounds = self.cost.rounds.max(state.rounds);
                state.next_step = 0;
                state.scratch = vec![UNTOUCHED; state.schedule.scratch_len() / WORD];
                self.cost.scratch = self.cost.scratch.max(state.schedule.scratch_len());
                continue;
            };
            if step == Step::Wait && state.open > 0 {
                return;
            }
            state.next_step += 1;
            match step {
                Step::Send { peer, from } => {
                    state.open += 1;
                    self.sends.entry((rank, peer)).or_default().push_back((from, state.depth));
                    self.deliver(rank, peer);
                }
                Step::Receive { peer, to } => {
                    state.open += 1;
                    self.receives.entry((peer, rank)).or_default().push_back(to);
                    self.deliver(peer, rank);
                }
                Step::Copy { to, from } => {
                    let words = self.words(rank, from).to_vec();
                    self.words(rank, to).copy_from_slice(&words);
                }
                Step::Reduce { to, left, right } => self.reduce(rank, [to, left, right]),
                Step::Wait => {
                    let now = state.sent_at.max(state.received_at);
                    (state.sent_at, state.received_at) = (now, now);
                    self.cost.time = self.cost.time.max(now);
                }
            }
        }
    }

    fn reduce(&mut self, rank: usize, [to, left, right]: [Place; 3]) {
        let (left, combine) = (self.words(rank, left).to_vec(), self.combine);
        let pairs = left.into_iter().zip(self.words(rank, right));
        let words: Vec<u64> = pairs.map(|(a, b)| combine(a, *b)).collect();
        self.words(rank, to).copy_from_slice(&words);
        self.cost.combiners.push(rank);
    }

    fn deliver(&mut self, sender: usize, receiver: usize) {
        assert_ne!(sender, receiver);
        let pair = (sender, receiver);
        let (sends, receives) =
            (self.sends.entry(pair).or_default(), self.receives.entry(pair).or_default());
        let (Some(&(from, depth)), Some(&to)) = (sends.front(), receives.front()) else {
            return;
        };
        sends.pop_front();
        receives.pop_front();
        let words = self.words(sender, from).to_vec();
        let (may_be_short, room) = (self.ranks[receiver].call.may_receive_less(), to.len);
        let to = Place { len: if may_be_short { room.min(from.len) } else { room }, ..to };
        self.words(receiver, to).copy_from_slice(&words);
        self.states[receiver].depth = self.states[receiver].depth.max(depth + 1);
        let end = self.states[sender].sent_at.max(self.states[receiver].received_at) + from.len;
        (self.states[sender].sent_at, self.states[receiver].received_at) = (end, end);
        self.cost.messages.push((sender, receiver, from.len));
        for rank in [sender, receiver] {
            self.states[rank].open -= 1;
            self.states[rank].messages += 1;
            self.runnable.push(rank);
        }
    }

    fn words(&mut self, rank: usize, place: Place) -> &mut [u64] {
        if place.len == 0 {
            return &mut [];
        }
        assert!((place.offset | place.len).is_multiple_of(WORD), "{place:?} splits an element");
        let area = match place.area {
            Area::Input => &mut self.ranks[rank].input,
            Area::Output => &mut self.ranks[rank].output,
            Area::Scratch => &mut self.states[rank].scratch,
        };
        &mut area[place.offset / WORD..][..place.len / WORD]
    }
}

fn check_rounds(steps: &[Step]) {
    assert!(matches!(steps.last(), None | Some(Step::Wait)));
    for round in steps.split(|&step| step == Step::Wait) {
        let mut uses = Vec::new();
        for &step in round {
            match step {
                Step::Send { from, .. } => uses.push((from, false)),
                Step::Receive { to, .. } => uses.push((to, true)),
                Step::Copy { to, from } => uses.extend([(to, true), (from, false)]),
                Step::Reduce { to, left, right } => {
                    uses.push((to, true));
                    uses.extend([left, right].iter().filter(|&&p| p != to).map(|&p| (p, false)));
                }
                Step::Wait => {}
            }
        }
        uses.retain(|(place, _)| place.len > 0);
        uses.sort_by_key(|(place, _)| (place.area as u8, place.offset));
        let (mut used_to, mut written_to) = ((0, 0), (0, 0));
        for (place, is_written) in uses {
            assert!(!is_written || place.area != Area::Input, "the input is written in {round:?}");
            let start = (place.area as u8, place.offset);
            assert!(start >= if is_written { used_to } else { written_to }, "race in {round:?}");
            used_to = used_to.max((start.0, start.1 + place.len));
            if is_written {
                written_to = used_to;
            }
        }
    }
}
