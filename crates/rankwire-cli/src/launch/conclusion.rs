//! The job's last step: it delivers the remaining output and then the verdict.

use std::io::{self, Write};
use std::time::Duration;

use super::digest::Digest;
use super::hosts::Hosts;
use super::inbox::Inbox;
use super::notices::Notices;
use super::output::Relay;
use super::verdict::Verdict;
use super::{family, say, signals};

/// The least time that an interrupted job gives the reader of its last output.
const FLUSH_TIME: Duration = Duration::from_secs(1);

/// A job whose processes are gone.
pub struct Conclusion<'a> {
    pub verdict: Verdict,
    /// The rank that the verdict blames and its place among this host's, if it ran here.
    pub local_culprit: Option<(usize, usize)>,
    /// The verdict is that a host was lost.
    pub blames_host: bool,
    /// The job went on without some ranks, whose last output may be lost with them.
    pub has_casualties: bool,
    /// Why the timeline could not be written.
    pub trace_error: Option<String>,
    /// The signal that has already told the launcher to end.
    pub interrupt: Option<i32>,
    pub grace: Duration,
    pub hosts: Hosts<'a>,
    pub relay: Relay,
    pub notices: Notices,
}

impl Conclusion<'_> {
    /// Returns the exit code. A slow reader is waited for, unless the launcher is told to end.
    pub async fn deliver(self, inbox: &Inbox) -> u8 {
        let Verdict { code, message } = self.verdict;
        let report = async {
            let parting = self.hosts.part().await;
            let delivery = self.relay.finish().await;
            self.notices.finish().await;
            let (mut code, mut messages) = (code, Vec::from_iter(message));
            if let Some(message) = messages.first_mut().filter(|_| self.blames_host) {
                for line in parting.complaint.lines().filter(|line| !line.trim().is_empty()) {
                    *message += &format!("\n  {}", line.trim().trim_start_matches("rankwire: "));
                }
            }
            if let Some(error) = delivery.error {
                if code == 0 || code == signals::exit_code(libc::SIGPIPE) {
                    (code, messages) = (1, Vec::new());
                }
                messages.push(format!("cannot write the ranks' output: {error}"));
            }
            let cut_short = parting.cut_short.filter(|_| code == 0 && !self.has_casualties);
            let cut_short = cut_short.map(|host| format!("lost the last output from {host}"));
            for shortfall in cut_short.into_iter().chain(self.trace_error) {
                code = code.max(1);
                messages.push(shortfall);
            }
            if family::has_children() {
                messages.push("some of the job's processes could not be killed".into());
            }
            let mut late = Vec::new();
            match delivery.digest {
                // No failure explains these lines.
                Some(digest) if messages.is_empty() => late = digest.withheld().concat(),
                Some(digest) => drop(messages.splice(..0, preface(&digest, self.local_culprit))),
                None => {}
            }
            let print = move || {
                if delivery.mid_line && !(messages.is_empty() && late.is_empty()) {
                    let _ = io::stderr().write_all(b"\n");
                }
                let _ = io::stderr().write_all(&late);
                messages.iter().for_each(|message| say(message));
            };
            let _ = tokio::task::spawn_blocking(print).await;
            code
        };
        let give_up = async {
            let signal = match self.interrupt {
                Some(signal) => signal,
                None => inbox.next_interrupt().await,
            };
            tokio::time::sleep(FLUSH_TIME.max(self.grace)).await;
            if code == 0 { signals::exit_code(signal) } else { code }
        };
        tokio::select! {
            code = report => code,
            code = give_up => code,
        }
    }
}

/// What is said of the ranks' errors, just before the verdict.
fn preface(digest: &Digest, local_culprit: Option<(usize, usize)>) -> Vec<String> {
    let mut messages = Vec::new();
    if let count @ 1.. = digest.withheld().len() {
        messages.push(format!("{count} more of the ranks reported only another rank's failure"));
    }
    if let Some((rank, source)) = local_culprit
        && let Some(lines) = digest.buried(source)
    {
        messages.push(format!("the last lines of rank {rank}, again:\n  {}", lines.join("\n  ")));
    }
    messages
}
