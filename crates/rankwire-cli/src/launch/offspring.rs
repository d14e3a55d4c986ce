//! The jobs that a job's ranks have spawned, each under a launcher of its own on this host.

use std::collections::HashMap;
use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use rankwire_pmi::frame::{self, Frames};
use rankwire_pmi::spawn::{self, Commission, Progress, Spawn};
use rustix::process::Pid;
use tokio::sync::mpsc;

use super::agent;
use super::family::Family;
use super::job::{Job, MOST_RANKS};
use super::link::End;
use super::origin::Heritage;
use super::registry::Registry;
use super::sys::{ChildSetup, Inheritance};

/// What has become of a job, with its launcher and the rank that asked for it.
pub type Bulletin = (Pid, usize, Progress);

struct Running {
    size: usize,
    socket: UnixStream,
}

/// The spawned jobs that have not ended.
pub struct Offspring {
    inheritance: Inheritance,
    /// By their launchers.
    running: HashMap<Pid, Running>,
    bulletins: (mpsc::UnboundedSender<Bulletin>, mpsc::UnboundedReceiver<Bulletin>),
}

impl Offspring {
    pub fn new(inheritance: Inheritance) -> Offspring {
        Offspring { inheritance, running: HashMap::new(), bulletins: mpsc::unbounded_channel() }
    }

    /// Starts a job for `rank` of `parent`. Its launcher is not among the processes that `family`
    /// signals, since it passes signals on by itself.
    pub fn start(
        &mut self,
        (parent, rank): (&Job, usize),
        spawn: Spawn,
        registry: &Registry,
        family: &mut Family,
    ) -> io::Result<()> {
        let heritage =
            Heritage::new(parent, self.running.values().map(|job| job.size).sum(), registry);
        let size = spawn.programs.iter().fold(0, |all, it| it.ranks.saturating_add(all));
        let commission = frame::encode(&Commission { spawn, heritage: frame::encode(&heritage) });
        let (ours, theirs) = UnixStream::pair()?;
        let (from, to) = (End::reading(ours.try_clone()?)?, End::writing(ours.try_clone()?)?);
        let words = agent::command_line(spawn::FLAG)?;
        let mut command = Command::new(&words[0]);
        ChildSetup { inheritance: self.inheritance, cpus: None, socket: None }.attach(&mut command);
        let launcher = command.args(&words[1..]).stdin(OwnedFd::from(theirs)).spawn();
        let launcher = launcher.map(|child| Pid::from_child(&child))?;
        family.spare(launcher);
        self.running.insert(launcher, Running { size: size.min(MOST_RANKS), socket: ours });
        let bulletins = self.bulletins.0.clone();
        tokio::spawn(async move {
            // A launcher that cannot read this has ended, which is seen next.
            let _ = to.write_all(&commission).await;
            follow(from, |progress| drop(bulletins.send((launcher, rank, progress)))).await;
        });
        Ok(())
    }

    /// The next news of any job. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Bulletin {
        let bulletin = self.bulletins.1.recv().await.expect("we hold a sender");
        if !matches!(bulletin.2, Progress::Started) {
            self.running.remove(&bulletin.0);
        }
        bulletin
    }

    /// For SIGKILL it hangs up instead, so that each launcher lives to clean up after its ranks.
    pub fn signal(&self, signal: i32, family: &Family) {
        for (&launcher, Running { socket, .. }) in &self.running {
            match signal {
                libc::SIGKILL => drop(socket.shutdown(Shutdown::Write)),
                _ => family.signal_spared(launcher, signal),
            }
        }
    }

    /// Leaves the launchers to be killed with the rest of `family`.
    pub fn abandon(&self, family: &mut Family) {
        self.running.keys().for_each(|&launcher| family.readmit(launcher));
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }
}

/// Reports a job's progress up to its end, even if its launcher dies without a word.
async fn follow(from: End, report: impl Fn(Progress)) {
    let (mut frames, mut has_started) = (Frames::default(), false);
    while let Some(bytes) = from.read().await {
        frames.push(&bytes);
        while let Ok(Some(progress)) = frames.take() {
            let Progress::Started = progress else { return report(progress) };
            has_started = true;
            report(progress);
        }
    }
    report(if has_started {
        Progress::Ended(1)
    } else {
        Progress::Failed("its launcher has ended".into())
    });
}
