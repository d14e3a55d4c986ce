//! The process that looks after the ranks, from their start until none of their family is left.

use std::collections::HashSet;
use std::io::{self, PipeReader};
use std::time::{Duration, Instant};

use rankwire_pmi::spawn::Progress;
use rankwire_pmi::{Action, Secret, Server};
use tokio::time::sleep_until;

use super::casualties::Casualties;
use super::conclusion::Conclusion;
use super::hosts::{Development, Hosts};
use super::inbox::Inbox;
use super::inquest::Inquest;
use super::interrupts::Interrupts;
use super::job::Job;
use super::node::{News, Order};
use super::notices::Notices;
use super::offspring::{Bulletin, Offspring};
use super::origin::Origin;
use super::output::{self, Output, Relay};
use super::registry::Registry;
use super::signals::{self, Received};
use super::sys::{self, Inheritance};
use super::verdict::{Failure, Ledger, Verdict};
use rankwire_pmi::hang::{self, State};

/// After a successful job, what its ranks left running (a `tee`, say) gets this long to finish.
const STRAGGLER_TIME: Duration = Duration::from_secs(1);

/// SIGKILL is repeated at this interval, for processes forked since the last round.
const KILL_INTERVAL: Duration = Duration::from_millis(50);

/// A process that outlives SIGKILL this long is stuck in the kernel, or is another user's.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

/// A host that has not confirmed the killing by then is left to its agent.
const HOST_PATIENCE: Duration = Duration::from_secs(1);

/// As from the `timeout` program.
const TIMEOUT_CODE: u8 = 124;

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

struct Keeper<'a> {
    job: &'a Job,
    hosts: Hosts<'a>,
    server: Server,
    ledger: Ledger,
    casualties: Casualties,
    inquest: Inquest,
    notices: Notices,
    offspring: Offspring,
    registry: Registry,
    /// Whoever spawned this job.
    origin: Option<Origin>,
    /// The ranks that it still waits for.
    unjoined: HashSet<usize>,
    phase: Phase,
    interrupts: Interrupts,
    /// When `--timeout` runs out, until it has.
    time_limit: Option<Instant>,
    verdict: Option<Verdict>,
    /// The rank that the verdict blames.
    culprit: Option<usize>,
    blames_host: bool,
}

/// Runs the job and returns its exit code. `stdin` is for a rank 0 on another host.
pub async fn run(
    job: &Job,
    inheritance: Inheritance,
    inbox: Inbox,
    stdin: Option<PipeReader>,
    origin: Option<Origin>,
) -> io::Result<u8> {
    let server = Server::new(&format!("rankwire-{}", std::process::id()), job.program_indices());
    let server = server.placed_on(&job.placement).extended(Secret::random()?);
    let greeting = origin.as_ref().map(|origin| origin.greeting.clone());
    let server = server.within(job.universe_size.unwrap_or(job.slots.count()), greeting);
    let registry = Registry::open(origin.as_ref().and_then(|origin| origin.registry.as_deref()))?;
    let (inquest, mut output) = (Inquest::new(job)?, Output::new(job)?);
    let hosts = tokio::select! {
        biased;
        hosts = Hosts::start(job, inheritance, stdin, &mut output) => hosts?,
        signal = inbox.next_interrupt() => return Ok(signals::exit_code(signal)),
    };
    let mut keeper = Keeper {
        job,
        hosts,
        server: server.keeping_going(job.keep_going),
        ledger: Ledger::new(&job.placement),
        casualties: Casualties::default(),
        inquest,
        notices: Notices::start(),
        offspring: Offspring::new(inheritance),
        registry,
        unjoined: origin.iter().flat_map(|_| 0..job.size()).collect(),
        origin,
        phase: Phase::Running,
        interrupts: Interrupts::default(),
        time_limit: job.timeout.map(|timeout| Instant::now() + timeout),
        verdict: None,
        culprit: None,
        blames_host: false,
    };
    let relay = output.start()?;
    keeper.supervise(&inbox, &relay).await?;
    keeper.hosts.family().remove_shared_memory();
    let insisted = keeper.interrupts.insisted();
    let mut local_ranks = (0..job.size()).filter(|&rank| job.host_of(rank).is_local);
    let place = |culprit| Some((culprit, local_ranks.position(|rank| rank == culprit)?));
    let mut conclusion = Conclusion {
        local_culprit: keeper.culprit.and_then(place),
        interrupt: insisted.or(keeper.cause_of_failure()),
        has_casualties: !keeper.casualties.is_empty(),
        verdict: keeper.verdict.unwrap_or_else(|| keeper.casualties.verdict()),
        notices: keeper.notices,
        blames_host: keeper.blames_host,
        trace_error: keeper.inquest.trace_error(),
        grace: job.grace(),
        hosts: keeper.hosts,
        relay,
    };
    let Some(origin) = keeper.origin else { return Ok(conclusion.deliver(&inbox).await) };
    // Why a job did not start is an error of the call that asked for it, and is not printed.
    let why_not = (!keeper.unjoined.is_empty()).then(|| {
        let unjoined = || "its ranks ended without joining it; each must call MPI_Init".into();
        conclusion.verdict.message.take().unwrap_or_else(unjoined)
    });
    let code = conclusion.deliver(&inbox).await;
    origin.report(&why_not.map_or(Progress::Ended(code), Progress::Failed));
    Ok(code)
}

