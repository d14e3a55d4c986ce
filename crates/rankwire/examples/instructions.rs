//! Sends 8-byte messages to itself through shared memory, for `ci/measure/instructions` to count the cost.
//!
//! One rank never waits, so the count is the same on any machine under any load.

use std::error::Error;

const WINDOW: usize = 64;

fn main() -> Result<(), Box<dyn Error>> {
    let usage = "usage: instructions blocking|scoped|owned MESSAGES";
    let mut words = std::env::args().skip(1);
    let (form, messages) = words.next().zip(words.next()).ok_or(usage)?;
    let world = rankwire::init()?;
    let (outgoing, mut incoming) = ([7_u64; WINDOW], [0_u64; WINDOW]);
    static OWNED: u64 = 7;
    let owned = if form == "owned" { WINDOW } else { 0 };
    let mut receives: Vec<_> = (0..owned).map(|_| world.irecv(Box::new(0_u64), 0, 2)).collect();
    for _ in 0..messages.parse::<usize>()? / WINDOW {
        match form.as_str() {
            "blocking" => {
                for (from, to) in outgoing.iter().zip(&mut incoming) {
                    world.send(from, 0, 1)?;
                    world.recv(to, 0, 1)?;
                }
            }
            "scoped" => world.scope(|scope| {
                incoming.iter_mut().for_each(|to| _ = scope.irecv(to, 0, 1));
                outgoing.iter().for_each(|from| _ = scope.isend(from, 0, 1));
            })?,
            "owned" => {
                (0..WINDOW).try_for_each(|_| world.isend(&OWNED, 0, 2).wait().map(drop))?;
                rankwire::wait_all(&mut receives);
                let repost = |it: rankwire::Request<_>| Ok(world.irecv(it.wait()?.0, 0, 2));
                receives = receives.into_iter().map(repost).collect::<rankwire::Result<_>>()?;
            }
            _ => return Err(usage.into()),
        }
    }
    Ok(())
}
