//! What the provider does for a user who keeps the rules.

use std::path::PathBuf;
use std::process::Command;

use ofi_sys::*;
use ofi_test_provider::{Counters, Kind, Provider};

use crate::gpu::{Gpu, KINDS};
use crate::user::{AGAIN, Buffer, MR_MODES, User, context, getinfo, host, peek};
use crate::{Case, case};

const PARENT: &str = "STRICT_TEST_PARENT";

pub fn cases() -> Vec<Case> {
    vec![
        case!(every_mode_must_be_accepted),
        case!(hmem_can_be_turned_off).with(Provider::new().without_hmem()),
        case!(a_large_message_reaches_a_sleeping_process),
        case!(completions_are_reordered_by_the_seed),
        case!(full_queues_turn_operations_away).with(Provider::new().queue(2)),
        case!(room_for_an_inject_is_announced),
        case!(a_multi_receive_packs_messages_and_is_released_last),
        case!(a_cancelled_receive_gives_an_error_entry),
        case!(a_send_to_a_closed_endpoint_fails),
        case!(an_idle_endpoint_sleeps),
        case!(registrations_can_be_limited).with(Provider::new().max_regions(1)),
        case!(bytes_cross_between_all_kinds_and_are_counted).on_gpu(),
        case!(chosen_kinds_are_refused).on_gpu().with(Provider::new().refuse(&[Kind::UsmShared])),
        case!(device_registrations_can_be_limited)
            .on_gpu()
            .with(Provider::new().max_device_regions(1)),
    ]
}

fn pattern(len: usize) -> Vec<u8> {
    (0..251).collect::<Vec<u8>>().repeat(len / 251 + 1)[..len].to_vec()
}

fn counters() -> Counters {
    Counters::read(&PathBuf::from(std::env::var_os("FI_STRICT_REPORT").unwrap())).unwrap()
}

fn every_mode_must_be_accepted() {
    assert!(getinfo(FI_HMEM, FI_CONTEXT2, &MR_MODES).is_some());
    assert!(getinfo(FI_HMEM, FI_CONTEXT, &MR_MODES).is_none());
    for missing in MR_MODES {
        let others = MR_MODES.map(|mode| if mode == missing { 0 } else { mode });
        assert!(getinfo(FI_HMEM, FI_CONTEXT2, &others).is_none(), "{missing:#x} is optional");
    }
}

fn hmem_can_be_turned_off() {
    assert!(getinfo(FI_HMEM, FI_CONTEXT2, &MR_MODES).is_none());
    assert!(getinfo(0, FI_CONTEXT2, &MR_MODES).is_some());
}

fn a_large_message_reaches_a_sleeping_process() {
    let (user, bytes) = (User::open(0), pattern(3_000_001));
    if let Ok(name) = std::env::var(PARENT) {
        user.meet(name.parse().unwrap());
        let from = user.buffer(&bytes);
        user.send(from, 5);
        user.wait(1);
        from.close();
        return user.close();
    }
    let into = user.buffer(&vec![0; bytes.len() + 1]);
    let context = user.receive(into, 5);
    let mut sender = Command::new(std::env::current_exe().unwrap());
    let mut sender = sender.env(PARENT, user.name().to_string()).spawn().unwrap();
    let entry = user.wait(1)[0];
    assert_eq!((entry.op_context.addr(), entry.len, entry.tag), (context, bytes.len(), 5));
    assert!(peek(into.address, bytes.len()) == bytes);
    assert!(sender.wait().unwrap().success());
}

fn completions_are_reordered_by_the_seed() {
    let order = |seed: &str| {
        // SAFETY: this process has one thread.
        unsafe { std::env::set_var("FI_STRICT_SEED", seed) };
        let user = User::looped();
        for number in 0..16 {
            user.receive_untagged(user.buffer(&[0]), 0);
            user.inject(host(&[1]), 1, number);
        }
        user.wait(16).iter().map(|entry| entry.data).collect::<Vec<_>>()
    };
    let mut first = order("1");
    assert_eq!(first, order("1"));
    assert_ne!(first, order("2"));
    assert!(!first.is_sorted());
    first.sort_unstable();
    assert_eq!(first, Vec::from_iter(0..16));
}

fn full_queues_turn_operations_away() {
    let user = User::looped();
    let receives = (0..20).filter(|_| user.try_receive(user.buffer(&[0]), 1, context()) == 0);
    assert_eq!(receives.count(), 8);
    let from = user.buffer(&[1]);
    assert_eq!(user.try_send(from, 1, context()), AGAIN);
    assert_eq!((0..20).filter(|_| user.try_send(from, 1, context()) == 0).count(), 2);
    user.wait(4);
    user.send(from, 1);
}

