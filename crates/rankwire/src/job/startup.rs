//! Finds out where the job's ranks are, and starts this one's first worker.

use std::sync::{Arc, Mutex};

use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;

use super::card::Card;
use super::launcher::Launcher;
use super::threads::Rota;
use super::wiring::{OFI, SHM, Wiring};
use super::{Membership, warn};
use crate::communicator::Members;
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

    let mut settings = settings.clone();
    settings.unexpected_bytes =
        cards.iter().map(|card| card.facts.unexpected_bytes).min().unwrap_or(0) as usize;
    if let Some(peer) = links.iter().position(|&link| link == OFI) {
        if settings.transport == TransportChoice::Shm {
            let text = format!(
                "RANKWIRE_TRANSPORT is shm, but rank {peer} shares no memory with this one; unset it"
            );
            return Err(Error::new(ErrorKind::Setting, text));
        }
        (settings.ofi.one_node, settings.ofi.key) =
            (one_machine, netmod_ofi::Key::new(launcher.secret()?));
        settings.ofi.neighbours = cards.iter().filter(on_machine).map(Card::cpus).collect();
        settings.ofi.local_rank = cards[..rank].iter().filter(on_machine).count();
    }
    let rota = Rota::new(
        settings.workers,
        own.cores_per_rank(cards.iter().filter(on_machine)),
        links.contains(&OFI),
    );
    let reporter = launcher.take_inquiries().map(Reporter::new);
    let wiring = Wiring { rank, settings, links, ranks_per_core, reporter };

    // The exchange of libfabric's addresses also tells each rank's node.
    let ofi = wiring.open_ofi()?;
    let provider = ofi.as_ref().map(|rails| wiring.announce(rails));
    let far = ofi
        .as_ref()
        .map(|it| launcher.all_gather(&[&node.to_le_bytes()[..], &it.address()].concat()));
    let far = far.transpose()?.unwrap_or_default();
    let of =
        |rank: usize| far.get(rank).and_then(|it| it.split_first_chunk()).unwrap_or((&[0; 4], &[]));
    let address =
        |rank: usize, link| if link == SHM { &cards[rank].shm_address[..] } else { of(rank).1 };
    let engine = wiring.connect((shm, ofi), address)?;
    provider.inspect(|provider| wiring.check_hmem(&engine, provider));

    let workers = Arc::default();
    let first = wiring.start(&workers, 0, engine)?;
    let membership = Membership {
        workers,
        rank,
        nodes: (0..size).map(|rank| u32::from_le_bytes(*of(rank).0)).collect(),
        context_ids: Default::default(),
        launcher: Mutex::new(Some(launcher)),
        wiring,
        rota,
    };
    Ok(Communicator::new(Arc::new(membership), first, 0, rank, Members::First(size)))
}
