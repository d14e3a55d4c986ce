//! The launcher's end of the protocol. It does no I/O: bytes go in, actions come out.

use std::collections::HashMap;

use crate::frame::Frames;
use crate::line::{self, field};
use crate::mapping::{self, Mapping};
use crate::spawn::Spawn;
use crate::{NameRequest, Secret, extension};

/// What the launcher must do about the bytes that a rank sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send bytes to a rank.
    Reply {
        /// The rank to send them to.
        rank: usize,
        /// A line with its newline, and what the line announces.
        bytes: Vec<u8>,
    },
    /// Send these bytes to every rank: the last has reached a barrier.
    Release(Vec<u8>),
    /// The same, for the ranks of one host.
    ReleaseHost {
        /// The host, as numbered for [`Server::placed_on`].
        host: usize,
        /// What each of its ranks gets.
        bytes: Vec<u8>,
    },
    /// The sender has joined the job.
    Joined,
    /// The sender asks for a further job, and waits for [`Server::answer_spawn`].
    Spawn(Spawn),
    /// The sender waits for what [`Names::serve`](crate::Names::serve) makes of this.
    Name(NameRequest),
    /// The sender asks to end the job with this code.
    Abort(i32),
    /// The sender broke the protocol and cannot go on. The text completes "rank N ...".
    Violation(String),
}

/// The kinds of barrier. All ranks must be in the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fence {
    Plain,
    Gather,
    Publish { round: u64 },
}

/// What the bytes after a line are.
#[derive(Clone, Copy, Debug)]
enum Payload {
    Share(Fence),
    Spawn,
}

#[derive(Debug, Default)]
struct Member {
    program: usize,
    received: Vec<u8>,
    joined: bool,
    finalized: bool,
    failed: bool,
    in_fence: bool,
    /// What it is in the middle of sending, and how long that is.
    announced: Option<(Payload, usize)>,
    /// What it brought to the fence.
    share: Vec<u8>,
    /// How many failures it knows of, if it has asked to hear of more.
    known_failures: Option<usize>,
}

/// The key-value store and barrier of one job.
#[derive(Debug)]
pub struct Server {
    name: String,
    members: Vec<Member>,
    /// Each host's ranks.
    hosts: Vec<Vec<usize>>,
    most_on_one_host: usize,
    mapping: String,
    /// The fence that ranks are in, and how many are.
    fence: Option<(Fence, usize)>,
    /// Failed ranks that are not in that fence.
    missing: usize,
    store: HashMap<String, String>,
    /// Puts stay hidden until the barrier, as under Slurm. A script can then run several programs
    /// in a row: the next one's keys cannot replace those that a slow rank has yet to read.
    staged: HashMap<String, String>,
    /// Each round's shares, by rank.
    published: HashMap<u64, Vec<Vec<u8>>>,
    secret: Option<Secret>,
    universe_size: usize,
    /// From the rank that spawned this job.
    greeting: Option<Vec<u8>>,
    keeps_going: bool,
    failed: Vec<usize>,
}

impl Server {
    /// A job called `name`, with a rank for each item of `programs`: the index of what it runs.
    pub fn new(name: &str, programs: impl IntoIterator<Item = usize>) -> Server {
        let members: Vec<_> =
            programs.into_iter().map(|program| Member { program, ..Member::default() }).collect();
        let one_host = vec![0; members.len()];
        let server = Server {
            name: name.to_owned(),
            members,
            hosts: Vec::new(),
            most_on_one_host: 0,
            mapping: String::new(),
            fence: None,
            missing: 0,
            store: HashMap::new(),
            staged: HashMap::new(),
            published: HashMap::new(),
            secret: None,
            universe_size: 0,
            greeting: None,
            keeps_going: false,
            failed: Vec::new(),
        };
        server.placed_on(&one_host)
    }