fn room_for_an_inject_is_announced() {
    let (sender, receiver, byte) = (User::open(0), User::open(0), host(&[1]));
    sender.meet(receiver.name());
    let mut sent = 0;
    while (0..10).any(|_| sender.try_inject(byte, 1, 0) == 0) {
        sent += 1;
    }
    assert!((0..3).any(|_| !sender.sleep(0)), "a blocked sender cannot sleep");
    receiver.receive_untagged(receiver.buffer(&vec![0; sent + 100]), FI_MULTI_RECV);
    receiver.wait(sent);
    assert!(sender.sleep(0));
    sender.inject(byte, 1, 0);
}

fn a_multi_receive_packs_messages_and_is_released_last() {
    let (user, mut releases) = (User::looped(), Vec::new());
    for _ in 0..12 {
        for number in 0..3 {
            user.inject(host(&[number; 50]), 50, number.into());
        }
        let into = user.buffer(&[9; 200]);
        user.receive_untagged(into, FI_MULTI_RECV);
        let entries = user.wait(3);
        for entry in &entries {
            assert_eq!(entry.flags & !FI_MULTI_RECV, FI_RECV | FI_MSG | FI_REMOTE_CQ_DATA);
            assert_eq!(entry.buf.addr(), into.address + 50 * entry.data as usize);
            assert_eq!(peek(entry.buf.addr(), entry.len), [entry.data as u8; 50]);
        }
        assert_eq!((entries[0].flags | entries[1].flags) & FI_MULTI_RECV, 0);
        let rides_on_last = entries[2].flags & FI_MULTI_RECV != 0;
        assert!(rides_on_last || user.wait(1)[0].flags == FI_MULTI_RECV);
        releases.push(rides_on_last);
        into.close();
    }
    assert!(releases.contains(&true) && releases.contains(&false));
}

fn a_cancelled_receive_gives_an_error_entry() {
    let user = User::looped();
    let into = user.buffer(&[0]);
    let context = user.receive(into, 1);
    assert_ne!(peek(context, 64), [0; 64], "the context is not scribbled on");
    user.cancel(context);
    let entry = user.read_error();
    assert_eq!((entry.op_context.addr(), entry.err), (context, FI_ECANCELED));
    into.close();
    user.close();
}

fn a_send_to_a_closed_endpoint_fails() {
    let (user, peer) = (User::open(0), User::open(0));
    user.meet(peer.name());
    peer.close();
    user.send(Buffer::unregistered(0, 0), 1);
    assert_eq!(user.read_error().err, FI_ECONNRESET);
}

fn an_idle_endpoint_sleeps() {
    let user = User::looped();
    // A message that has no receive must not keep it awake either.
    user.inject(host(&[1]), 1, 0);
    user.inject(host(&[1]), 1, 0);
    assert!((0..3).any(|_| !user.sleep(20)));
}

fn registrations_can_be_limited() {
    let user = User::looped();
    let first = user.buffer(&[0]);
    assert_eq!(user.register(host(&[0]), 1, FI_HMEM_SYSTEM).err(), Some(FI_ENOMEM));
    first.close();
    user.buffer(&[0]);
    let counted = counters();
    assert_eq!((counted.registrations, counted.live_registrations, counted.refusals), (2, 1, 1));
}

fn bytes_cross_between_all_kinds_and_are_counted() {
    const LEN: usize = 300_000;
    let (user, bytes) = (User::looped(), pattern(LEN));
    // Two contexts, neither of which the provider is told about.
    let (here, there) = (Gpu::new(), Gpu::new());
    for (from_kind, into_kind) in KINDS.into_iter().flat_map(|from| KINDS.map(|to| (from, to))) {
        let source = here.allocate(from_kind, LEN + 7) + 7;
        let target = there.allocate(into_kind, LEN + 3) + 3;
        here.copy(source, host(&bytes), LEN);
        let from = user.register(source, LEN, FI_HMEM_ZE).unwrap();
        user.receive(user.register(target, LEN, FI_HMEM_ZE).unwrap(), 1);
        user.send(from, 1);
        user.wait(2);
        from.close();
        let seen = host(&vec![0; LEN]);
        there.copy(seen, target, LEN);
        assert!(peek(seen, LEN) == bytes, "{from_kind:?} to {into_kind:?}");
    }
    let counted = counters();
    assert_eq!([counted.device_bytes_sent, counted.device_bytes_received], [9 * LEN as u64; 2]);
    assert_eq!((counted.device_registrations, counted.live_device_registrations), (18, 9));
    assert_eq!(counted.peak_device_registrations, 10);
}

fn chosen_kinds_are_refused() {
    let (user, gpu) = (User::looped(), Gpu::new());
    for kind in KINDS {
        let refusal = user.register(gpu.allocate(kind, 64), 64, FI_HMEM_ZE).err();
        assert_eq!(refusal, (kind == Kind::UsmShared).then_some(FI_EFAULT), "{kind:?}");
    }
}

fn device_registrations_can_be_limited() {
    let (user, gpu) = (User::looped(), Gpu::new());
    let register = || user.register(gpu.allocate(Kind::Device, 64), 64, FI_HMEM_ZE).err();
    assert_eq!([register(), register()], [None, Some(FI_ENOMEM)]);
    user.buffer(&[0]);
}
