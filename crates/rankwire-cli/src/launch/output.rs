//! Carries the ranks' output to the launcher's own stdout and stderr.
//!
//! Each destination has a thread that writes with blocking calls. A slow reader therefore holds back
//! the ranks, as it would in a shell, but never the keeper's handling of signals and failures.

use std::io::{self, IsTerminal, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, fstat};
use rustix::io::{Errno, ioctl_fionbio, read, retry_on_intr, write};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes};
use tokio::task::{JoinHandle, spawn_blocking};

use super::digest::Digest;
use super::job::Job;
use super::lines::Lines;

/// How long an unfinished line may keep other ranks' output from a person, and from a file or pipe.
const TERMINAL_PATIENCE: Duration = Duration::from_secs(1);
const FILE_PATIENCE: Duration = Duration::from_secs(3);

/// One of the launcher's own streams, and the ranks' streams that feed it.
struct Destination {
    file: Arc<OwnedFd>,
    /// A local rank or another host each; `None` once closed.
    sources: Vec<Option<Arc<OwnedFd>>>,
    /// Only for the launcher's stderr.
    digest: Option<Digest>,
}

/// The job's output while its ranks are being started.
pub struct Output {
    /// Stdout, then stderr unless it is the same file. None if the only rank writes there itself.
    destinations: Vec<Destination>,
    /// What starts each line of each source.
    labels: Vec<String>,
}

impl Output {
    pub fn new(job: &Job) -> io::Result<Output> {
        let mut files = Vec::new();
        if job.size() > 1 || job.label.is_some() || job.uses_other_hosts() {
            files.push(io::stdout().as_fd().try_clone_to_owned()?);
            let (out, err) = (fstat(io::stdout())?, fstat(io::stderr())?);
            // One stream for both keeps each rank's own order of writes.
            if (out.st_dev, out.st_ino) != (err.st_dev, err.st_ino) {
                files.push(io::stderr().as_fd().try_clone_to_owned()?);
            }
        }
        let mut output = Output::to(files);
        if let Some(stderr) = output.destinations.last_mut() {
            stderr.digest = Some(Digest::new(job.size()));
        }
        Ok(output)
    }

    /// Output to `files`, in place of our own streams.
    pub fn to(files: Vec<OwnedFd>) -> Output {
        let destination =
            |file| Destination { file: Arc::new(file), sources: Vec::new(), digest: None };
        Output { destinations: files.into_iter().map(destination).collect(), labels: Vec::new() }
    }

    /// Adds another host, whose lines are labelled already, and returns a pipe for each stream.
    pub fn connect_host(&mut self) -> io::Result<Vec<OwnedFd>> {
        self.labels.push(String::new());
        let connect = |destination: &mut Destination| {
            let (ours, theirs) = io::pipe()?;
            ioctl_fionbio(&ours, true)?;
            destination.sources.push(Some(Arc::new(ours.into())));
            Ok(theirs.into())
        };
        self.destinations.iter_mut().map(connect).collect()
    }

    pub fn descriptors_per_rank(&self) -> usize {
        self.destinations.len()
    }

    /// Gives the next rank its stdout and stderr.
    pub fn connect(&mut self, command: &mut Command, label: String) -> io::Result<()> {
        self.labels.push(label);
        for (index, destination) in self.destinations.iter_mut().enumerate() {
            let (ours, theirs) = pseudo_terminal_like(&destination.file)
                .or_else(|_| io::pipe().map(|(ours, theirs)| (ours.into(), theirs.into())))?;
            ioctl_fionbio(&ours, true)?;
            destination.sources.push(Some(Arc::new(ours)));
            if index == 0 {
                command.stdout(theirs.try_clone()?);
            }
            command.stderr(theirs);
        }
        Ok(())
    }

    /// Starts copying.
    pub fn start(self) -> io::Result<Relay> {
        let (job_running, job_over) = io::pipe()?;
        let mut relay =
            Relay { job_over: job_over.into(), pumps: Vec::new(), terminals: Vec::new() };
        for destination in self.destinations {
            for source in destination.sources.iter().flatten().filter(|source| source.is_terminal())
            {
                relay.terminals.push((destination.file.clone(), Arc::downgrade(source)));
            }
            let (job_running, labels) = (job_running.try_clone()?, self.labels.clone());
            relay.pumps.push(spawn_blocking(move || destination.pump(labels, &job_running)));
        }
        Ok(relay)
    }
}

/// The job's output while it runs.
pub struct Relay {
    /// Closed to tell the pumps that no more output will come.
    job_over: OwnedFd,
    pumps: Vec<JoinHandle<io::Result<Delivery>>>,
    /// The real terminal, and a rank's stand-in for it.
    terminals: Vec<(Arc<OwnedFd>, Weak<OwnedFd>)>,
}

/// How the output ended.
#[derive(Default)]
pub struct Delivery {
    /// Stderr lacks a final newline.
    pub mid_line: bool,
    pub digest: Option<Digest>,
    /// Output was lost for a reason other than its reader leaving.
    pub error: Option<io::Error>,
}

