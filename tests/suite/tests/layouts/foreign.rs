//! The types of `ndarray` and `serde`.

use std::collections::BTreeMap;

use ndarray::{Array2, Array3, s};
use rankwire::{Communicator, ErrorKind};

pub fn arrays(world: &Communicator) {
    let cube = Array3::from_shape_fn((40, 50, 60), |(a, b, c)| (a * 10_000 + b * 100 + c) as u32);
    let plane = cube.slice(s![..;-1, 3, 1..;2]);
    if world.rank() == 0 {
        world.send(&plane.t(), 1, 0).unwrap();
        world.isend(cube.clone().reversed_axes(), 1, 1).wait().unwrap();
        world.send(&cube.slice(s![0..0, .., ..]), 1, 2).unwrap();
        return;
    }
    let mut sheet = Array2::<u32>::zeros((60, 41));
    world.recv(&mut sheet.slice_mut(s![..;2, 1..]), 0, 0).unwrap();
    let mut due = Array2::zeros((60, 41));
    due.slice_mut(s![..;2, 1..]).assign(&plane.t());
    assert_eq!(sheet, due);
    assert_eq!(world.irecv(Array3::<u32>::zeros((60, 50, 40)), 0, 1).wait().unwrap().0, cube.t());
    assert_eq!(world.recv(&mut sheet, 0, 2).unwrap().bytes(), 0);
}

pub fn values(world: &Communicator) {
    let value = BTreeMap::from([("é".to_owned(), vec![Some(1.5_f64), None])]);
    if world.rank() == 0 {
        world.send_value(&value, 1, 0).unwrap();
        world.send_value(&value, 1, 0).unwrap();
        world.send(&7_u64, 1, 0).unwrap();
        return;
    }
    assert_eq!(world.recv_value::<BTreeMap<String, Vec<Option<f64>>>>(0, 0).unwrap().0, value);
    for _ in 0..2 {
        let error = world.recv_value::<u64>(0, 0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(error.to_string().contains("not a u64"), "{error}");
    }
}
