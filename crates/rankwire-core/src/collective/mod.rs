//! Schedules of collective operations.

/// The rounds of a dissemination barrier: in each, send to the first rank and receive from the
/// second.
pub fn barrier_rounds(rank: usize, size: usize) -> impl Iterator<Item = (usize, usize)> {
    std::iter::successors(Some(1), |distance| Some(distance * 2))
        .take_while(move |&distance| distance < size)
        .map(move |distance| ((rank + distance) % size, (rank + size - distance) % size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_hears_from_every_other() {
        for size in 1..=64 {
            let mut heard: Vec<u64> = (0..size).map(|rank| 1 << rank).collect();
            for round in 0..barrier_rounds(0, size).count() {
                let before = heard.clone();
                for (rank, heard) in heard.iter_mut().enumerate() {
                    let (_, from) = barrier_rounds(rank, size).nth(round).unwrap();
                    assert_eq!(barrier_rounds(from, size).nth(round).unwrap().0, rank);
                    *heard |= before[from];
                }
            }
            assert!(heard.iter().all(|heard| heard.count_ones() as usize == size));
        }
    }
}
