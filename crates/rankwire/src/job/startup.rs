//! Opens the transports that a job needs, and joins them to an engine.

use std::sync::{Arc, Mutex};

use gpu_attr::Attributes;
use rankwire_core::{Config, Copier, Transport};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;

use super::card::Card;
use super::launcher::Launcher;
use super::{Membership, warn};
use crate::communicator::Members;
use crate::progress::{Engine, Progress, Reporter, Step};
use crate::settings::{Hmem, Settings, TransportChoice};
use crate::{Communicator, Error, ErrorKind, Result};

/// The transports' places in the engine.
const SHM: usize = 0;
const OFI: usize = 1;

pub(super) fn join(launcher: Launcher, settings: &Settings) -> Result<Communicator> {
    let rank = launcher.rank();
    start_log(settings);
    if rank == 0 {
        settings.unknown.iter().for_each(|warning| warn(warning));
    }
    gpu_attr::level_zero::discover();
    connect(launcher, settings).map_err(|error| error.during(format_args!("rank {rank}: start-up")))
}

fn start_log(settings: &Settings) {
    if let Some(filter) = &settings.log {
        let lines = tracing_subscriber::fmt().with_writer(std::io::stderr);
        let subscriber = lines.with_max_level(LevelFilter::TRACE).finish().with(filter.clone());
        // The program's own subscriber, if it has one, gets our events.
        let _ = tracing::subscriber::set_global_default(subscriber);
    }
}

fn connect(mut launcher: Launcher, settings: &Settings) -> Result<Communicator> {
    let (rank, size) = (launcher.rank(), launcher.size());
    let shm = netmod_shm::Endpoint::open(rank, size, &settings.shm).map_err(Error::of_fault)?;
    let cards = launcher.all_gather(&Card::new(settings, shm.address()).to_bytes())?;
    let cards = cards.iter().enumerate().map(|(rank, bytes)| Card::parse(rank, bytes));
    let cards = cards.collect::<Result<Vec<_>>>()?;

    let own = &cards[rank];
    let on_machine = |card: &&Card| shm.reaches(&card.shm_address);
    let on_node = |card: &Card| on_machine(&card) && card.facts.node_name == own.facts.node_name;
    let link_to = |(peer, card): (usize, &Card)| {
        let both_share = own.facts.shares_memory & card.facts.shares_memory != 0;
        if peer == rank || (both_share && on_node(card)) { SHM } else { OFI }
    };
    let links: Vec<usize> = cards.iter().enumerate().map(link_to).collect();
    let ranks_per_core = own.ranks_per_core(cards.iter().filter(on_machine));
    let one_machine = cards.iter().filter(on_machine).count() == size;
    let node = cards.iter().position(on_node).unwrap_or(rank) as u32;

    let neighbours = cards.iter().zip(&links);
    let neighbours: Vec<_> =
        neighbours.map(|(card, &link)| (link == SHM).then(|| card.shm_address.clone())).collect();
    let mut transports: Vec<Box<dyn Transport<Attributes>>> = Vec::new();
    let mut nodes = vec![0; size];
    // Unless all ranks share memory, each has a peer that it does not share with.
    if links.contains(&OFI) {
        transports.push(connect_ofi(
            &mut launcher,
            settings,
            &links,
            one_machine,
            node,
            &mut nodes,
        )?);
    }
    transports.insert(SHM, Box::new(shm.connect(&neighbours).map_err(Error::of_fault)?));

    let unexpected = cards.iter().map(|card| card.facts.unexpected_bytes).min().unwrap_or(0);
    let config = Config {
        chunk: settings.staging_chunk,
        chunks: settings.staging_chunks,
        eager_room: unexpected as usize,
        hmem_allowed: settings.hmem != Hmem::Off,
        ..Config::default()
    };
    let has_neighbours = links.iter().filter(|&&link| link == SHM).count() > 1;
    let copier: Box<dyn Copier<Attributes>> = match has_neighbours {
        true => Box::new(super::staging::SharingCopier::default()),
        false => Box::new(gpu_mem::Copies::new()),
    };
    let mut engine = Engine::new(transports, &links, copier, Attributes::HOST, config);
    let reporter = launcher.take_inquiries().map(Reporter::new);
    if let Some(reporter) = reporter.as_ref().filter(|_| settings.trace) {
        engine.observe(reporter.tracer());
    }
    let progress = Progress::new(engine, rank, size, ranks_per_core, reporter.clone());
    await_neighbours(&progress)?;
    let membership = Membership {
        progress,
        rank,
        nodes,
        context_ids: Default::default(),
        launcher: Mutex::new(Some(launcher)),
        reporter,
        prints_stats: settings.stats,
    };
    Ok(Communicator::new(Arc::new(membership), 0, rank, Members::First(size)))
}

/// Opens libfabric. The same exchange tells each rank's node, which it writes to `nodes`.
fn connect_ofi(
    launcher: &mut Launcher,
    settings: &Settings,
    links: &[usize],
    one_machine: bool,
    node: u32,
    nodes: &mut [u32],
) -> Result<Box<dyn Transport<Attributes>>> {
    let (rank, size) = (launcher.rank(), launcher.size());
    if settings.transport == TransportChoice::Shm {
        let peer = links.iter().position(|&link| link == OFI).unwrap_or(0);
        let text = format!(
            "RANKWIRE_TRANSPORT is shm, but rank {peer} shares no memory with this one; unset it"
        );
        return Err(Error::new(ErrorKind::Setting, text));
    }
    let key = netmod_ofi::Key::new(launcher.secret()?);
    let config = netmod_ofi::Config { one_node: one_machine, key, ..settings.ofi.clone() };
    let endpoint = netmod_ofi::Endpoint::open(rank, size, &config).map_err(Error::of_fault)?;
    let provider = endpoint.provider().name.clone();
    let gathered = launcher.all_gather(&[&node.to_le_bytes()[..], &endpoint.address()].concat())?;
    let mut addresses = Vec::with_capacity(size);
    for ((bytes, node), &link) in gathered.iter().zip(nodes).zip(links) {
        let (head, address) = bytes.split_first_chunk().unwrap_or((&[0; 4], &[]));
        *node = u32::from_le_bytes(*head);
        addresses.push((link == OFI).then(|| address.to_vec()));
    }
    let transport = endpoint.connect(&addresses).map_err(Error::of_fault)?;
    if settings.hmem == Hmem::On && !transport.limits().hmem && rank == 0 {
        warn(&format!(
            "RANKWIRE_HMEM is 1, but provider {provider} takes no GPU memory, so GPU buffers are \
             staged; `rankwire info` lists the providers"
        ));
    }
    Ok(Box::new(transport))
}

/// The node's shared memory is handed round in polls, which must not wait for the user's first call.
fn await_neighbours(progress: &Arc<Progress>) -> Result<()> {
    progress.enter().wait(|state| match state.worker.engine.fault() {
        Some(fault) => Step::Done(Err(Error::of_fault(fault.clone()))),
        None => (!state.worker.engine.needs_progress()).then_some(Ok(())).into(),
    })
}
