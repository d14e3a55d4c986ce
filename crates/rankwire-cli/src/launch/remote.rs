//! The upper end of the link to one agent, and the remote shell that starts the agent.

use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use rankwire_pmi::frame::{self, Frames};
use rustix::process::Pid;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::agent::{self, Assignment, Dispatch, Report};
use super::job::{Host, Job};
use super::link::{Broken, End, Link};
use super::sys::{ChildSetup, Inheritance};

/// No terminal, no prompt that nobody could answer, and no master process that outlives the job.
const SSH: &str = "ssh -T -x -o BatchMode=yes -o ControlMaster=no";

/// How much of the end of the remote shell's stderr is kept, to explain a lost host.
const COMPLAINT_LIMIT: usize = 2000;

/// Far more than a rank that speaks PMI can cause.
const ORDER_BACKLOG: usize = 1 << 20;

/// Descriptors that one branch costs: three to the remote shell, two for each stream of output.
pub const DESCRIPTORS: usize = 7;

/// What an agent reported, or why it was lost, with the index of its branch.
pub type Tidings = (usize, Result<Report, String>);

/// What is needed to start an agent.
pub struct Departure {
    pub assignment: Assignment,
    pub branch: usize,
    pub inheritance: Inheritance,
    /// Rank 0's input, if it runs there.
    pub stdin: Option<PipeReader>,
    /// Where its ranks' output goes.
    pub sinks: Vec<OwnedFd>,
    pub tidings: mpsc::UnboundedSender<Tidings>,
}

/// A host that runs ranks through an agent.
pub struct Remote {
    pub shell: Option<Pid>,
    orders: mpsc::Sender<Dispatch>,
    link: JoinHandle<()>,
    outputs: Vec<JoinHandle<bool>>,
    complaint: Option<JoinHandle<String>>,
}

impl Remote {
    /// Starts the remote shell, or connects to an agent that listens. Orders may be given at once;
    /// they wait for the agent.
    pub fn start(departure: Departure) -> io::Result<Remote> {
        let Departure { assignment, branch, inheritance, stdin, sinks, tidings } = departure;
        let Assignment { job, host, .. } = &assignment;
        let (mut shell, mut complaint, mut pipes) = (None, None, None);
        let mut absent = "its agent has ended".to_owned();
        if assignment.listeners.is_none() {
            let mut command = command(job, &job.hosts[*host])?;
            let name = command.get_program().display().to_string();
            ChildSetup { inheritance, cpus: None, socket: None }.attach(&mut command);
            let (from, stdout) = io::pipe()?;
            let (agents_stdin, to) = io::pipe()?;
            let (complaints, stderr) = io::pipe()?;
            command.stdin(agents_stdin).stdout(stdout).stderr(Stdio::from(stderr));
            shell =
                Some(command.spawn().map(|child| Pid::from_child(&child)).map_err(|error| {
                    let cure = format!(
                        "install it, or name another program with --launcher-exec{}",
                        tree_hint(job)
                    );
                    io::Error::other(format!("cannot start {name}: {error}; {cure}"))
                })?);
            complaint = Some(tokio::spawn(keep_tail(End::reading(complaints)?)));
            pipes = Some((End::reading(from)?, End::writing(to)?));
            absent = format!(
                "no agent started; check that {name} reaches it without a password, and that \
                 rankwire has the same path there{}",
                tree_hint(job)
            );
        }

        let patience = job.link_timeout();
        let mut link = Link::new(patience);
        if let Some(stdin) = stdin {
            link.send_stream(End::reading(stdin)?);
        }
        let outputs = sinks.into_iter().map(|sink| Ok(link.receive_stream(End::writing(sink)?)));
        let outputs = outputs.collect::<io::Result<_>>()?;
        let (orders, outgoing) = mpsc::channel(ORDER_BACKLOG);
        let meeting = async move {
            let (from, to) = match &assignment.listeners {
                Some(listeners) => listeners.connect(assignment.host).await?,
                None => pipes.expect("a remote shell was started"),
            };
            meet(&from, &to, &frame::encode(&assignment), &absent).await?;
            Ok((Frames::default(), from, to))
        };
        let link = tokio::spawn(async move {
            let why = match timeout(patience, meeting).await {
                Ok(Ok(ends)) => {
                    let deliver = |report| drop(tidings.send((branch, Ok(report))));
                    explain(link.run(ends, outgoing, deliver).await, patience)
                }
                Ok(Err(why)) => why,
                Err(_) => explain(Broken::Silent, patience),
            };
            let _ = tidings.send((branch, Err(why)));
        });
        Ok(Remote { shell, orders, link, outputs, complaint })
    }

