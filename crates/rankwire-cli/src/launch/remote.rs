//! The launcher's end of one other host: the remote shell, and the link to the agent behind it.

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

use super::agent::{self, Assignment, Report};
use super::job::Job;
use super::link::{Broken, End, Link};
use super::node::Order;
use super::sys::{ChildSetup, Inheritance};

/// No terminal, no prompt that nobody could answer, and no master process that outlives the job.
const SSH: &str = "ssh -T -x -o BatchMode=yes -o ControlMaster=no";

/// The settings of the library and of libfabric, which must agree on all hosts.
const FORWARDED: [&str; 2] = ["RANKWIRE_", "FI_"];

/// What describes this host or this login, and would mislead on another.
const NEVER_FORWARDED: [&str; 6] =
    ["HOSTNAME", "DISPLAY", "SSH_", "XDG_RUNTIME_DIR", "SLURMD_", "CUDA_VISIBLE_DEVICES"];

/// How much of the end of the remote shell's stderr is kept, to explain a lost host.
const COMPLAINT_LIMIT: usize = 2000;

/// Far more than a rank that speaks PMI can cause.
const ORDER_BACKLOG: usize = 1 << 20;

/// Descriptors that one host costs: three to the remote shell, two for each stream of output.
pub const DESCRIPTORS: usize = 7;

/// What a host reported, or why it was lost, with the host's index.
pub type Tidings = (usize, Result<Report, String>);

/// What is needed to start an agent.
pub struct Departure<'a> {
    pub job: &'a Job,
    pub host: usize,
    pub inheritance: Inheritance,
    /// Rank 0's input, if it runs there.
    pub stdin: Option<PipeReader>,
    /// Where its ranks' output goes.
    pub sinks: Vec<OwnedFd>,
    pub tidings: mpsc::UnboundedSender<Tidings>,
}

/// A host that runs ranks through an agent.
pub struct Remote {
    pub shell: Pid,
    orders: mpsc::Sender<Order>,
    link: JoinHandle<()>,
    outputs: Vec<JoinHandle<bool>>,
    complaint: JoinHandle<Vec<u8>>,
}

impl Remote {
    /// Starts the remote shell. Orders may be given at once; they wait for the agent.
    pub fn start(departure: Departure) -> io::Result<Remote> {
        let Departure { job, host, inheritance, stdin, sinks, tidings } = departure;
        let assignment = Assignment { job: exported(job)?, host, streams: sinks.len() };
        let assignment = frame::encode(&assignment);
        let (mut command, shell_name) = command(job, &job.hosts[host].name)?;
        ChildSetup { inheritance, cpus: None, socket: None }.attach(&mut command);
        let (from, stdout) = io::pipe()?;
        let (agents_stdin, to) = io::pipe()?;
        let (complaints, stderr) = io::pipe()?;
        command.stdin(agents_stdin).stdout(stdout).stderr(Stdio::from(stderr));
        let shell = command.spawn().map(|child| Pid::from_child(&child)).map_err(|error| {
            let cure = "install it, or name another program with --launcher-exec";
            io::Error::other(format!("cannot start {shell_name}: {error}; {cure}"))
        })?;

        let patience = job.link_timeout();
        let mut link = Link::new(patience);
        if let Some(stdin) = stdin {
            link.send_stream(End::reading(stdin)?);
        }
        let outputs = sinks.into_iter().map(|sink| Ok(link.receive_stream(End::writing(sink)?)));
        let outputs = outputs.collect::<io::Result<_>>()?;
        let (from, to) = (End::reading(from)?, End::writing(to)?);
        let (orders, outgoing) = mpsc::channel(ORDER_BACKLOG);
        let link = tokio::spawn(async move {
            let met = timeout(patience, meet(&from, &to, &assignment, &shell_name)).await;
            let why = match met {
                Ok(Ok(frames)) => {
                    let deliver = |report| drop(tidings.send((host, Ok(report))));
                    explain(link.run((frames, from, to), outgoing, deliver).await, patience)
                }
                Ok(Err(why)) => why,
                Err(_) => explain(Broken::Silent, patience),
            };
            let _ = tidings.send((host, Err(why)));
        });
        let complaint = tokio::spawn(keep_tail(End::reading(complaints)?));
        Ok(Remote { shell, orders, link, outputs, complaint })
    }

    pub fn order(&self, order: Order) {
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
        String::from_utf8_lossy(&(&mut self.complaint).await.unwrap_or_default()).into_owned()
    }
}

fn explain(broken: Broken, patience: Duration) -> String {
    match broken {
        Broken::Closed => "its agent, or the connection to it, has ended".into(),
        Broken::Silent => format!("no answer for {patience:?}; --link-timeout allows longer"),
        Broken::Garbled => "something other than the agent writes to the connection".into(),
    }
}

/// Waits for the agent's greeting and hands it its assignment.
async fn meet(from: &End, to: &End, assignment: &[u8], shell: &str) -> Result<Frames, String> {
    let absent = || {
        format!(
            "no agent started; check that {shell} reaches it without a password, and that rankwire \
             has the same path there"
        )
    };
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
    to.write_all(assignment).await.map_err(|_| absent())?;
    Ok(Frames::default())
}

async fn keep_tail(complaints: End) -> Vec<u8> {
    let mut tail = Vec::new();
    while let Some(bytes) = complaints.read().await {
        tail.extend(bytes);
        tail.drain(..tail.len().saturating_sub(COMPLAINT_LIMIT));
    }
    tail
}

/// The job with what another host cannot inherit: our directory and settings.
fn exported(job: &Job) -> io::Result<Job> {
    let among = |name: &OsStr, stems: &[&str]| {
        stems.iter().any(|stem| name.as_bytes().starts_with(stem.as_bytes()))
    };
    let inherited = std::env::vars_os().filter(|(name, _)| {
        among(name, &FORWARDED) || (job.forward_everything && !among(name, &NEVER_FORWARDED))
    });
    let variables = inherited.chain(job.variables.iter().cloned()).collect();
    let mut job = Job { variables, ..job.clone() };
    for program in job.programs.iter_mut().filter(|program| program.directory.is_none()) {
        program.directory = Some(std::env::current_dir()?.into());
    }
    Ok(job)
}

/// The remote shell's command line and name. It holds none of the user's arguments or variables,
/// which a shell at the far end would mangle.
fn command(job: &Job, host: &str) -> io::Result<(Command, String)> {
    let shell = job.remote_shell.as_deref().unwrap_or(OsStr::new(SSH));
    let is_one_word = Path::new(shell).is_file();
    let words = shell.as_bytes().split(|&byte| byte == b' ' && !is_one_word);
    let mut words = words.filter(|word| !word.is_empty()).map(OsStr::from_bytes);
    let name = words.next().unwrap_or_default();
    let program = std::env::current_exe()?;
    let mut command = Command::new(name);
    command.args(words).arg(host).arg(shell_word(program.as_os_str()));
    if !program.ends_with("mpiexec") && !program.ends_with("mpirun") {
        command.arg("run");
    }
    command.arg(agent::FLAG);
    Ok((command, name.display().to_string()))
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
