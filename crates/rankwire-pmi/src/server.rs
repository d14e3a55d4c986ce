//! The launcher's end of the protocol. It does no I/O: bytes go in, actions come out.

use std::collections::HashMap;

use crate::line::{self, field};
use crate::{Secret, extension, mapping};

const MAPPING_KEY: &str = "PMI_process_mapping";

/// What the launcher must do about the bytes that a rank sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send a line, which has its newline, to a rank.
    Reply {
        /// The rank to send it to.
        rank: usize,
        /// The line.
        line: String,
    },
    /// Send these bytes to every rank: the last has reached a barrier.
    Release(Vec<u8>),
    /// The sender has joined the job.
    Joined,
    /// The sender asks to end the job with this code.
    Abort(i32),
    /// The sender broke the protocol and cannot go on. The text completes "rank N ...".
    Violation(String),
}

#[derive(Debug, Default)]
struct Member {
    program: usize,
    received: Vec<u8>,
    joined: bool,
    finalized: bool,
    in_barrier: bool,
    /// The length of the share that it is in the middle of sending.
    announced: Option<usize>,
    /// What it brought to the barrier, if that is a gather.
    share: Option<Vec<u8>>,
}

/// The key-value store and barrier of one job.
#[derive(Debug)]
pub struct Server {
    name: String,
    members: Vec<Member>,
    in_barrier: usize,
    store: HashMap<String, String>,
    /// Puts stay hidden until the barrier, as under Slurm. A script can then run several programs
    /// in a row: the next one's keys cannot replace those that a slow rank has yet to read.
    staged: HashMap<String, String>,
    secret: Option<Secret>,
}

impl Server {
    /// A job called `name`, with a rank for each item of `programs`: the index of what it runs.
    pub fn new(name: &str, programs: impl IntoIterator<Item = usize>) -> Server {
        let members: Vec<_> =
            programs.into_iter().map(|program| Member { program, ..Member::default() }).collect();
        let (name, nodes) = (name.to_owned(), vec![0; members.len()]);
        let (store, staged) = (HashMap::new(), HashMap::new());
        Server { name, members, in_barrier: 0, store, staged, secret: None }.placed_on(&nodes)
    }

    /// Says which node each rank is on. Without this, all are on one.
    pub fn placed_on(mut self, nodes: &[usize]) -> Server {
        self.store.remove(MAPPING_KEY);
        self.store.extend(mapping::describe(nodes).map(|text| (MAPPING_KEY.to_owned(), text)));
        self
    }

    /// Offers our own client more than PMI-1: this secret, gathers in one round trip, inquiries.
    pub fn extended(self, secret: Secret) -> Server {
        Server { secret: Some(secret), ..self }
    }

    /// Takes bytes from `rank`, cut anywhere.
    pub fn receive(&mut self, rank: usize, bytes: &[u8]) -> Vec<Action> {
        let mut actions = Vec::new();
        self.members[rank].received.extend_from_slice(bytes);
        loop {
            let member = &mut self.members[rank];
            let served = if let Some(len) = member.announced {
                if member.received.len() < len {
                    return actions;
                }
                member.share = Some(member.received.drain(..len).collect());
                member.announced = None;
                self.enter_barrier(rank, &mut actions)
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

    /// Whether `rank` has joined and not yet finalized.
    pub fn is_joined(&self, rank: usize) -> bool {
        self.members[rank].joined
    }

    /// Whether `rank` has ever finalized.
    pub fn has_finalized(&self, rank: usize) -> bool {
        self.members[rank].finalized
    }

    /// Whether other ranks are in a barrier that `rank` has not entered.
    pub fn is_awaited(&self, rank: usize) -> bool {
        self.in_barrier > 0 && !self.members[rank].in_barrier
    }

    /// Whether `rank` is in a barrier or a gather.
    pub fn is_waiting(&self, rank: usize) -> bool {
        self.members[rank].in_barrier
    }

    fn serve(
        &mut self,
        rank: usize,
        request: &str,
        actions: &mut Vec<Action>,
    ) -> Result<(), String> {
        let unsupported = || {
            format!(
                "sent a PMI request that this launcher does not serve: `{}`",
                line::excerpt(request)
            )
        };
        let required = |key| field(request, key).ok_or_else(unsupported);
        let share_limit = extension::share_limit(self.members.len());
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
                let offer = self.secret.map_or(String::new(), |secret| {
                    format!(" rankwire={} secret={}", extension::VERSION, secret.to_hex())
                });
                format!("response_to_init rc=0 pmi_version=1 pmi_subversion=1{offer}")
            }
            "init" => "response_to_init rc=-1 pmi_version=1 pmi_subversion=1".into(),
            "get_maxes" => "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={}", self.name),
            "get_appnum" => format!("appnum rc=0 appnum={}", member.program),
            "get_universe_size" => format!("universe_size rc=0 size={}", self.members.len()),
            "put" => {
                self.staged.insert(required("key")?.into(), required("value")?.into());
                "put_result rc=0".into()
            }
            "get" => match self.store.get(required("key")?) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=1 msg=key_not_found".into(),
            },
            "barrier_in" if !member.in_barrier => return self.enter_barrier(rank, actions),
            "rw_gather" if self.secret.is_some() && !member.in_barrier => {
                let len = required("len")?.parse().map_err(|_| unsupported())?;
                if len > share_limit {
                    return Err(format!(
                        "gave {len} bytes at start-up, but a rank of this job may give {share_limit}"
                    ));
                }
                member.announced = Some(len);
                return Ok(());
            }
            // Whoever reads the socket has taken the descriptor that came with it.
            "rw_inquiries" if self.secret.is_some() => return Ok(()),
            "finalize" => {
                (member.joined, member.finalized) = (false, true);
                "finalize_ack rc=0".into()
            }
            "abort" => {
                let code = field(request, "exitcode").and_then(|code| code.parse().ok());
                actions.push(Action::Abort(code.unwrap_or(1)));
                return Ok(());
            }
            _ => return Err(unsupported()),
        };
        actions.push(Action::Reply { rank, line: format!("cmd={reply}\n") });
        Ok(())
    }

    fn enter_barrier(&mut self, rank: usize, actions: &mut Vec<Action>) -> Result<(), String> {
        self.members[rank].in_barrier = true;
        self.in_barrier += 1;
        if self.in_barrier < self.members.len() {
            return Ok(());
        }
        self.in_barrier = 0;
        self.store.extend(self.staged.drain());
        let (mut gathered, mut sharers) = (Vec::new(), 0);
        for member in &mut self.members {
            member.in_barrier = false;
            if let Some(share) = member.share.take() {
                extension::append_share(&mut gathered, &share);
                sharers += 1;
            }
        }
        let release = if sharers == 0 {
            b"cmd=barrier_out rc=0\n".to_vec()
        } else if sharers == self.members.len() {
            [format!("cmd=rw_gathered len={}\n", gathered.len()).into_bytes(), gathered].concat()
        } else {
            return Err("is at another step of start-up than other ranks; all must use the same \
                        message library, in the same version"
                .into());
        };
        actions.push(Action::Release(release));
        Ok(())
    }
}
