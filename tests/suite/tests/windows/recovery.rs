//! Windows whose ranks die, or whose communicator is revoked.

use std::time::Duration;

use rankwire::window::Window;
use rankwire::{BufferMut, Communicator, ErrorKind, Result, SharedBuffer};
use rankwire_suite::{Case, Setup};

pub fn cases() -> Vec<Case> {
    let keeping_going = ["sh", "-c", r#"shift; exec "$0" run --keep-going "$@""#];
    let mut cases = Vec::new();
    for setup in [Setup::SharedMemory, Setup::Tcp] {
        let name = "a_death_fails_only_the_waits_that_may_depend_on_it";
        let case = Case::new(name, 3, death).over(setup).inside(&keeping_going);
        cases.push(
            case.then(|job| {
                assert_eq!(job.stdout.matches("survived").count(), 2, "{}", job.stderr)
            }),
        );
        cases.push(Case::new("revoking_ends_the_waits_in_a_window", 5, revocation).over(setup));
    }
    cases
}

fn kind<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

fn put_alone<B: BufferMut<Element = u64> + Send>(
    window: &mut Window<B>,
    rank: usize,
) -> Result<()> {
    let epoch = window.lock(rank)?;
    epoch.put(&[7], (rank, 0))?;
    epoch.end()
}

/// Rank 2 dies with the lock of rank 0's part, in a window that peers map and in one that they do not.
fn death(world: &Communicator) {
    fn outlive<B: BufferMut<Element = u64> + Send>(world: &Communicator, mut window: Window<B>) {
        let signalled = window.signalled(1).wait().map_err(|failed| failed.error);
        assert_eq!(kind(signalled), Some(ErrorKind::PeerFailed));
        if world.rank() == 0 {
            put_alone(&mut window, 1).unwrap();
            let refusal =
                std::iter::repeat_with(|| kind(put_alone(&mut window, 2))).flatten().next();
            assert_eq!(refusal, Some(ErrorKind::PeerFailed));
            world.send(&0_u8, 1, 0).unwrap();
        } else {
            world.recv(&mut 0_u8, 0, 0).unwrap();
            assert_eq!(window.local().unwrap().as_slice().unwrap(), [7]);
            let refusal = kind(put_alone(&mut window, 0));
            assert!(
                matches!(refusal, Some(ErrorKind::PeerFailed | ErrorKind::Revoked)),
                "{refusal:?}"
            );
        }
        world.agree(0).unwrap();
        assert!(window.free().is_err());
    }
    let mut mapped = world.window(SharedBuffer::<u64>::new(1).unwrap()).unwrap();
    let mut served = world.window(vec![0_u64]).unwrap();
    if world.rank() == 2 {
        let epochs = [mapped.lock(0).unwrap(), served.lock(0).unwrap()];
        epochs.iter().for_each(|epoch| epoch.flush().unwrap());
        (0..2).for_each(|rank| _ = world.recv(&mut 0_u8, rank, 1).unwrap());
        // SAFETY: it takes only a number.
        unsafe { libc::raise(libc::SIGKILL) };
    }
    world.send(&0_u8, 2, 1).unwrap();
    outlive(world, mapped);
    outlive(world, served);
    println!("survived");
}

/// Rank 0 keeps its own lock, while each of the others waits for something that will not come.
fn revocation(world: &Communicator) {
    fn test<B: BufferMut<Element = u64> + Send + 'static>(world: &Communicator, zero: B) {
        let ranks = world.duplicate().unwrap();
        let mut window = ranks.window(zero).unwrap();
        if world.rank() == 0 {
            let local = window.local().unwrap();
            world.barrier().unwrap();
            std::thread::sleep(Duration::from_millis(30));
            ranks.revoke();
            world.barrier().unwrap();
            return assert_eq!(local.as_slice().unwrap(), [0]);
        }
        world.barrier().unwrap();
        let outcome = match world.rank() {
            1 => put_alone(&mut window, 0),
            2 => window.signalled(1).wait().map(drop).map_err(|failed| failed.error),
            3 => window.fence(|_| Ok(())),
            _ => window.lock_shared(1).and_then(|epoch| {
                loop {
                    epoch.load((1, 0))?;
                    epoch.flush()?;
                }
            }),
        };
        assert_eq!(kind(outcome), Some(ErrorKind::Revoked));
        assert_eq!(kind(window.free()), Some(ErrorKind::Revoked));
        world.barrier().unwrap();
    }
    test(world, SharedBuffer::<u64>::new(1).unwrap());
    test(world, vec![0_u64]);
}
