//! The process that looks after the ranks, from their start until none of their family is left.

use std::io::{self, PipeReader, Write};
use std::time::{Duration, Instant};

use rankwire_pmi::{Action, Server};
use rustix::process::{Pid, WaitStatus};
use tokio::time::sleep_until;

use super::family::{self, Family};
use super::flags::Job;
use super::inbox::Inbox;
use super::output::{self, Relay};
use super::signals::{self, Received};
use super::sys::{self, Inheritance};
use super::verdict::{Failure, Ledger, Verdict};
use super::watch::{Event, Watch};
use super::{say, spawn};

/// After a successful job, what its ranks left running (a `tee`, say) gets this long to finish.
const STRAGGLER_TIME: Duration = Duration::from_secs(1);

/// SIGKILL is repeated at this interval, for processes forked since the last round.
const KILL_INTERVAL: Duration = Duration::from_millis(50);

/// A process that outlives SIGKILL this long is stuck in the kernel, or is another user's.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

/// `timeout` and `pkill` reach the launcher twice; a repeat within this time is the same request.
const REPEAT_WINDOW: Duration = Duration::from_millis(100);

/// A second Ctrl-C within this time ends ranks that caught the first.
const SECOND_PRESS_WINDOW: Duration = Duration::from_secs(2);

/// The least time that an interrupted job gives the reader of its last output.
const FLUSH_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Phase {
    Running,
    /// All ranks have succeeded, but processes of theirs remain.
    Stragglers {
        until: Instant,
    },
    /// Everything has been asked to end.
    Grace {
        until: Instant,
    },
    Killing {
        since: Instant,
        next_round: Instant,
    },
}

/// A signal that asked the job to end.
#[derive(Clone, Copy)]
struct Interrupt {
    signal: i32,
    at: Instant,
    /// False for a single Ctrl-C, which a program may catch and carry on from.
    is_final: bool,
}

struct Keeper<'a> {
    job: &'a Job,
    pids: Vec<Pid>,
    watch: Watch,
    server: Server,
    ledger: Ledger,
    family: Family,
    phase: Phase,
    interrupt: Option<Interrupt>,
    verdict: Option<Verdict>,
}

/// Runs the job in the forked child and returns its exit code.
pub fn run(job: &Job, inheritance: Inheritance, from_front: PipeReader) -> io::Result<u8> {
    // Its own name keeps `killall -9 rankwire` from taking both halves of the launcher.
    rustix::thread::set_name(c"rw-keeper")?;
    let family = Family::adopt()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let code = runtime.block_on(async {
        let inbox = Inbox::new(from_front)?;
        let started = spawn::start(job, inheritance)?;
        let relay = started.output.start()?;
        let mut keeper = Keeper {
            job,
            ledger: Ledger::new(started.pids.len()),
            pids: started.pids,
            watch: started.watch,
            server: Server::new(&format!("rankwire-{}", std::process::id()), job.program_indices()),
            family,
            phase: Phase::Running,
            interrupt: None,
            verdict: started.failure,
        };
        keeper.supervise(&inbox, &relay).await?;
        keeper.family.remove_shared_memory();
        Ok(keeper.conclude(&inbox, relay).await)
    });
    // A thread may be stuck writing to a reader that never reads.
    runtime.shutdown_background();
    code
}

