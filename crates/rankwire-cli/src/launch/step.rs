//! Starts all agents of a job in a Slurm allocation with one `srun`.
//!
//! One job step for all is quick, lets Slurm account for the ranks, and gives them the same
//! credentials on networks such as Slingshot. `srun` merges its tasks' streams, so links cannot run
//! over those. Instead each agent reads a password from stdin, prints the address at which it
//! listens, and takes the first connection that knows the password as its link.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::process::Command;
use std::time::Duration;

use rankwire_pmi::Secret;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::timeout;

use super::agent;
use super::family::Family;
use super::job::Job;
use super::link::End;
use super::remote::keep_tail;
use super::sys::{ChildSetup, Inheritance};

/// One task on each node, with all that the job has there, and beside any other step.
const FLAGS: &str = "--ntasks-per-node=1 --overlap --whole --cpu-bind=none --mpi=none --input=all \
    --export=ALL --kill-on-bad-exit=0 --wait=0 --quiet";

/// The starts of the variables by which the job's script describes ranks. `srun` would apply them
/// to the agents, so they bypass it.
pub const FOR_RANKS_ONLY: [&str; 11] = [
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_LABELIO",
];

/// What starts the line in which an agent gives its node's name and its address.
const ANNOUNCEMENT: &str = "rankwire agent listens: ";

/// How long `srun` gets to see its tasks end, so that Slurm records the step as completed.
const ENDING_TIME: Duration = Duration::from_secs(1);

/// The most connections that may be waiting to give a password. The oldest gives way.
const MOST_CALLERS: usize = 16;

type Password = [u8; 32];

/// Where agents wait for their links.
#[derive(Clone, Serialize, Deserialize)]
pub struct Listeners {
    password: Password,
    by_host: HashMap<usize, SocketAddr>,
}

impl Listeners {
    /// Only those of `hosts`.
    pub fn of(&self, hosts: &[usize]) -> Listeners {
        let by_host = hosts.iter().filter_map(|&host| Some((host, *self.by_host.get(&host)?)));
        Listeners { password: self.password, by_host: by_host.collect() }
    }

    /// Opens the link to the agent of `host`: the end to read, and the end to write.
    pub async fn connect(&self, host: usize) -> Result<(End, End), String> {
        let address = self.by_host.get(&host).ok_or("its agent gave no address")?;
        let connected = async {
            let mut stream = TcpStream::connect(address).await?;
            stream.write_all(&self.password).await?;
            ends_of(stream)
        };
        connected.await.map_err(|error| {
            format!("cannot connect to its agent at {address}: {error}; try --launcher ssh")
        })
    }
}

fn ends_of(stream: TcpStream) -> io::Result<(End, End)> {
    stream.set_nodelay(true)?;
    let socket = OwnedFd::from(stream.into_std()?);
    Ok((End::reading(socket.try_clone()?)?, End::writing(socket)?))
}

/// A running `srun`.
pub struct Step {
    pub listeners: Listeners,
    complaint: JoinHandle<String>,
    /// An agent without a link gives up when this closes.
    stdin: io::PipeWriter,
}

impl Step {
    /// Starts an agent on each of `hosts`, and waits until all listen.
    pub async fn start(
        job: &Job,
        hosts: &[usize],
        inheritance: Inheritance,
        family: &mut Family,
    ) -> io::Result<Step> {
        let name_of = |&host: &usize| (&*job.hosts[host].name, host);
        let mut absent: HashMap<_, _> = hosts.iter().map(name_of).collect();
        let mut command = command(&hosts.iter().map(|host| name_of(host).0).collect::<Vec<_>>())?;
        ChildSetup { inheritance, cpus: None, socket: None }.attach(&mut command);
        let ((its_stdin, mut stdin), (lines, its_stdout)) = (io::pipe()?, io::pipe()?);
        let (complaints, its_stderr) = io::pipe()?;
        let password = Secret::random()?.bytes();
        stdin.write_all(&password)?;
        let srun = command.stdin(its_stdin).stdout(its_stdout).stderr(its_stderr).spawn();
        drop(command);
        family.spare(Pid::from_child(&srun.map_err(|error| failure(&error.to_string(), ""))?));
        let complaint = tokio::spawn(keep_tail(End::reading(complaints)?));
        let listeners = Listeners { password, by_host: HashMap::new() };
        let (mut step, lines) = (Step { listeners, complaint, stdin }, End::reading(lines)?);

        let mut heard = String::new();
        while let Some(name) = absent.keys().next() {
            let bytes = match timeout(job.link_timeout(), lines.read()).await {
                Ok(Some(bytes)) => bytes,
                Ok(None) => {
                    return Err(failure(&format!("none ran on {name}"), &step.finish().await));
                }
                Err(_) => {
                    let patience = job.link_timeout();
                    let why =
                        format!("none ran on {name} in {patience:?}; --link-timeout allows longer");
                    return Err(failure(&why, &step.finish().await));
                }
            };
            heard += &String::from_utf8_lossy(&bytes);
            let whole_lines = heard.drain(..heard.rfind('\n').map_or(0, |end| end + 1));
            for (name, address) in whole_lines.as_str().lines().filter_map(read_announcement) {
                step.listeners.by_host.extend(absent.remove(name).map(|host| (host, address)));
            }
        }
        // What a task epilog prints must not fill the pipe, or break it.
        tokio::spawn(keep_tail(lines));
        Ok(step)
    }

