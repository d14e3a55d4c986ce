//! Test ranks that use the library as a program would, and get stuck, fail or leave early.

use std::io::Write;

use rankwire::{Communicator, ErrorKind, Result, Source};

use crate::harness::eventually;

type Part = fn(Communicator) -> Result<()>;

/// The part of that name, if it is one of these.
pub fn part(name: &str) -> Option<Part> {
    Some(match name {
        "wrong-tag" => wrong_tag,
        "stuck" => stuck,
        "flood" => flood,
        "deserted" => deserted,
        "crash-amid-library-errors" => |world| crash(&world, "rankwire: "),
        "crash-amid-own-errors" => |world| crash(&world, "solver: "),
        "pass-and-finalize" => |world| pass(&world).and_then(|()| world.finalize()),
        "pass-and-abort" => |world| pass_and(world, |world| world.abort(5)),
        "pass-and-panic" => |world| pass_and(world, |_| panic!("as planned")),
        _ => return None,
    })
}

fn wrong_tag(world: Communicator) -> Result<()> {
    if world.rank() == 1 {
        world.send(&[0_u8; 16], 0, 8)?;
    }
    println!("ready");
    world.recv(&mut 0_u8, (world.rank() + 1) % world.size(), 7).map(drop)
}

/// Each rank sends to the other for ever, and receives nothing.
fn flood(world: Communicator) -> Result<()> {
    println!("ready");
    loop {
        world.send(&0_u64, 1 - world.rank(), 3)?;
    }
}

/// Each rank waits for ever in a way of its own.
fn stuck(world: Communicator) -> Result<()> {
    println!("ready");
    match world.rank() {
        0 => world.probe(1, 5).map(drop),
        1 => world.barrier(),
        2 => world.send(&vec![0_u8; 1 << 20], 0, 6).map(drop),
        3 => {
            while world.try_probe(Source::Any, 9)?.is_none() {}
            Ok(())
        }
        _ => world.finalize(),
    }
}

/// Rank 0 fails. The others print their errors, as the C library does or under a name of their own.
fn crash(world: &Communicator, name: &str) -> ! {
    // They outlast the request to end, so that every one has its say.
    crate::rank::on_signal(libc::SIGTERM, libc::SIG_IGN);
    let met = world.barrier();
    if world.rank() == 0 {
        eprintln!("the matrix is singular");
        // Ranks' lines are merged in their order only if they are read apart.
        assert!(eventually(|| std::fs::read_to_string("stderr").unwrap().contains("singular")));
        std::process::exit(7);
    }
    let error = met.and_then(|()| world.recv(&mut 0_u8, 0, 0)).unwrap_err();
    std::io::stderr().write_all(format!("{name}{error}\n").as_bytes()).unwrap();
    std::process::exit(1)
}

/// Rank 0 waits for ranks that finalize without ever having heard of it.
fn deserted(world: Communicator) -> Result<()> {
    if world.rank() == 0 {
        let named = world.recv(&mut 0_u8, 3, 0).unwrap_err();
        let probed = world.probe(4, 0).unwrap_err();
        let any = world.recv(&mut 0_u8, Source::Any, 0).unwrap_err();
        assert_eq!([named, probed, any].map(|it| it.kind()), [ErrorKind::PeerFinalized; 3]);
    }
    world.finalize()
}

/// Rank 1 sends rank 0 a small message and a large one.
fn pass(world: &Communicator) -> Result<()> {
    for (tag, len) in [(1, 8), (2, 1 << 20)] {
        match world.rank() {
            0 => world.recv(&mut vec![0_u8; len], 1, tag)?,
            _ => world.send(&vec![0_u8; len], 0, tag)?,
        };
    }
    Ok(())
}

fn pass_and(world: Communicator, fail: fn(&Communicator)) -> Result<()> {
    pass(&world)?;
    if world.rank() == 0 {
        fail(&world);
    }
    world.barrier()
}