    pub fn order(&self, order: Dispatch) {
        // A link that takes no orders is broken, and is reported as such.
        let _ = self.orders.try_send(order);
    }

    /// Closes the link, on which the agent kills what is left and exits.
    pub fn hang_up(&self) {
        self.link.abort();
    }

    /// Waits for the host's last output, and says whether all of it came.
    pub async fn drain(&mut self) -> bool {
        let mut complete = true;
        for output in self.outputs.drain(..) {
            complete &= output.await.unwrap_or(false);
        }
        complete
    }

    /// Waits for the remote shell to end, and returns the last that it and the agent said.
    pub async fn complaint(&mut self) -> String {
        let Some(complaint) = self.complaint.take() else { return String::new() };
        complaint.await.unwrap_or_default()
    }
}

fn explain(broken: Broken, patience: Duration) -> String {
    match broken {
        Broken::Closed => "its agent, or the connection to it, has ended".into(),
        Broken::Silent => format!("no answer for {patience:?}; --link-timeout allows longer"),
        Broken::Garbled => "something other than the agent writes to the connection".into(),
    }
}

/// The further cure if agents start other agents, which not every cluster allows.
fn tree_hint(job: &Job) -> String {
    match job.hosts.iter().filter(|host| !host.is_local).count() {
        count if count > job.fan_out() => {
            format!("; if hosts cannot log in to each other, add --fan-out {count}")
        }
        _ => String::new(),
    }
}

/// Waits for the agent's greeting and hands it its assignment. `absent` is the error if it is not there.
async fn meet(from: &End, to: &End, assignment: &[u8], absent: &str) -> Result<(), String> {
    let absent = || absent.to_owned();
    let mut heard = String::new();
    let version = loop {
        heard += &String::from_utf8_lossy(&from.read().await.ok_or_else(absent)?);
        heard.drain(..heard.rfind('\0').unwrap_or(heard.len()));
        if let Some((line, _)) = heard.split_once('\n') {
            match line.strip_prefix(agent::GREETING) {
                Some(version) => break version.escape_debug().to_string(),
                None => heard.clear(),
            }
        }
    };
    if version != agent::VERSION {
        let ours = agent::VERSION;
        return Err(format!("it has rankwire {version}, not {ours}; install one version on all"));
    }
    to.write_all(assignment).await.map_err(|_| absent())
}

/// Reads to the end, and returns the last of it.
pub async fn keep_tail(complaints: End) -> String {
    let mut tail = Vec::new();
    while let Some(bytes) = complaints.read().await {
        tail.extend(bytes);
        tail.drain(..tail.len().saturating_sub(COMPLAINT_LIMIT));
    }
    String::from_utf8_lossy(&tail).into_owned()
}

/// The remote shell's command line. It holds none of the user's arguments or variables, which a
/// shell at the far end would mangle.
fn command(job: &Job, host: &Host) -> io::Result<Command> {
    let shell = job.remote_shell.as_deref().unwrap_or(OsStr::new(SSH));
    let directory = Path::new(&job.directory);
    let is_one_word = directory.join(shell).is_file();
    let words = shell.as_bytes().split(|&byte| byte == b' ' && !is_one_word);
    let mut words = words.filter(|word| !word.is_empty()).map(OsStr::from_bytes);
    let mut command = Command::new(words.next().unwrap_or_default());
    // An agent finds a relative path where the launcher did.
    if directory.join(".").is_dir() {
        command.current_dir(directory);
    }
    command.args(words).args(&job.remote_shell_flags);
    if let Some(port) = host.port {
        command.arg("-p").arg(port.to_string());
    }
    command.arg(&host.name);
    command.args(agent::command_line(agent::FLAG)?.iter().map(|word| shell_word(word)));
    Ok(command)
}

/// Quoted only if it must be, so that programs which start no shell usually work too.
fn shell_word(word: &OsStr) -> OsString {
    let bytes = word.as_bytes();
    if bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte)) {
        return word.to_owned();
    }
    let inside = bytes.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&b"'\\''"[..]);
    OsString::from_vec([b"'", &inside[..], b"'"].concat())
}