    /// Says which host each rank is on. Without this, all are on one.
    pub fn placed_on(mut self, hosts: &[usize]) -> Server {
        self.hosts = vec![Vec::new(); hosts.iter().max().map_or(0, |last| last + 1)];
        hosts.iter().enumerate().for_each(|(rank, &host)| self.hosts[host].push(rank));
        self.most_on_one_host = self.hosts.iter().map(Vec::len).max().unwrap_or(0);
        self.mapping = Mapping::of(hosts).to_string();
        self.store.remove(mapping::KEY);
        if self.mapping.len() <= mapping::LENGTH_LIMIT {
            self.store.insert(mapping::KEY.into(), self.mapping.clone());
        }
        self
    }

    /// Offers our own client more than PMI-1: this secret, fences in one round trip, inquiries.
    pub fn extended(self, secret: Secret) -> Server {
        Server { secret: Some(secret), ..self }
    }

    /// Says whether ranks may watch for the failures that [`Self::exclude`] records.
    pub fn keeping_going(self, keeps_going: bool) -> Server {
        Server { keeps_going, ..self }
    }

    /// Says how many slots the hosts have, and what the rank that spawned the job, if any, tells it.
    pub fn within(self, universe_size: usize, greeting: Option<Vec<u8>>) -> Server {
        Server { universe_size, greeting, ..self }
    }

    /// Tells `rank` that the job it asked for has started, or why it has not.
    pub fn answer_spawn(&self, rank: usize, outcome: Result<(), &str>) -> Action {
        let why = outcome.err().unwrap_or_default();
        Action::Reply { rank, bytes: extension::reply("rw_spawned", why.as_bytes()) }
    }

    /// Takes bytes from `rank`, cut anywhere.
    pub fn receive(&mut self, rank: usize, bytes: &[u8]) -> Vec<Action> {
        let mut actions = Vec::new();
        if self.members[rank].failed {
            return actions;
        }
        self.members[rank].received.extend_from_slice(bytes);
        loop {
            let member = &mut self.members[rank];
            let served = if let Some((payload, len)) = member.announced {
                if member.received.len() < len {
                    return actions;
                }
                let bytes = member.received.drain(..len).collect();
                member.announced = None;
                self.take_payload(rank, payload, bytes, &mut actions)
            } else if let Some(request) = line::take(&mut member.received) {
                self.serve(rank, &request, &mut actions)
            } else {
                break;
            };
            actions.extend(served.err().map(Action::Violation));
        }
        if self.members[rank].received.len() > line::RECEIVE_LIMIT {
            self.members[rank].received.clear();
            actions.push(Action::Violation("wrote something other than PMI-1 to PMI_FD".into()));
        }
        actions
    }

    /// Lets the job go on without these ranks, which are dead: the others are told, and plain
    /// barriers no longer wait for them. A fence with data still does, since all need their shares.
    pub fn exclude(&mut self, ranks: &[usize]) -> Vec<Action> {
        for &rank in ranks {
            let member = &mut self.members[rank];
            if !std::mem::replace(&mut member.failed, true) {
                member.known_failures = None;
                self.missing += usize::from(!member.in_fence);
                self.failed.push(rank);
            }
        }
        let mut actions = Vec::new();
        (0..self.members.len()).for_each(|rank| self.tell_of_failures(rank, &mut actions));
        self.release_if_complete(&mut actions);
        actions
    }

    /// Whether `rank` has joined and not yet finalized.
    pub fn is_joined(&self, rank: usize) -> bool {
        self.members[rank].joined
    }

    /// Whether `rank` has ever finalized.
    pub fn has_finalized(&self, rank: usize) -> bool {
        self.members[rank].finalized
    }

    /// Whether any rank is in a barrier.
    pub fn has_waiters(&self) -> bool {
        self.fence.is_some()
    }

    /// Whether other ranks are in a barrier that cannot end before `rank` has entered it.
    pub fn is_awaited(&self, rank: usize) -> bool {
        let Member { in_fence, failed, .. } = self.members[rank];
        self.fence.is_some_and(|(fence, _)| !in_fence && (!failed || fence != Fence::Plain))
    }

    /// Whether `rank` is in a barrier or a gather.
    pub fn is_waiting(&self, rank: usize) -> bool {
        self.members[rank].in_fence
    }

