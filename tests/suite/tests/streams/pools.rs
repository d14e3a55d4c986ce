//! Pools, their buffers, and sharing them.

use std::io::{BufRead, BufReader};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rankwire::pool::{Access, ExportHandle, HandleType, ImportedPool, Options, Pool};
use rankwire::{Backend, Communicator, Device, ErrorKind, GpuBuffer, Route};
use rankwire_suite::{Gpu, expect, pattern};

use crate::work::{Stall, expect_all, fill};
use crate::{Check, named};

pub const CHECKS: &[Check] = named![
    messages_from_a_pool_take_the_ipc_route,
    a_free_waits_for_the_stream_but_the_host_does_not,
    live_buffers_are_zeroed_and_never_overlap,
    unused_memory_beyond_the_threshold_is_released,
    an_unsupported_handle_type_is_named_with_the_supported_ones,
    views_read_and_write_their_own_part,
];

fn messages_from_a_pool_take_the_ipc_route(world: &Communicator, gpu: &Gpu) {
    const LEN: usize = 1 << 20;
    let stream = gpu.device().new_stream().unwrap();
    let pool = Pool::new(gpu.device(), Options::new().initial_size(4 * LEN)).unwrap();
    // Addresses come round again, with other contents.
    for round in 1..=6 {
        let mut buffer = pool.alloc::<u8>(LEN, &stream).unwrap();
        let status = if world.rank() == 0 {
            fill(&stream, &mut buffer, round);
            world.send(&buffer, 1, 0).unwrap()
        } else {
            world.recv(&mut buffer, 0, 0).unwrap()
        };
        expect!(status.route() == Route::Ipc, "round {round}: {status:?}");
        expect_all(&buffer, round, "a pool buffer");
    }
}

fn a_free_waits_for_the_stream_but_the_host_does_not(world: &Communicator, gpu: &Gpu) {
    let (stream, peer) = (gpu.device().new_stream().unwrap(), 1 - world.rank());
    let pool = Pool::new(gpu.device(), Options::new().initial_size(1 << 20)).unwrap();
    let (stall, mut sends) = (Stall::new(world, &stream), Vec::new());
    for byte in 0..4 {
        let mut buffer = pool.alloc::<u8>(4096, &stream).unwrap();
        if byte % 2 == 1 {
            fill(&stream, &mut buffer, byte);
        }
        sends.push(world.on(&stream).send(&buffer, peer, 1).unwrap());
    }
    drop(pool);
    stall.end(world);
    for wanted in [0, 1, 0, 3] {
        let mut heard = [9_u8; 4096];
        world.recv(&mut heard, peer, 1).unwrap();
        expect!(heard == [wanted; 4096], "a freed buffer arrived as {}, not {wanted}", heard[0]);
    }
    sends.into_iter().for_each(|send| _ = send.wait().unwrap());
}

fn pools(gpu: &Gpu, options: Options) -> [Pool; 2] {
    [Pool::new(gpu.device(), options).unwrap(), Pool::on_host(options).unwrap()]
}

fn live_buffers_are_zeroed_and_never_overlap(world: &Communicator, gpu: &Gpu) {
    let stream = gpu.device().new_stream().unwrap();
    for pool in pools(gpu, Options::new().release_threshold(0)) {
        let (mut random, mut live) = (fastrand::Rng::with_seed(world.rank() as u64), Vec::new());
        for seed in 0..100 {
            let len = [0, 1, 256, 5000, 700_000][random.usize(..5)];
            let buffer = if random.bool() { pool.alloc(len, &stream) } else { pool.alloc_now(len) };
            let mut buffer: GpuBuffer<u8> = buffer.unwrap();
            expect_all(&buffer, 0, "a new buffer");
            buffer.write(0, &pattern(seed, len)).unwrap();
            live.push((seed, buffer));
            if live.len() > 8 {
                let (seed, old) = live.swap_remove(random.usize(..live.len()));
                expect!(old.to_vec().unwrap() == pattern(seed, old.len()), "{pool:?}: {old:?}");
            }
        }
        assert_eq!(
            pool.alloc_now::<u64>(usize::MAX).unwrap_err().kind(),
            ErrorKind::InvalidArgument
        );
    }
}

fn unused_memory_beyond_the_threshold_is_released(_: &Communicator, gpu: &Gpu) {
    const MIB: usize = 1 << 20;
    let stream = gpu.device().new_stream().unwrap();
    let options = Options::new().initial_size(32 * MIB).release_threshold(0);
    for pool in pools(gpu, options.handle_type(HandleType::None)) {
        expect!(pool.reserved().unwrap() >= 32 * MIB, "{pool:?} starts too small");
        let large = pool.alloc::<u8>(96 * MIB, &stream).unwrap();
        expect!(pool.reserved().unwrap() >= 96 * MIB, "{pool:?} did not grow");
        drop(large);
        let deadline = Instant::now() + Duration::from_secs(10);
        while pool.reserved().unwrap() >= 96 * MIB && Instant::now() < deadline {
            gpu.device().synchronize().unwrap();
            thread::sleep(Duration::from_millis(1));
        }
        let held = pool.reserved().unwrap();
        expect!((32 * MIB..96 * MIB).contains(&held), "{pool:?} holds {held} bytes");
    }
}

