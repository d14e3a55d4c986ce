//! Passing a limit of `docs/limits.md` is an error that names it, and harms nothing else.

use rankwire::{Error, ErrorKind, local};

fn assert_is_limit(error: Error, words: &str) {
    assert_eq!(error.kind(), ErrorKind::Limit, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn too_many_local_ranks_are_refused() {
    let error = local(1025, drop).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(error.to_string().contains("1 to 1024 ranks"), "{error}");
}

#[test]
fn one_receive_too_many_is_refused_and_the_others_go_on() {
    local(1, |world| {
        let mut pending: Vec<_> = (0..1 << 22).map(|_| world.irecv(0_u8, 0, 0)).collect();
        assert_is_limit(world.irecv(0_u8, 0, 0).wait().unwrap_err().error, "4194304 pending");
        world.send(&7_u8, 0, 0).unwrap();
        assert_eq!(pending.remove(0).wait().unwrap().0, 7);
    })
    .unwrap();
}

#[test]
fn one_collective_too_many_is_refused_and_the_others_go_on() {
    local(2, |world| {
        if world.rank() == 1 {
            world.recv(&mut 0_u8, 0, 0).unwrap();
            (0..1 << 16).for_each(|_| world.barrier().unwrap());
            return assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::Mismatch);
        }
        let pending: Vec<_> = (0..1 << 16).map(|_| world.ibarrier()).collect();
        let refused = world.ibarrier();
        world.send(&0_u8, 1, 0).unwrap();
        assert_is_limit(refused.wait().unwrap_err().error, "65536 collectives");
        pending.into_iter().for_each(|barrier| _ = barrier.wait().unwrap());
    })
    .unwrap();
}