impl Relay {
    /// Copies the terminal's size to the ranks' stand-ins, and says whether there are any.
    pub fn resize(&self) -> bool {
        for (real, stand_in) in &self.terminals {
            if let (Ok(size), Some(stand_in)) = (termios::tcgetwinsize(real), stand_in.upgrade()) {
                let _ = termios::tcsetwinsize(stand_in, size);
            }
        }
        !self.terminals.is_empty()
    }

    /// Writes out all that the ranks left.
    pub async fn finish(self) -> Delivery {
        drop(self.job_over);
        let mut delivery = Delivery::default();
        for pump in self.pumps {
            match pump.await.unwrap_or_else(|panic| Err(io::Error::other(panic))) {
                Ok(stream) => delivery = Delivery { error: delivery.error, ..stream },
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                Err(error) => delivery.error = Some(error),
            }
        }
        delivery
    }
}

/// Whether the reader of our stdout has left, as `head` does.
pub fn stdout_is_closed() -> bool {
    let stdout = io::stdout();
    poll(&mut [PollFd::new(&stdout, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
}

/// A stand-in for `file` if that is a terminal, so that ranks buffer by line and use colour.
fn pseudo_terminal_like(file: &OwnedFd) -> io::Result<(OwnedFd, OwnedFd)> {
    let size = termios::tcgetwinsize(file)?;
    let ours = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    pty::unlockpt(&ours)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let theirs = rustix::fs::open(pty::ptsname(&ours, [])?, flags, Mode::empty())?;
    let mut settings = termios::tcgetattr(&theirs)?;
    // The real terminal will translate newlines; once is enough.
    settings.output_modes.remove(OutputModes::OPOST);
    termios::tcsetattr(&theirs, OptionalActions::Now, &settings)?;
    termios::tcsetwinsize(&theirs, size)?;
    Ok((ours, theirs))
}

impl Destination {
    /// Copies until every source has ended.
    /// On an error the sources close, so that ranks meet a broken pipe as they would in a shell.
    fn pump(mut self, labels: Vec<String>, job_running: &PipeReader) -> io::Result<Delivery> {
        let patience = if self.file.is_terminal() { TERMINAL_PATIENCE } else { FILE_PATIENCE };
        let mut lines = Lines::new(labels, patience);
        let (mut block, mut merged) = (vec![0; 64 * 1024], Vec::new());
        // Time spent waiting for our reader is no rank's fault, so only this clock counts.
        let mut now = Duration::ZERO;
        let mut wake: Option<Duration> = None;
        while self.sources.iter().any(Option::is_some) {
            let began = Instant::now();
            let timeout = wake.map(|wake| wake.saturating_sub(now));
            let (ready, job_over) = self.wait(&lines, job_running, timeout)?;
            now += began.elapsed();
            for rank in ready {
                let Some(source) = &self.sources[rank] else { continue };
                match retry_on_intr(|| read(source, &mut block[..])) {
                    Ok(len @ 1..) => {
                        lines.push(rank, &block[..len], now);
                        if let Some(digest) = &mut self.digest {
                            digest.note(rank, &block[..len]);
                        }
                    }
                    Err(Errno::AGAIN) if !job_over => {}
                    // A pseudo-terminal ends with EIO.
                    _ => {
                        self.sources[rank] = None;
                        lines.end(rank);
                    }
                }
            }
            wake = lines.emit(now, &mut merged);
            let sifted = self.digest.as_mut().map(|digest| digest.sift(&merged));
            self.write_all(sifted.as_ref().unwrap_or(&merged))?;
            merged.clear();
        }
        Ok(Delivery { mid_line: lines.is_mid_line(), digest: self.digest, error: None })
    }

    /// The sources worth reading, and whether the job is over. Once it is, none is waited for: a
    /// process outside the job may have been handed the other end.
    fn wait(
        &self,
        lines: &Lines,
        job_running: &PipeReader,
        timeout: Option<Duration>,
    ) -> io::Result<(Vec<usize>, bool)> {
        let (ranks, mut watched): (Vec<_>, Vec<_>) = (self.sources.iter().enumerate())
            .filter(|&(rank, _)| lines.has_room(rank))
            .filter_map(|(rank, source)| Some((rank, PollFd::new(source.as_ref()?, PollFlags::IN))))
            .unzip();
        watched.push(PollFd::new(job_running, PollFlags::IN));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        retry_on_intr(|| poll(&mut watched, timeout.as_ref()))?;
        let job_over = !watched[ranks.len()].revents().is_empty();
        let polled = ranks.into_iter().zip(&watched);
        let ready = polled.filter(|(_, source)| job_over || !source.revents().is_empty());
        Ok((ready.map(|(rank, _)| rank).collect(), job_over))
    }

    fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match retry_on_intr(|| write(&self.file, bytes)) {
                Ok(len) => bytes = &bytes[len..],
                // Another user of the same file has made it non-blocking.
                Err(Errno::AGAIN) => {
                    retry_on_intr(|| poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], None))?;
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }
}