impl Keeper<'_> {
    async fn supervise(&mut self, inbox: &Inbox, relay: &Relay) -> io::Result<()> {
        let news = sys::readable(self.watch.descriptor().try_clone_to_owned()?)?;
        let mut front_lives = true;
        let mut children_changed = true;
        loop {
            // Reaped first and judged last, so that all that a rank said before its end is known.
            let mut exits = Vec::new();
            if std::mem::take(&mut children_changed) {
                exits.extend(std::iter::from_fn(|| self.family.reap()));
            }
            let now = Instant::now();
            for (rank, event) in self.watch.events()? {
                self.observe(rank, event, now);
            }
            for &(pid, status) in &exits {
                self.record_exit(pid, status, now);
            }
            self.look_for_stranded_ranks(now);
            let childless = self.ledger.all_exited() && !family::has_children();
            let deadline = self.advance(now, childless);
            if childless
                || matches!(self.phase, Phase::Killing { since, .. } if now > since + KILL_PATIENCE)
            {
                return Ok(());
            }
            let deadline = deadline.into_iter().chain(self.ledger.next_deadline(now)).min();
            tokio::select! {
                ready = news.readable() => ready?.clear_ready(),
                () = sleep_until(deadline.unwrap_or(now).into()), if deadline.is_some() => {}
                received = inbox.next(front_lives) => match received {
                    Some(Received { signal: libc::SIGCHLD, .. }) => children_changed = true,
                    Some(received) => self.pass_on(received, relay),
                    None => {
                        front_lives = false;
                        let at = Instant::now();
                        self.interrupt = Some(Interrupt { signal: libc::SIGKILL, at, is_final: true });
                        self.phase = Phase::Grace { until: at };
                    }
                },
            }
        }
    }

    fn observe(&mut self, rank: usize, event: Event, now: Instant) {
        // A rank that could not be started has a socket too.
        if rank >= self.pids.len() {
            return;
        }
        match event {
            Event::Sent(bytes, sender) => {
                for action in self.server.receive(rank, &bytes) {
                    self.perform(rank, action, sender, now);
                }
            }
            Event::Ended => self.ledger.depart(rank),
            Event::HungUp | Event::JoinerEnded if self.server.is_joined(rank) => {
                self.ledger.depart(rank);
                self.ledger.fall_silent(rank, now);
            }
            Event::HungUp => self.ledger.fall_silent(rank, now),
            Event::JoinerEnded => {}
        }
    }

    fn perform(&mut self, rank: usize, action: Action, sender: Option<Pid>, now: Instant) {
        match action {
            Action::Reply { rank, line } => {
                if !self.watch.reply(rank, &line) {
                    let failure = Failure::Misbehaved("does not read its PMI replies".into());
                    self.ledger.fail(rank, failure, now);
                }
            }
            Action::Release(bytes) => {
                for rank in 0..self.pids.len() {
                    self.watch.reply(rank, &String::from_utf8_lossy(&bytes));
                }
            }
            Action::Joined => {
                if let Some(joiner) = sender.filter(|&pid| pid != self.pids[rank]) {
                    self.family.note(joiner);
                    self.watch.follow_joiner(rank, joiner);
                }
            }
            Action::Abort(code) => self.ledger.fail(rank, Failure::Aborted(code), now),
            Action::Violation(what) => self.ledger.fail(rank, Failure::Misbehaved(what), now),
        }
    }

    fn record_exit(&mut self, pid: Pid, status: WaitStatus, now: Instant) {
        let Some(rank) = self.running_ranks().find(|&rank| self.pids[rank] == pid) else { return };
        self.ledger.exit(rank);
        let failure = match (status.terminating_signal(), status.exit_status()) {
            (Some(signal), _) => Failure::Killed(signal),
            (_, Some(code @ 1..)) => Failure::Exited(code as u8),
            _ if self.server.is_joined(rank) => Failure::Misbehaved(
                "exited without finalizing; every rank that joins the job must finalize".into(),
            ),
            _ => return,
        };
        self.ledger.fail(rank, failure, now);
    }

    /// Fails the job if ranks wait in a barrier for one that can never come.
    fn look_for_stranded_ranks(&mut self, now: Instant) {
        if self.ledger.first_failure_seen().is_some() {
            return;
        }
        let absent = |&rank: &usize| self.server.is_awaited(rank) && self.ledger.is_gone(rank, now);
        let Some(rank) = (0..self.pids.len()).find(absent) else { return };
        let what = if self.server.is_joined(rank) {
            "left the job without finalizing, while other ranks wait for it"
        } else if self.server.has_finalized(rank) {
            "has finalized, but other ranks still wait for it"
        } else if self.ledger.has_exited(rank) {
            "exited without joining the job, while other ranks wait for it in start-up"
        } else {
            "closed PMI_FD without joining the job, while other ranks wait for it in start-up"
        };
        self.ledger.fail(rank, Failure::Misbehaved(what.into()), now);
    }

    /// Takes the steps towards the job's end that are due, and says when the next one is.
    fn advance(&mut self, now: Instant, childless: bool) -> Option<Instant> {
        if self.verdict.is_none() && self.ledger.is_settled(now) {
            self.verdict = self.judge();
        }
        if childless {
            return None;
        }
        loop {
            self.phase = match self.phase {
                Phase::Running if self.verdict.is_some() => {
                    // After Ctrl-C the other ranks are already in their handlers.
                    if self.cause_of_failure().is_none() {
                        self.family.signal_all(&[libc::SIGTERM, libc::SIGCONT]);
                    }
                    Phase::Grace { until: now + self.job.grace }
                }
                Phase::Running if self.ledger.all_exited() => {
                    Phase::Stragglers { until: now + STRAGGLER_TIME }
                }
                Phase::Running => return None,
                Phase::Stragglers { until }
                | Phase::Grace { until }
                | Phase::Killing { next_round: until, .. }
                    if now < until =>
                {
                    return Some(until);
                }
                Phase::Stragglers { .. } => {
                    self.family.signal_all(&[libc::SIGTERM, libc::SIGCONT]);
                    Phase::Grace { until: now + self.job.grace }
                }
                Phase::Grace { .. } => {
                    // Judged now, since the deaths that follow are our own doing.
                    if self.verdict.is_none() {
                        self.verdict = self.judge().or_else(|| self.judge_overdue());
                    }
                    Phase::Killing { since: now, next_round: now }
                }
                Phase::Killing { since, .. } => {
                    self.family.signal_all(&[libc::SIGKILL]);
                    Phase::Killing { since, next_round: now + KILL_INTERVAL }
                }
            };
        }
    }

    fn judge(&self) -> Option<Verdict> {
        let (rank, failure) = self.ledger.culprit()?;
        let program = &self.job.programs[self.job.program_indices().nth(rank)?];
        let who = format!("rank {rank} ({})", program.name.display());
        let mut verdict = failure.verdict(&who, self.cause_of_failure());
        if verdict.code == signals::exit_code(libc::SIGPIPE) && output::stdout_is_closed() {
            verdict.message = None;
        }
        Some(verdict)
    }

    /// The verdict on ranks that outlast the grace that an interrupt gave them.
    fn judge_overdue(&self) -> Option<Verdict> {
        let (rank, signal) = (self.running_ranks().next()?, self.interrupt?.signal);
        let message = (signal != libc::SIGKILL).then(|| {
            format!(
                "rank {rank} was still running {:?} after {}, so the job was killed; --grace \
                 allows longer",
                self.job.grace,
                signals::describe(signal)
            )
        });
        Some(Verdict { message, ..Verdict::interrupted(signal) })
    }

    /// The signal that brought the first failure about, if one did.
    fn cause_of_failure(&self) -> Option<i32> {
        let (interrupt, failed) = (self.interrupt?, self.ledger.first_failure_seen()?);
        (interrupt.is_final || failed < interrupt.at + SECOND_PRESS_WINDOW)
            .then_some(interrupt.signal)
    }

    fn running_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.pids.len()).filter(|&rank| !self.ledger.has_exited(rank))
    }

    fn pass_on(&mut self, Received { signal, from_terminal }: Received, relay: &Relay) {
        let is_ending = signals::ENDING.contains(&signal);
        if is_ending && !self.note_interrupt(signal, from_terminal) {
            return;
        }
        // Ranks hear of a new size from the terminal before their stand-ins have it.
        let resized = signal == libc::SIGWINCH && relay.resize();
        if from_terminal && !resized {
            return;
        }
        if is_ending || resized || signal == libc::SIGCONT || signals::STOPPING.contains(&signal) {
            self.family.signal_all(&[signal]);
        } else {
            // A signal such as SIGUSR1 would kill helper processes that do not expect it.
            self.running_ranks().for_each(|rank| sys::kill(self.pids[rank], signal));
        }
    }

    /// Starts the grace period if the signal calls for it. False if it only repeats the last one.
    fn note_interrupt(&mut self, signal: i32, from_terminal: bool) -> bool {
        // Under `nohup` and the like, it is for ranks that have set a handler of their own.
        if sys::is_ignored(signal) {
            return true;
        }
        let at = Instant::now();
        let follows_within = |window| {
            self.interrupt.is_some_and(|last| last.signal == signal && at < last.at + window)
        };
        if follows_within(REPEAT_WINDOW) {
            return false;
        }
        let is_final = !from_terminal
            || follows_within(SECOND_PRESS_WINDOW)
            || self.interrupt.is_some_and(|last| last.is_final);
        self.interrupt = Some(Interrupt { signal, at, is_final });
        if is_final && matches!(self.phase, Phase::Running | Phase::Stragglers { .. }) {
            self.phase = Phase::Grace { until: at + self.job.grace };
        }
        true
    }

    /// Delivers the last output and then the verdict. A slow reader is waited for, unless the
    /// launcher has been told to end.
    async fn conclude(self, inbox: &Inbox, relay: Relay) -> u8 {
        let insisted = self.interrupt.filter(|last| last.is_final).map(|last| last.signal);
        let earlier = insisted.or(self.cause_of_failure());
        let Verdict { code, message } = self.verdict.unwrap_or_default();
        let report = async {
            let delivery = relay.finish().await;
            let mut code = code;
            let mut messages = Vec::from_iter(message);
            if let Some(error) = delivery.error {
                if code == 0 || code == signals::exit_code(libc::SIGPIPE) {
                    (code, messages) = (1, Vec::new());
                }
                messages.push(format!("cannot write the ranks' output: {error}"));
            }
            if family::has_children() {
                messages.push("some of the job's processes could not be killed".into());
            }
            let print = move || {
                if delivery.mid_line && !messages.is_empty() {
                    let _ = io::stderr().write_all(b"\n");
                }
                messages.iter().for_each(|message| say(message));
            };
            let _ = tokio::task::spawn_blocking(print).await;
            code
        };
        let give_up = async {
            let signal = match earlier {
                Some(signal) => signal,
                None => inbox.next_interrupt().await,
            };
            tokio::time::sleep(FLUSH_TIME.max(self.job.grace)).await;
            if code == 0 { signals::exit_code(signal) } else { code }
        };
        tokio::select! {
            code = report => code,
            code = give_up => code,
        }
    }
}