    fn serve(
        &mut self,
        rank: usize,
        request: &str,
        actions: &mut Vec<Action>,
    ) -> Result<(), String> {
        let required = |key| field(request, key).ok_or_else(|| unsupported(request));
        let member = &mut self.members[rank];
        let reply = match required("cmd")? {
            "init" if member.joined => {
                return Err("joined the job twice; each process must finalize before the next \
                            one of the same rank starts"
                    .into());
            }
            "init" if required("pmi_version")? == "1" => {
                member.joined = true;
                actions.push(Action::Joined);
                format!("response_to_init rc=0 pmi_version=1 pmi_subversion=1{}", self.offer())
            }
            "init" => "response_to_init rc=-1 pmi_version=1 pmi_subversion=1".into(),
            "get_maxes" => "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={}", self.name),
            "get_appnum" => format!("appnum rc=0 appnum={}", member.program),
            "get_universe_size" => {
                format!("universe_size rc=0 size={}", self.universe_size.max(self.members.len()))
            }
            "put" => {
                self.staged.insert(required("key")?.into(), required("value")?.into());
                "put_result rc=0".into()
            }
            "get" => match self.store.get(required("key")?) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=1 msg=key_not_found".into(),
            },
            "barrier_in" if !member.in_fence => return self.enter(rank, Fence::Plain, actions),
            command @ ("publish_name" | "lookup_name" | "unpublish_name") => {
                let name = required("service")?.into();
                actions.push(Action::Name(match command {
                    "publish_name" => NameRequest::Publish { name, port: required("port")?.into() },
                    "lookup_name" => NameRequest::Lookup { name },
                    _ => NameRequest::Unpublish { name },
                }));
                return Ok(());
            }
            "finalize" => {
                (member.joined, member.finalized, member.known_failures) = (false, true, None);
                "finalize_ack rc=0".into()
            }
            "abort" => {
                let code = field(request, "exitcode").and_then(|code| code.parse().ok());
                actions.push(Action::Abort(code.unwrap_or(1)));
                return Ok(());
            }
            _ if self.secret.is_some() => return self.serve_extension(rank, request, actions),
            _ => return Err(unsupported(request)),
        };
        actions.push(Action::Reply { rank, bytes: format!("cmd={reply}\n").into() });
        Ok(())
    }

    /// The fields by which the reply to `init` offers the extensions.
    fn offer(&self) -> String {
        let Some(secret) = self.secret else { return String::new() };
        let (version, secret) = (extension::VERSION, secret.to_hex());
        let [keeps_going, spawned] = [self.keeps_going, self.greeting.is_some()].map(u8::from);
        format!(
            " rankwire={version} secret={secret} directory=1 keep_going={keeps_going} \
             spawn=1 spawned={spawned}"
        )
    }

    fn serve_extension(
        &mut self,
        rank: usize,
        request: &str,
        actions: &mut Vec<Action>,
    ) -> Result<(), String> {
        let number = |key| {
            field(request, key).and_then(|it| it.parse().ok()).ok_or_else(|| unsupported(request))
        };
        let in_fence = self.members[rank].in_fence;
        match field(request, "cmd").unwrap_or_default() {
            "rw_gather" if !in_fence => {
                self.expect_share(rank, Fence::Gather, number("len")?, self.members.len())?;
            }
            "rw_publish" if !in_fence => {
                let fence = Fence::Publish { round: number("round")? as u64 };
                // Half of a reply is left for the mapping.
                self.expect_share(rank, fence, number("len")?, 2 * self.most_on_one_host)?;
            }
            "rw_get" => {
                let (shares, peer) =
                    (self.published.get(&(number("round")? as u64)), number("rank")?);
                let share: &Vec<u8> =
                    shares.and_then(|it| it.get(peer)).ok_or_else(|| unsupported(request))?;
                actions.push(Action::Reply { rank, bytes: extension::reply("rw_got", share) });
            }
            "rw_watch" if self.keeps_going => {
                self.members[rank].known_failures = Some(number("known")?);
                self.tell_of_failures(rank, actions);
            }
            "rw_spawn" if number("len")? <= extension::GATHER_LIMIT => {
                self.members[rank].announced = Some((Payload::Spawn, number("len")?));
            }
            "rw_greeting" => {
                let greeting = self.greeting.as_ref().ok_or_else(|| unsupported(request))?;
                actions
                    .push(Action::Reply { rank, bytes: extension::reply("rw_greeted", greeting) });
            }
            // Whoever reads the socket has taken the descriptor that came with it.
            "rw_inquiries" => {}
            _ => return Err(unsupported(request)),
        }
        Ok(())
    }

    fn take_payload(
        &mut self,
        rank: usize,
        payload: Payload,
        bytes: Vec<u8>,
        actions: &mut Vec<Action>,
    ) -> Result<(), String> {
        if let Payload::Share(fence) = payload {
            self.members[rank].share = bytes;
            return self.enter(rank, fence, actions);
        }
        let mut frames = Frames::default();
        frames.push(&bytes);
        let spawn = frames.take().ok().flatten().ok_or("sent a garbled request to spawn a job")?;
        actions.push(Action::Spawn(spawn));
        Ok(())
    }

    /// Prepares for `len` bytes, which will be one of `count` shares in a reply.
    fn expect_share(
        &mut self,
        rank: usize,
        fence: Fence,
        len: usize,
        count: usize,
    ) -> Result<(), String> {
        let limit = extension::share_limit(count);
        if len > limit {
            return Err(format!(
                "gave {len} bytes at start-up, but a rank of this job may give {limit}"
            ));
        }
        self.members[rank].announced = Some((Payload::Share(fence), len));
        Ok(())
    }

    fn tell_of_failures(&mut self, rank: usize, actions: &mut Vec<Action>) {
        let is_behind = |known: &mut usize| *known < self.failed.len();
        if let Some(known) = self.members[rank].known_failures.take_if(is_behind) {
            let news = extension::join_ranks(&self.failed[known..]);
            actions.push(Action::Reply { rank, bytes: extension::reply("rw_failed", &news) });
        }
    }

    fn enter(
        &mut self,
        rank: usize,
        fence: Fence,
        actions: &mut Vec<Action>,
    ) -> Result<(), String> {
        let (current, count) = self.fence.get_or_insert((fence, 0));
        if *current != fence {
            return Err("is at another step of start-up than other ranks; all must use the same \
                        message library, in the same version"
                .into());
        }
        *count += 1;
        self.members[rank].in_fence = true;
        self.release_if_complete(actions);
        Ok(())
    }

    fn release_if_complete(&mut self, actions: &mut Vec<Action>) {
        let is_complete = |&mut (fence, count): &mut (Fence, usize)| {
            count + if fence == Fence::Plain { self.missing } else { 0 } == self.members.len()
        };
        let Some((fence, _)) = self.fence.take_if(is_complete) else { return };
        self.missing = self.failed.len();
        self.store.extend(self.staged.drain());
        let leave = |member: &mut Member| {
            member.in_fence = false;
            std::mem::take(&mut member.share)
        };
        let shares: Vec<_> = self.members.iter_mut().map(leave).collect();
        match fence {
            Fence::Plain => actions.push(Action::Release(b"cmd=barrier_out rc=0\n".into())),
            Fence::Gather => {
                let gathered = extension::join_shares(shares.iter().map(Vec::as_slice));
                actions.push(Action::Release(extension::reply("rw_gathered", &gathered)));
            }
            Fence::Publish { round } => {
                for (host, ranks) in self.hosts.iter().enumerate() {
                    let near = ranks.iter().map(|&rank| &shares[rank][..]);
                    let payload = extension::join_shares(near.chain([self.mapping.as_bytes()]));
                    let bytes = extension::reply("rw_published", &payload);
                    actions.push(Action::ReleaseHost { host, bytes });
                }
                self.published.insert(round, shares);
            }
        }
    }
}

fn unsupported(request: &str) -> String {
    format!("sent a PMI request that this launcher does not serve: `{}`", line::excerpt(request))
}