    /// Waits for `srun` to end, and returns the last that it and the agents said.
    pub async fn finish(self) -> String {
        drop(self.stdin);
        timeout(ENDING_TIME, self.complaint).await.ok().and_then(Result::ok).unwrap_or_default()
    }
}

fn command(nodes: &[&str]) -> io::Result<Command> {
    let mut command = Command::new("srun");
    command.args(FLAGS.split_whitespace()).arg(format!("--nodelist={}", nodes.join(",")));
    command.args(["--nodes", "--ntasks"].map(|flag| format!("{flag}={}", nodes.len())));
    command.args(agent::command_line(agent::LISTENING_FLAG)?);
    for (name, _) in std::env::vars_os() {
        if super::environment::starts_with_any(&name, &FOR_RANKS_ONLY) {
            command.env_remove(name);
        }
    }
    Ok(command)
}

fn read_announcement(line: &str) -> Option<(&str, SocketAddr)> {
    let (name, address) = line.split_once(ANNOUNCEMENT)?.1.split_once(' ')?;
    Some((name, address.parse().ok()?))
}

fn failure(why: &str, complaint: &str) -> io::Error {
    let quoted: String = complaint.lines().map(|line| format!("\n  {}", line.trim())).collect();
    io::Error::other(format!("srun did not start the agents ({why}); try --launcher ssh{quoted}"))
}

/// The agent's side: announces an address on `stdout`, and waits there for the link.
pub async fn await_link(stdin: End, stdout: End) -> io::Result<(End, End)> {
    let misused =
        || io::Error::other(format!("{} is for the launcher's own use", agent::LISTENING_FLAG));
    let variable = |name| std::env::var(name).map_err(|_| misused());
    let (node, launcher) = (variable("SLURMD_NODENAME")?, variable("SLURM_LAUNCH_NODE_IPADDR")?);
    let mut password = Vec::new();
    while password.len() < size_of::<Password>() {
        password.extend(stdin.read().await.ok_or_else(misused)?);
    }
    let password = Password::try_from(password).map_err(|_| misused())?;
    let own = address_towards(launcher.parse().map_err(|_| misused())?)?;
    let listener = TcpListener::bind((own, 0)).await?;
    let announcement = format!("{ANNOUNCEMENT}{node} {}\n", listener.local_addr()?);
    stdout.write_all(announcement.as_bytes()).await?;
    tokio::select! {
        stream = admit(&listener, password) => ends_of(stream?),
        _ = stdin.read() => Err(io::Error::other("the launcher has given up")),
    }
}

/// This node's address on the network that leads to `peer`. Nothing is sent.
fn address_towards(peer: IpAddr) -> io::Result<IpAddr> {
    let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.connect((peer, 9))?;
    Ok(socket.local_addr()?.ip())
}

/// The first connection that gives the password. Others are told nothing, and hold nothing up.
async fn admit(listener: &TcpListener, password: Password) -> io::Result<TcpStream> {
    let (mut checks, mut callers) = (JoinSet::new(), std::collections::VecDeque::new());
    loop {
        tokio::select! {
            biased;
            Some(checked) = checks.join_next() => if let Ok(Some(stream)) = checked {
                return Ok(stream);
            },
            accepted = listener.accept() => {
                let (mut stream, _) = accepted?;
                callers.push_back(checks.spawn(async move {
                    let mut given = Password::default();
                    stream.read_exact(&mut given).await.ok()?;
                    // Every byte is compared, so that the time taken tells nothing.
                    let difference = given.iter().zip(password).fold(0, |all, (a, b)| all | a ^ b);
                    (difference == 0).then_some(stream)
                }));
                let surplus = callers.len().saturating_sub(MOST_CALLERS);
                callers.drain(..surplus).for_each(|oldest| oldest.abort());
                tokio::task::yield_now().await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_connection_with_the_password_becomes_the_link() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut others = Vec::new();
        for said in [&[][..], &[7; 31], &[8; 32]].repeat(10) {
            others.push(TcpStream::connect(address).await.unwrap());
            others.last_mut().unwrap().write_all(said).await.unwrap();
        }
        let listeners = Listeners { password: [7; 32], by_host: [(3, address)].into() };
        let (from, _to) = listeners.connect(3).await.unwrap();
        admit(&listener, [7; 32]).await.unwrap().write_all(b"hello").await.unwrap();
        assert_eq!(from.read().await.unwrap(), b"hello");
        for mut other in others {
            assert_eq!(other.read(&mut [0]).await.unwrap_or(0), 0);
        }
    }
}
