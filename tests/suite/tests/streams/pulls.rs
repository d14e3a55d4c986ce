//! Large messages between stream calls, which the receiver's stream copies from the sender's GPU.

use std::thread::sleep;
use std::time::Duration;

use rankwire::pool::{Options, Pool};
use rankwire::{Communicator, ErrorKind, GpuBuffer, Route};
use rankwire_suite::{Gpu, expect};

use crate::work::{Stall, expect_all, fill, filled};
use crate::{Check, named};

pub const CHECKS: &[Check] = named![
    a_large_message_is_pulled_from_plain_and_pool_memory,
    a_mapping_that_expires_behind_a_waiting_stream_blocks_no_call,
    a_pulled_message_may_be_shorter_or_longer_than_its_receive,
    an_exchange_in_a_group_is_pulled_both_ways,
    sends_before_receives_on_both_ranks_do_not_deadlock,
    a_group_does_not_hold_one_message_back_for_another,
];

const LEN: usize = (32 << 20) + 3;

/// Sends from rank 0 to rank 1, with both calls made before either stream gets there.
fn pass(
    world: &Communicator,
    stream: &rankwire::Stream,
    buffer: &mut GpuBuffer<u8>,
) -> rankwire::Result<Route> {
    let (stall, on) = (Stall::new(world, stream), world.on(stream));
    let call = if world.rank() == 0 { on.send(buffer, 1, 0) } else { on.recv(buffer, 0, 0) };
    // A first mapping can take longer than the sender would wait.
    sleep(Duration::from_millis(60));
    world.barrier().unwrap();
    stall.end(world);
    Ok(call.unwrap().wait()?.1.route())
}

fn a_large_message_is_pulled_from_plain_and_pool_memory(world: &Communicator, gpu: &Gpu) {
    let (stream, pool) =
        (gpu.device().new_stream().unwrap(), Pool::new(gpu.device(), Options::new()).unwrap());
    for mut buffer in [gpu.device().alloc(LEN).unwrap(), pool.alloc(LEN, &stream).unwrap()] {
        let routes = [1, 2, 3, 4].map(|byte| {
            fill(&stream, &mut buffer, if world.rank() == 0 { byte } else { 0 });
            let route = pass(world, &stream, &mut buffer).unwrap();
            expect_all(&buffer, byte, "a pulled message");
            route
        });
        expect!(routes[1..] == [Route::Ipc; 3], "{buffer:?} went by {routes:?}");
    }
}

/// Unmapping waits for every stream, and meanwhile the driver takes no other work.
fn a_mapping_that_expires_behind_a_waiting_stream_blocks_no_call(world: &Communicator, gpu: &Gpu) {
    let stream = gpu.device().new_stream().unwrap();
    let mut buffer = filled(gpu, &stream, LEN, 5 - world.rank() as u8);
    pass(world, &stream, &mut buffer).unwrap();
    let stall = Stall::new(world, &stream);
    sleep(Duration::from_millis(800));
    let on = world.on(&stream);
    let call = if world.rank() == 0 { on.send(&buffer, 1, 0) } else { on.recv(&mut buffer, 0, 0) };
    stall.end(world);
    call.unwrap().wait().unwrap();
    expect_all(&buffer, 5, "after an expiry");
}

fn a_pulled_message_may_be_shorter_or_longer_than_its_receive(world: &Communicator, gpu: &Gpu) {
    let stream = gpu.device().new_stream().unwrap();
    for (sent, room) in [(LEN - 1001, LEN), (LEN, LEN - 1001), (5, LEN), (0, LEN)] {
        let mut buffer = filled(gpu, &stream, [sent, room][world.rank()], 7 - world.rank() as u8);
        let outcome = pass(world, &stream, &mut buffer).map(drop).map_err(|error| error.kind());
        if world.rank() == 1 {
            assert_eq!(outcome, if sent > room { Err(ErrorKind::Truncated) } else { Ok(()) });
            let (bytes, came) = (buffer.to_vec().unwrap(), sent.min(room));
            let is_right = bytes[..came] == vec![7; came] && bytes[came..] == vec![6; room - came];
            expect!(is_right, "{sent} bytes into {room} are wrong");
        }
    }
}

fn an_exchange_in_a_group_is_pulled_both_ways(world: &Communicator, gpu: &Gpu) {
    let (stream, peer) = (gpu.device().new_stream().unwrap(), 1 - world.rank());
    let [mut mine, mut theirs] = [(); 2].map(|()| filled(gpu, &stream, LEN, 0));
    let (mut small, mut echo) = (filled(gpu, &stream, 8, 0), filled(gpu, &stream, 8, 0));
    let (on, mut routes) = (world.on(&stream), Vec::new());
    for step in 0..6 {
        [&mut mine, &mut small]
            .into_iter()
            .for_each(|it| fill(&stream, it, step + world.rank() as u8));
        world.barrier().unwrap();
        let call = on.group(|group| {
            group.recv(&mut theirs, peer, 0);
            group.recv(&mut echo, peer, 1);
            group.send(&mine, peer, 0);
            group.send(&small, peer, 1);
        });
        routes.push(call.unwrap().wait().unwrap().1.route());
        [&theirs, &echo]
            .into_iter()
            .for_each(|it| expect_all(it, step + peer as u8, "an exchange"));
    }
    expect!(routes.contains(&Route::Ipc), "{routes:?}");
}

fn sends_before_receives_on_both_ranks_do_not_deadlock(world: &Communicator, gpu: &Gpu) {
    let (stream, peer) = (gpu.device().new_stream().unwrap(), 1 - world.rank());
    let (mut buffer, on) = (filled(gpu, &stream, LEN, world.rank() as u8), world.on(&stream));
    let calls = [on.send(&buffer, peer, 0), on.recv(&mut buffer, peer, 0)];
    calls.into_iter().for_each(|call| _ = call.unwrap().wait().unwrap());
    expect_all(&buffer, peer as u8, "after a swap");
}

fn a_group_does_not_hold_one_message_back_for_another(world: &Communicator, gpu: &Gpu) {
    let stream = gpu.device().new_stream().unwrap();
    let (mine, mut theirs) = (filled(gpu, &stream, LEN, 9), filled(gpu, &stream, LEN, 0));
    let on = world.on(&stream);
    if world.rank() == 0 {
        let call = on.group(|group| {
            group.send(&mine, 1, 0);
            group.recv(&mut theirs, 1, 0);
        });
        call.unwrap().wait().unwrap();
    } else {
        // Its answer is not even called for until the group's send has come.
        world.recv(&mut theirs, 0, 0).unwrap();
        on.send(&theirs, 0, 0).unwrap().wait().unwrap();
    }
    expect_all(&theirs, 9, "an echo");
}