fn an_unsupported_handle_type_is_named_with_the_supported_ones(_: &Communicator, gpu: &Gpu) {
    let (supported, fabric) = (HandleType::supported(gpu.device()), HandleType::Fabric);
    println!("{:?} has pools with handle types {supported:?}", gpu.device());
    let options = Options::new().handle_type(fabric);
    match Pool::new(gpu.device(), options) {
        Ok(pool) => {
            assert!(supported.contains(&fabric));
            pool.export().unwrap();
        }
        Err(error) => {
            let words = "handle type fabric; it can have: none, POSIX descriptor";
            expect!(error.to_string().contains(words), "{error}");
        }
    }
    let error = Pool::on_host(options).unwrap_err();
    expect!(error.to_string().ends_with("fabric; it can have: none"), "{error}");
    let private = Pool::new(gpu.device(), Options::new().handle_type(HandleType::None)).unwrap();
    assert_eq!(private.export().unwrap_err().kind(), ErrorKind::Unsupported);
}

fn views_read_and_write_their_own_part(_: &Communicator, gpu: &Gpu) {
    for pool in pools(gpu, Options::new()) {
        let mut buffer = pool.alloc_now::<u32>(6).unwrap();
        let (mut left, mut right) = buffer.slice_mut(1..).unwrap().split_at(2).unwrap();
        left.write(1, &[7]).unwrap();
        right.write(0, &[8, 9]).unwrap();
        assert_eq!(left.write(1, &[1, 1]).unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(left.read(usize::MAX, &mut [0]).unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(right.slice(1..).unwrap().to_vec().unwrap(), [9, 0]);
        assert_eq!(buffer.to_vec().unwrap(), [0, 0, 7, 8, 9, 0]);
    }
}

const CHILD: &str = "TEST_IMPORTS_POOL";

/// Exports a pool and a buffer to a copy of this program, which inherits their descriptors.
pub fn import_in_a_child(backend: Backend) {
    if env::var_os(CHILD).is_some() {
        return import(backend);
    }
    let pool = Pool::new(&Device::open(backend, 0).unwrap(), Options::new()).unwrap();
    let (_neighbour, mut buffer) = (pool.alloc_now::<u8>(9).unwrap(), pool.alloc_now(2).unwrap());
    buffer.write(0, &[1_u32, 0]).unwrap();
    let handles = [pool.export().unwrap(), pool.export_buffer(&buffer).unwrap()];
    let mut lines = tempfile::NamedTempFile::new().unwrap();
    for handle in &handles {
        let inherit = |fd| rustix::io::fcntl_setfd(fd, rustix::io::FdFlags::empty()).unwrap();
        let fd = handle.fd().inspect(|&fd| inherit(fd)).map_or(-1, |fd| fd.as_raw_fd());
        let bytes = handle.as_bytes().iter().map(|byte| format!(" {byte}")).collect::<String>();
        std::io::Write::write_all(&mut lines, format!("{fd}{bytes}\n").as_bytes()).unwrap();
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(env::args().skip(1)).env(CHILD, "1").stdin(Stdio::from(lines.reopen().unwrap()));
    assert!(child.status().unwrap().success());
    assert_eq!(buffer.to_vec().unwrap(), [1, Device::count(backend).min(2) as u32]);
}

fn import(backend: Backend) {
    let mut handles = BufReader::new(std::io::stdin()).lines().map(|line| {
        let numbers: Vec<i32> = line.unwrap().split(' ').map(|it| it.parse().unwrap()).collect();
        let bytes: Vec<_> = numbers[1..].iter().map(|&byte| byte as u8).collect();
        assert!(ExportHandle::from_parts(&bytes[1..], None).is_err());
        // SAFETY: the parent left this descriptor open for us alone.
        let fd = (numbers[0] >= 0).then(|| unsafe { OwnedFd::from_raw_fd(numbers[0]) });
        ExportHandle::from_parts(&bytes, fd).unwrap()
    });
    let (of_pool, of_buffer) = (handles.next().unwrap(), handles.next().unwrap());
    for ordinal in 0..Device::count(backend).min(2) {
        let device = Device::open(backend, ordinal).unwrap();
        assert!(ImportedPool::open(&device, &of_buffer).is_err());
        let mut pool = ImportedPool::open(&device, &of_pool).unwrap();
        // SAFETY: the parent keeps the buffer, and leaves it alone, until we have exited.
        let map = |pool: &ImportedPool| unsafe { pool.map::<u32>(&of_buffer) };
        let mut buffer = map(&pool).unwrap();
        assert_eq!(buffer.to_vec().unwrap(), [1, ordinal as u32]);
        buffer.write(1, &[ordinal as u32 + 1]).unwrap();
        let error = pool.revoke().unwrap_err().to_string();
        assert!(error.contains(["cannot be revoked", "still mapped"][ordinal]), "{error}");
        drop(buffer);
        assert_eq!(pool.revoke().is_ok(), ordinal == 1);
        assert_eq!(pool.access(), [Access::ReadWrite, Access::None][ordinal]);
        assert_eq!(map(&pool).is_ok(), ordinal == 0);
    }
}
