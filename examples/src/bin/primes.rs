//! Counts primes, and gets the right answer though ranks die:
//! `rankwire run -n 4 --keep-going primes --lose 2`.

use std::ops::Range;

use clap::Parser;
use rankwire::collective::{InPlace, Op};
use rankwire::{Communicator, ErrorKind};

/// The work is done in this many steps, and a death costs only the step that it falls in.
const STEPS: u64 = 20;

/// Counts the primes below a number, on whichever ranks stay alive.
#[derive(Parser)]
struct Arguments {
    /// Count the primes below this number.
    #[arg(long, default_value_t = 1_000_000)]
    below: u32,
    /// Have this rank die part of the way through. It may be given several times.
    #[arg(long, value_name = "RANK")]
    lose: Vec<usize>,
}

fn is_prime(number: u64) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

fn part(whole: Range<u64>, index: u64, parts: u64) -> Range<u64> {
    let edge = |index| whole.start + (whole.end - whole.start) * index / parts;
    edge(index)..edge(index + 1)
}

/// Shares the numbers among the ranks, and does so again among the survivors until all succeed.
fn count(ranks: &mut Communicator, numbers: Range<u64>) -> rankwire::Result<usize> {
    loop {
        let own = part(numbers.clone(), ranks.rank() as u64, ranks.size() as u64);
        let mut found = own.filter(|&number| is_prime(number)).count();
        let has_succeeded = match ranks.allreduce(InPlace, &mut found, Op::Sum) {
            Ok(()) => true,
            Err(error) if error.kind() == ErrorKind::PeerFailed => false,
            Err(error) => return Err(error),
        };
        // A collective may succeed on some ranks and fail on others.
        if ranks.agree(has_succeeded.into())?.flags == 1 {
            return Ok(found);
        }
        *ranks = ranks.shrink()?;
    }
}

fn main() -> rankwire::Result<()> {
    let Arguments { below, lose } = Arguments::parse();
    let world = rankwire::init()?;
    let (mut ranks, mut total) = (world.clone(), 0);
    for step in 0..STEPS {
        if lose.contains(&world.rank()) && step == (3 + 5 * world.rank() as u64) % STEPS {
            eprintln!("rank {} leaves without a word", world.rank());
            std::process::exit(1);
        }
        total += count(&mut ranks, part(0..below.into(), step, STEPS))?;
    }
    let ranks = ranks.shrink()?;
    if ranks.rank() == 0 {
        println!("{} ranks found {total} primes below {below}", ranks.size());
    }
    world.finalize()
}