impl Keeper<'_> {
    async fn supervise(&mut self, inbox: &Inbox, relay: &Relay) -> io::Result<()> {
        let mut front_lives = true;
        let mut children_changed = true;
        let mut lifeline = self.origin.as_ref().map(Origin::lifeline).transpose()?;
        loop {
            let developments = self.hosts.developments(std::mem::take(&mut children_changed))?;
            let now = Instant::now();
            developments.into_iter().for_each(|development| self.take_in(development, now));
            self.look_for_stranded_ranks(now);
            self.report_hang(now);
            let childless = self.is_over() && self.hosts.is_idle();
            let deadline = self.advance(now, childless);
            if childless
                || matches!(self.phase, Phase::Killing { since, .. } if now > since + KILL_PATIENCE)
            {
                return Ok(());
            }
            let others = [self.ledger.next_deadline(now), self.inquest.deadline(), self.time_limit];
            let deadline = others.into_iter().chain([deadline]).flatten().min();
            tokio::select! {
                stirred = self.hosts.stirred() => stirred?,
                bulletin = self.offspring.next() => self.hear_of_offspring(bulletin),
                Some(None) = async { Some(lifeline.as_ref()?.read().await) } => {
                    lifeline = None;
                    self.kill_at_once();
                }
                () = sleep_until(deadline.unwrap_or(now).into()), if deadline.is_some() => {}
                received = inbox.next(front_lives) => match received {
                    Some(Received { signal: libc::SIGCHLD, .. }) => children_changed = true,
                    Some(received) => self.pass_on(received, relay),
                    None => {
                        front_lives = false;
                        self.kill_at_once();
                    }
                },
            }
        }
    }

    /// Whether all ranks have exited, and all the jobs that they spawned.
    fn is_over(&self) -> bool {
        self.ledger.all_exited() && self.offspring.is_empty()
    }

    /// Whoever the job ran for has gone.
    fn kill_at_once(&mut self) {
        let at = Instant::now();
        self.interrupts.note(libc::SIGKILL, false, at);
        self.phase = Phase::Grace { until: at };
    }

    fn hear_of_offspring(&mut self, (launcher, rank, progress): Bulletin) {
        let now = Instant::now();
        if !matches!(progress, Progress::Started) {
            self.hosts.family().readmit(launcher);
        }
        match progress {
            Progress::Started => self.perform(rank, self.server.answer_spawn(rank, Ok(())), now),
            Progress::Failed(why) => {
                self.perform(rank, self.server.answer_spawn(rank, Err(&why)), now)
            }
            Progress::Ended(0) => {}
            Progress::Ended(code) => {
                let message =
                    format!("a job that {} spawned has failed", self.job.describe_rank(rank));
                let verdict =
                    Verdict { code, message: self.interrupts.last().is_none().then_some(message) };
                if self.goes_on(now) {
                    self.casualties.add_finisher(Some(verdict));
                } else if self.ledger.first_failure_seen().is_none() {
                    self.verdict.get_or_insert(verdict);
                }
            }
        }
    }

    fn take_in(&mut self, development: Development, now: Instant) {
        match development {
            Development::Rank(rank, news) => self.observe(rank, news, now),
            Development::Failed(verdict) => drop(self.verdict.get_or_insert(verdict)),
            Development::Lost(ranks, verdict) => {
                let running =
                    Vec::from_iter(ranks.into_iter().filter(|&it| !self.ledger.has_exited(it)));
                running.iter().for_each(|&rank| self.ledger.exit(rank));
                if self.goes_on(now) {
                    self.blames_host |= self.casualties.is_empty();
                    self.go_on_without(&running, verdict, now);
                } else if self.verdict.is_none() {
                    // Ranks that failed a moment ago did so for want of the host's.
                    (self.verdict, self.blames_host) = (Some(verdict), true);
                }
            }
        }
    }

    fn observe(&mut self, rank: usize, news: News, now: Instant) {
        let misbehaved = |what: &str| Failure::Misbehaved(what.into());
        if matches!(news, News::Exited(_) | News::Killed(_)) {
            self.ledger.exit(rank);
        }
        match news {
            News::Bound(to) => {
                self.notices.post(format!("rank {rank} on {} {to}", self.job.host_of(rank).name));
            }
            News::Sent(bytes) => {
                for action in self.server.receive(rank, &bytes) {
                    self.perform(rank, action, now);
                }
            }
            News::Testified(bytes) => {
                if self.inquest.hear(rank, &bytes).is_err() {
                    self.ledger.fail(rank, misbehaved("sent a garbled report or trace"), now);
                }
            }
            News::Deaf => self.ledger.fail(rank, misbehaved("does not read its PMI replies"), now),
            News::Ended => self.ledger.depart(rank),
            News::HungUp | News::JoinerEnded if self.server.is_joined(rank) => {
                self.ledger.depart(rank);
                self.ledger.fall_silent(rank, now);
            }
            News::HungUp => self.ledger.fall_silent(rank, now),
            News::Killed(signal) => self.note_death(rank, Failure::Killed(signal.into()), now),
            News::Exited(code @ 1..) => self.note_death(rank, Failure::Exited(code), now),
            News::Exited(0) if self.server.is_joined(rank) => {
                let what = "exited without finalizing; every rank that joins the job must finalize";
                self.note_death(rank, misbehaved(what), now);
            }
            News::Exited(0) if self.server.has_finalized(rank) => {
                self.casualties.add_finisher(None)
            }
            News::Exited(0) | News::JoinerEnded => {}
        }
    }

    /// Whether the job would outlive a rank that died now.
    fn goes_on(&self, now: Instant) -> bool {
        self.job.keep_going
            && self.verdict.is_none()
            && self.ledger.first_failure_seen().is_none()
            && self.interrupts.cause_of_failure(now).is_none()
            && !output::stdout_is_closed()
    }

    fn note_death(&mut self, rank: usize, failure: Failure, now: Instant) {
        if !self.goes_on(now) {
            return self.ledger.fail(rank, failure, now);
        }
        let verdict = failure.verdict(&self.job.describe_rank(rank), None);
        if self.server.has_finalized(rank) && !self.server.is_joined(rank) {
            self.casualties.add_finisher(Some(verdict));
        } else {
            self.go_on_without(&[rank], verdict, now);
        }
    }

    fn go_on_without(&mut self, ranks: &[usize], verdict: Verdict, now: Instant) {
        let Some(&first) = ranks.first() else { return };
        let notice = self.casualties.add(ranks, verdict);
        if let Some(notice) = notice.filter(|_| !self.ledger.all_exited()) {
            self.notices.post(notice);
        }
        self.server.exclude(ranks).into_iter().for_each(|action| self.perform(first, action, now));
    }

    fn perform(&mut self, rank: usize, action: Action, now: Instant) {
        match action {
            Action::Reply { rank, bytes } => {
                self.hosts.order_for(rank, Order::Reply { rank, bytes })
            }
            Action::ReleaseHost { host, bytes } => {
                self.hosts.order_host(host, Order::Release(bytes))
            }
            Action::Release(bytes) => self.hosts.order_all(&Order::Release(bytes)),
            Action::Joined => {
                self.hosts.order_for(rank, Order::FollowJoiner(rank));
                if self.unjoined.remove(&rank) && self.unjoined.is_empty() {
                    self.origin.iter().for_each(|origin| origin.report(&Progress::Started));
                }
            }
            Action::Spawn(spawn) => {
                let (parent, family) = ((self.job, rank), self.hosts.family());
                if let Err(error) = self.offspring.start(parent, spawn, &self.registry, family) {
                    self.perform(
                        rank,
                        self.server.answer_spawn(rank, Err(&error.to_string())),
                        now,
                    );
                }
            }
            Action::Name(request) => match self.registry.serve(request) {
                Ok(bytes) => self.hosts.order_for(rank, Order::Reply { rank, bytes }),
                Err(error) => {
                    let what =
                        format!("asked for the published names, which cannot be read: {error}");
                    self.ledger.fail(rank, Failure::Misbehaved(what), now);
                }
            },
            Action::Abort(code) => self.ledger.fail(rank, Failure::Aborted(code), now),
            Action::Violation(what) => self.ledger.fail(rank, Failure::Misbehaved(what), now),
        }
    }

    fn inquire(&mut self, now: Instant) {
        self.inquest.open(now);
        self.hosts.order_all(&Order::Inquire);
    }

    /// Asks the ranks when time runs out, and tells what they said once their answers are in.
    fn report_hang(&mut self, now: Instant) {
        if self.time_limit.take_if(|limit| now >= *limit).is_some() {
            self.inquire(now);
        }
        let Some(answers) = self.inquest.close(now, |rank| !self.ledger.has_exited(rank)) else {
            return;
        };
        let failing = self.verdict.is_some() || self.ledger.first_failure_seen().is_some();
        if failing || self.is_over() {
            return;
        }
        let state =
            |(rank, answer)| State::new(rank, answer, &self.server, self.ledger.has_exited(rank));
        let states: Vec<_> = answers.into_iter().enumerate().map(state).collect();
        let report = hang::report(&states).join("\n  ");
        if let Some(timeout) = self.job.timeout.filter(|_| self.time_limit.is_none()) {
            let message = format!("the job was ended by --timeout after {timeout:?}:\n  {report}");
            self.verdict = Some(Verdict { code: TIMEOUT_CODE, message: Some(message) });
        } else {
            self.notices.post(format!("the job goes on; at SIGUSR1:\n  {report}"));
        }
    }

    fn signal_all(&mut self, signals: &[i32]) {
        self.hosts.order_all(&Order::SignalAll(signals.into()));
    }

    /// Signals the job while all of it stands still. Otherwise the ranks that are signalled last
    /// would live to report the end of the first.
    fn end_all(&mut self, signal: i32) {
        self.signal_all(&[libc::SIGSTOP]);
        self.signal_all(&[signal]);
        self.offspring.signal(signal, self.hosts.family());
        self.signal_all(&[libc::SIGCONT]);
    }

    /// Fails the job if ranks wait in a barrier for one that can never come.
    fn look_for_stranded_ranks(&mut self, now: Instant) {
        let has_left =
            |&rank: &usize| self.server.is_joined(rank) && !self.casualties.contains(rank);
        for rank in Vec::from_iter(self.ledger.long_silent(now).filter(has_left)) {
            if self.goes_on(now) {
                let failure = Failure::Misbehaved("left the job without finalizing".into());
                self.note_death(rank, failure, now);
            }
        }
        let is_failing = self.verdict.is_some() || self.ledger.first_failure_seen().is_some();
        if is_failing || !self.server.has_waiters() {
            return;
        }
        let absent = self.ledger.gone(now).filter(|&rank| self.server.is_awaited(rank)).min();
        let Some(rank) = absent else { return };
        if let Some(verdict) = self.casualties.verdict_in_start_up(rank) {
            self.verdict = Some(verdict);
            return;
        }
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
                    if self.cause_of_failure().is_some() {
                        Phase::Grace { until: now + self.job.grace() }
                    } else {
                        self.end_all(libc::SIGTERM);
                        Phase::Grace { until: now + self.job.grace_after_failure() }
                    }
                }
                Phase::Running if self.is_over() => {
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
                    self.end_all(libc::SIGTERM);
                    Phase::Grace { until: now + self.job.grace() }
                }
                Phase::Grace { .. } => {
                    // Judged now, since the deaths that follow are our own doing.
                    if self.verdict.is_none() {
                        self.verdict = self.judge().or_else(|| self.judge_overdue());
                    }
                    Phase::Killing { since: now, next_round: now }
                }
                Phase::Killing { since, .. } => {
                    self.end_all(libc::SIGKILL);
                    if now > since + HOST_PATIENCE {
                        self.hosts.abandon_others();
                    }
                    if now > since + 3 * HOST_PATIENCE {
                        self.offspring.abandon(self.hosts.family());
                    }
                    Phase::Killing { since, next_round: now + KILL_INTERVAL }
                }
            };
        }
    }

    fn judge(&mut self) -> Option<Verdict> {
        let (rank, failure) = self.ledger.culprit()?;
        self.culprit = Some(rank);
        let mut verdict = failure.verdict(&self.job.describe_rank(rank), self.cause_of_failure());
        if verdict.code == signals::exit_code(libc::SIGPIPE) && output::stdout_is_closed() {
            verdict.message = None;
        }
        Some(verdict)
    }

    /// The verdict on ranks that outlast the grace that an interrupt gave them.
    fn judge_overdue(&self) -> Option<Verdict> {
        let (rank, signal) = (self.running_ranks().next()?, self.interrupts.last()?);
        let message = (signal != libc::SIGKILL).then(|| {
            format!(
                "rank {rank}{} was still running {:?} after {}, so the job was killed; --grace \
                 allows longer",
                self.job.whereabouts(rank),
                self.job.grace(),
                signals::describe(signal)
            )
        });
        Some(Verdict { message, ..Verdict::interrupted(signal) })
    }

    /// The signal that brought the first failure about, if one did.
    fn cause_of_failure(&self) -> Option<i32> {
        self.interrupts.cause_of_failure(self.ledger.first_failure_seen()?)
    }

    fn running_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.job.size()).filter(|&rank| !self.ledger.has_exited(rank))
    }

    fn pass_on(&mut self, Received { signal, from_terminal }: Received, relay: &Relay) {
        let is_ending = signals::ENDING.contains(&signal);
        if is_ending && !self.note_interrupt(signal, from_terminal) {
            return;
        }
        // `end_all` passes on the others.
        if from_terminal || !is_ending || sys::is_ignored(signal) {
            self.offspring.signal(signal, self.hosts.family());
        }
        // Ranks hear of a new size from the terminal before their stand-ins have it.
        let resized = signal == libc::SIGWINCH && relay.resize();
        if from_terminal && !resized {
            return self.hosts.order_others(&Order::SignalAll(vec![signal]));
        }
        if is_ending && !sys::is_ignored(signal) {
            self.end_all(signal);
        } else if is_ending
            || resized
            || signal == libc::SIGCONT
            || signals::STOPPING.contains(&signal)
        {
            self.signal_all(&[signal]);
        } else if signal == libc::SIGUSR1 {
            self.inquire(Instant::now());
            self.hosts.order_all(&Order::SignalHandlers(signal));
        } else {
            // A signal such as SIGUSR2 would kill helper processes that do not expect it.
            self.hosts.order_all(&Order::SignalRanks(signal));
        }
    }

    /// Starts the grace period if the signal calls for it. False if it only repeats the last one.
    fn note_interrupt(&mut self, signal: i32, from_terminal: bool) -> bool {
        // Under `nohup` and the like, it is for ranks that have set a handler of their own.
        if sys::is_ignored(signal) {
            return true;
        }
        let at = Instant::now();
        if !self.interrupts.note(signal, from_terminal, at) {
            return false;
        }
        let is_final = self.interrupts.insisted().is_some();
        if is_final && matches!(self.phase, Phase::Running | Phase::Stragglers { .. }) {
            self.phase = Phase::Grace { until: at + self.job.grace() };
        }
        true
    }
}
