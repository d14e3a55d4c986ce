//! Sends a file from the first rank's GPU to the last rank's, with async requests on tokio.

mod chunk;

use std::collections::VecDeque;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rankwire::{Backend, Communicator, Request};
use rankwire_examples::{Memory, Output};
use tokio::fs::File;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::chunk::{Host, Store};

/// The bytes of a message. A shorter one, which may be empty, is the last.
const CHUNK: usize = 4 << 20;
/// The messages in flight, which bounds the memory.
const WINDOW: usize = 4;
const DATA: u32 = 0;

/// Sends a file from the first rank's GPU to the last rank's, which writes it out again.
///
/// Start it with `rankwire run -n 2 relay FROM TO`. TO is replaced only once all has arrived.
#[derive(Parser)]
#[command(name = "relay")]
struct Options {
    /// The file or pipe to read, or - for standard input
    from: PathBuf,
    /// The file or pipe to write, or - for standard output
    to: PathBuf,
    /// Where the messages start and end
    #[arg(long, value_enum, ignore_case = true, default_value_t = Memory::Auto)]
    memory: Memory,
}

fn main() {
    let options = Options::parse();
    rankwire_examples::run("relay", |world| {
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let outcome = match options.memory.device(world, Backend::ALL)? {
            Some(device) => runtime.block_on(relay(world, &device, &options)),
            None => runtime.block_on(relay(world, &Host, &options)),
        };
        // After a failure, a read from a silent pipe may never end.
        runtime.shutdown_background();
        outcome
    });
}

async fn relay(world: &Communicator, store: &impl Store, options: &Options) -> Result<()> {
    let Options { from, to, .. } = options;
    ensure!(!are_one_pipe(from, to), "{from:?} is a pipe, so it cannot be both FROM and TO");
    // A rank that is alone plays both parts.
    let (is_first, is_last) = (world.rank() == 0, world.rank() == world.size() - 1);
    tokio::try_join!(
        async { if is_first { send(world, store, from).await } else { Ok(()) } },
        async { if is_last { receive(world, store, to).await } else { Ok(()) } },
    )?;
    Ok(())
}

async fn send<S: Store>(world: &Communicator, store: &S, path: &Path) -> Result<()> {
    let cannot_read = || format!("cannot read {path:?}");
    let mut input: Box<dyn AsyncRead + Unpin> = if path == Path::new("-") {
        Box::new(tokio::io::stdin())
    } else {
        Box::new(File::open(path).await.with_context(cannot_read)?)
    };
    let mut in_flight = VecDeque::<Request<S::Chunk>>::new();
    let mut bytes = Vec::with_capacity(CHUNK);
    loop {
        bytes.clear();
        (&mut input).take(CHUNK as u64).read_to_end(&mut bytes).await.with_context(cannot_read)?;
        let is_last = bytes.len() < CHUNK;
        let oldest = if is_last || in_flight.len() < WINDOW { None } else { in_flight.pop_front() };
        let mut chunk = match oldest {
            Some(request) => request.await?.0,
            None => store.allocate(bytes.len())?,
        };
        S::write(&mut chunk, &bytes)?;
        in_flight.push_back(world.isend(chunk, world.size() - 1, DATA));
        if is_last {
            break;
        }
    }
    for request in in_flight {
        request.await?;
    }
    Ok(())
}

async fn receive<S: Store>(world: &Communicator, store: &S, path: &Path) -> Result<()> {
    let cannot_write = || format!("cannot write {path:?}");
    // Opening a pipe waits for its reader.
    let owned = path.to_owned();
    let output = tokio::task::spawn_blocking(move || Output::create(&owned)).await?;
    let output = output.with_context(cannot_write)?;
    let mut file = File::from_std(output.file().try_clone()?);

    let mut in_flight = VecDeque::new();
    for _ in 0..WINDOW {
        in_flight.push_back(world.irecv(store.allocate(CHUNK)?, 0, DATA));
    }
    let (mut bytes, mut total, mut route) = (vec![0; CHUNK], 0, None);
    while let Some(request) = in_flight.pop_front() {
        let (chunk, status) = request.await?;
        let bytes = &mut bytes[..status.bytes()];
        S::read(&chunk, bytes)?;
        file.write_all(bytes).await.with_context(cannot_write)?;
        total += bytes.len();
        let route = *route.get_or_insert(status.route());
        if bytes.len() < CHUNK {
            file.flush().await.with_context(cannot_write)?;
            output.commit().with_context(cannot_write)?;
            eprintln!("relayed {total} bytes into {} memory by {route}", store.name());
            // Dropping the other receives cancels them.
            break;
        }
        in_flight.push_back(world.irecv(chunk, 0, DATA));
    }
    Ok(())
}

fn are_one_pipe(from: &Path, to: &Path) -> bool {
    let (Ok(from), Ok(to)) = (from.metadata(), to.metadata()) else { return false };
    from.file_type().is_fifo() && (from.dev(), from.ino()) == (to.dev(), to.ino())
}
