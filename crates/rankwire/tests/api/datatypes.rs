//! `bool`, and types with padding, whatever bytes a peer sends.

use std::fmt::Debug;

use rankwire::collective::{InPlace, Op};
use rankwire::{Datatype, ErrorKind, Result};

use crate::on;

#[derive(Clone, Copy, Debug, PartialEq, Datatype)]
#[repr(i16)]
enum Charge {
    Negative = -1,
    Neutral,
    Double = 300,
}

#[derive(Clone, Debug, PartialEq, Datatype)]
#[repr(C)]
struct Padded {
    flag: bool,
    count: u32,
    charge: Charge,
}

#[derive(Debug, PartialEq, Datatype)]
struct Nested<T, const N: usize>(char, [[bool; 2]; N], [Padded; 2], T, [f32; 3]);

#[derive(Clone, Copy, Debug, PartialEq, Datatype)]
#[repr(C, packed)]
struct Packed(bool, u64);

#[derive(Debug, PartialEq, Datatype)]
struct Reordered(u8, u32, u8);

const PADDED: Padded = Padded { flag: true, count: 0x0504_0302, charge: Charge::Negative };

/// The message of some elements, which must also come back as they were.
fn message_of<T: Datatype + Debug + PartialEq>(elements: &[T]) -> Vec<u8> {
    let round_trip = |world: rankwire::Communicator, elements: &[T]| -> Result<Vec<u8>> {
        world.send_vec(elements, 0, 0)?;
        world.isend_vec(elements, 0, 0).wait()?;
        let (back, status) = world.recv_vec::<T>(0, 0)?;
        assert_eq!((&back[..], status.count::<T>()), (elements, Some(elements.len())));
        assert_eq!(world.broadcast_vec(elements, 0)?, elements);
        Ok(world.recv_vec(0, 0)?.0)
    };
    round_trip(rankwire::init().unwrap(), elements).unwrap()
}

#[test]
fn a_derived_type_arrives_as_it_was_and_its_padding_as_zeros() {
    assert_eq!(message_of(&[PADDED]), [1, 0, 0, 0, 2, 3, 4, 5, 255, 255, 0, 0]);
    assert_eq!(message_of(&[Reordered(1, 2, 3)]), [1, 2, 0, 0, 0, 3, 0, 0]);
    assert_eq!(message_of(&[Packed(true, 2)]), [1, 2, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(message_of(&[Charge::Neutral, Charge::Double]), [0, 0, 44, 1]);
    assert_eq!(message_of(&[true, false]), [1, 0]);
    assert_eq!(message_of::<Padded>(&[]), [0_u8; 0]);
    let other = Padded { flag: false, count: 9, charge: Charge::Double };
    message_of(&[Nested('é', [[true, false], [false, true]], [PADDED, other], 7_u64, [0.5; 3])]);
}

#[test]
fn bytes_that_are_no_value_of_the_type_are_an_error() {
    on(1, |world| {
        let valid = message_of(&[PADDED, PADDED]);
        for (at, is_padding) in [(12, false), (13, true), (20, false), (22, true)] {
            let mut bytes = valid.clone();
            bytes[at] = 2;
            world.send(&bytes, 0, 0)?;
            match world.recv_vec::<Padded>(0, 0) {
                Ok((elements, _)) => assert!(is_padding && elements == [PADDED, PADDED]),
                Err(error) => {
                    assert!(!is_padding && error.kind() == ErrorKind::Mismatch);
                    assert!(error.to_string().contains("element 1 is not a valid"), "{error}");
                }
            }
        }
        world.send(&[1_u8, 2], 0, 0)?;
        assert_eq!(world.recv_vec::<bool>(0, 0).unwrap_err().kind(), ErrorKind::Mismatch);
        Ok(())
    });
}

#[test]
fn a_bool_holds_0_or_1_whatever_byte_arrives() {
    on(2, |world| {
        if world.rank() == 0 {
            (0..6).try_for_each(|_| world.send(&0xf2_u8, 1, 0).map(drop))?;
            world.broadcast(&mut 0xf2_u8, 0)?;
            world.broadcast(&mut 0xf2_u8, 0)?;
            world.allreduce(InPlace, &mut 0xf2_u8, Op::Max)?;
            return world.recv(&mut 0_u8, 1, 1).map(drop);
        }
        let mut flags = [false; 9];
        world.recv(&mut flags[0], 0, 0)?;
        world.sendrecv(&true, 0, 1, &mut flags[1], 0, 0)?;
        world.matched_probe(0, 0)?.recv(&mut flags[2])?;
        flags[3] = world.irecv(false, 0, 0).wait()?.0;
        flags[4] = *world.irecv(Box::new(false), 0, 0).wait()?.0;
        flags[5] = world.matched_probe(0, 0)?.irecv(false).wait()?.0;
        world.broadcast(&mut flags[6], 0)?;
        flags[7] = world.ibroadcast(false, 0).wait()?.0;
        flags[8] = world.iallreduce(false, false, Op::Max).wait()?.0.1;
        assert_eq!(bytemuck::cast::<_, [u8; 9]>(flags), [1; 9]);

        let refusal = world.scope(|scope| _ = scope.irecv(&mut flags[0], 0, 0)).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unsupported, "{refusal}");
        Ok(())
    });
}

#[test]
fn logical_reductions_take_bools() {
    on(3, |world| {
        let (is_last, mut all, mut any, mut count) = (world.rank() == 2, true, false, 0_u8);
        world.allreduce(is_last, &mut all, Op::LogicalAnd)?;
        world.allreduce(is_last, &mut any, Op::LogicalOr)?;
        world.allreduce(!is_last, &mut count, Op::Sum)?;
        assert_eq!((all, any, count), (false, true, 2));
        Ok(())
    });
}

/// None of these names its element type, or knows more of it than that it is plain data.
#[test]
fn element_types_are_still_inferred_and_plain_data_is_still_enough() {
    fn receive<T: bytemuck::Pod>(world: &rankwire::Communicator) -> Result<Vec<T>> {
        Ok(world.recv_vec::<T>(0, 0)?.0)
    }
    on(1, |world| {
        let mut all = vec![Default::default(); 1];
        world.allgather([7_u16], &mut all)?;
        world.send(&all, 0, 0)?;
        assert_eq!(receive::<[u8; 2]>(&world)?, [7_u16.to_ne_bytes()]);
        Ok(())
    });
}
