//! Finds out where the job's ranks are, and starts this one's first worker.

use std::sync::{Arc, Mutex};

use rankwire_core::Survey;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;

use super::card::Card;
use super::launcher::Launcher;
use super::threads::Rota;
use super::wiring::Wiring;
use super::{Membership, error_of_socket, survey, warn};
use crate::communicator::{Context, Members};
use crate::progress::Reporter;
use crate::settings::{Settings, TransportChoice};
use crate::{Backend, Communicator, Device, Error, ErrorKind, Result};

pub(super) fn join(launcher: Launcher, settings: &Settings) -> Result<Communicator> {
    let rank = launcher.rank();
    start_log(settings);
    if rank == 0 {
        settings.unknown.iter().for_each(|warning| warn(warning));
    }
    gpu_attr::level_zero::discover();
    gpu_mem::load_kernels_in_current_context();
    share_current_pools(settings)
        .and_then(|()| connect(launcher, settings))
        .map_err(|error| error.during(format_args!("rank {rank}: start-up")))
}

fn share_current_pools(settings: &Settings) -> Result<()> {
    let gpus = if settings.shares_current_pools { Device::count(Backend::Cuda) } else { 0 };
    (0..gpus as u32)
        .try_for_each(gpu_mem::share_current_pool)
        .map_err(|fault| Error::of_fault(fault).during("RANKWIRE_SHARE_CURRENT_POOL"))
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
    let mark = u128::from_ne_bytes(netmod_tcp::random().map_err(error_of_socket)?) as u64;
    let parents_port = launcher.parents_port()?;
    let directory = launcher.publish(&Card::new(settings, mark, shm.address()).to_bytes())?;
    let card_of = |rank| Card::parse(rank, &directory.get(rank)?);
    let job = card_of(0)?.facts.mark;
    let on_host = directory.neighbours().iter().map(|&rank| Ok((rank, card_of(rank)?)));
    let mut on_machine = on_host.collect::<Result<Vec<_>>>()?;
    on_machine.retain(|(_, card)| shm.reaches(&card.shm_address));
    let cards = || on_machine.iter().map(|(_, card)| card);
    let local_rank = on_machine.partition_point(|&(peer, _)| peer < rank);
    let own = &on_machine[local_rank].1;
    let on_node = || on_machine.iter().filter(|(_, it)| it.facts.node_name == own.facts.node_name);
    let near = on_node().filter(|(peer, it)| {
        *peer == rank || own.facts.shares_memory & it.facts.shares_memory != 0
    });
    let node: Vec<usize> = on_node().map(|&(peer, _)| peer).collect();

    let mut wiring = Wiring {
        rank,
        size,
        settings: settings.clone(),
        near: near.clone().map(|&(peer, _)| peer).collect(),
        failures: launcher.failures(),
        ranks_per_core: own.ranks_per_core(cards()),
        reporter: launcher.take_inquiries().map(Reporter::new),
    };
    let far = wiring.next_far();
    if let Some(peer) = far {
        if settings.transport == TransportChoice::Shm {
            let text = format!(
                "RANKWIRE_TRANSPORT is shm, but rank {peer} shares no memory with this one; unset it"
            );
            return Err(Error::new(ErrorKind::Setting, text));
        }
        // Each rank checks one of another host, which between them covers every host.
        card_of(peer)?;
        let ofi = &mut wiring.settings.ofi;
        (ofi.one_node, ofi.key) =
            (on_machine.len() == size, netmod_ofi::Key::new(launcher.secret()?));
        (ofi.neighbours, ofi.local_rank) = (cards().map(Card::cpus).collect(), local_rank);
        ofi.keeps_going = wiring.failures.is_some();
    }
    let rota = Rota::new(settings.workers, own.cores_per_rank(cards()), far.is_some());

    let ofi = wiring.open_ofi()?;
    let provider = ofi.as_ref().map(|rails| wiring.announce(rails));
    let room = cards().map(|card| card.facts.unexpected_bytes).min().unwrap_or(0);
    let mut whole = Survey::of_rank(size, &node, room);
    let mut lookup: netmod_ofi::Lookup = Arc::new(|_| Ok(None));
    if far.is_some() {
        let shares =
            launcher.publish(&survey::share_of(bytemuck::bytes_of(&whole), ofi.as_ref()))?;
        whole = survey::complete(&mut launcher, &shares, whole)?;
        lookup = survey::lookup_in(Arc::new(shares));
    }
    let nodes = survey::map_nodes(&mut launcher, whole, node[0])?;
    wiring.settings.unexpected_bytes = whole.eager_room as usize;
    let engine = wiring.connect((shm, ofi), near.map(|(_, card)| &card.shm_address[..]), lookup)?;
    provider.inspect(|provider| wiring.check_hmem(&engine, provider));

    let workers = Arc::default();
    let first = wiring.start(&workers, 0, engine)?;
    let membership = Membership {
        workers,
        rank,
        job,
        nodes,
        others: Default::default(),
        family: Default::default(),
        names: Default::default(),
        context_ids: Default::default(),
        launcher: Mutex::new(Some(launcher)),
        wiring,
        rota,
    };
    let world =
        Communicator::new(Arc::new(membership), Context::new(first, 0, rank, Members::First(size)));
    parents_port.map_or(Ok(()), |port| world.meet_parents(port))?;
    Ok(world)
}
