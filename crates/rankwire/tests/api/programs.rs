//! Three small programs, written as a user would.

use rankwire::collective::{InPlace, Op};
use rankwire::{Datatype, Source};
use serde::{Deserialize, Serialize};

use crate::{in_tasks, on};

#[test]
fn a_sample_sort_orders_the_keys_across_ranks() {
    let keys_of = |rank: usize| {
        let mut random = fastrand::Rng::with_seed(rank as u64);
        Vec::from_iter((0..5000 + 1000 * rank).map(|_| random.u32(..)))
    };
    on(4, |world| {
        let mut keys = keys_of(world.rank());
        keys.sort();
        let own_samples: Vec<u32> = keys.iter().copied().step_by(100).collect();
        let mut samples = world.allgather_vec(&own_samples)?.concat();
        samples.sort();

        let (mut parts, mut rest) = (Vec::new(), &keys[..]);
        for rank in 1..world.size() {
            let splitter = samples[rank * samples.len() / world.size()];
            let (part, later) = rest.split_at(rest.partition_point(|&key| key < splitter));
            parts.push(part);
            rest = later;
        }
        parts.push(rest);
        let mut share = world.alltoall_vec(&parts)?.concat();
        share.sort();

        let mut expected: Vec<u32> = (0..4).flat_map(keys_of).collect();
        expected.sort();
        assert_eq!(world.allgather_vec(&share)?.concat(), expected);
        assert!((5000..8000).contains(&share.len()), "{} keys", share.len());
        Ok(())
    });
}

#[derive(Clone, Datatype)]
struct Particle {
    id: u32,
    position: f64,
    is_moving: bool,
}

#[test]
fn particles_move_between_ranks_until_all_have_come_to_rest() {
    on(3, |world| {
        let new = |id| Particle { id, position: 0.5, is_moving: true };
        let mut particles: Vec<_> = (0..30).filter(|_| world.rank() == 0).map(new).collect();
        let mut any_moves = true;
        while any_moves {
            let mut outgoing = vec![Vec::new(); world.size()];
            for mut particle in particles {
                particle.is_moving = particle.position < f64::from(particle.id);
                particle.position += f64::from(particle.is_moving);
                outgoing[particle.position as usize % world.size()].push(particle);
            }
            particles = world.alltoall_vec(&outgoing)?.concat();
            any_moves = particles.iter().any(|particle| particle.is_moving);
            world.allreduce(InPlace, &mut any_moves, Op::LogicalOr)?;
        }
        let mut ids: Vec<_> = particles.iter().map(|particle| particle.id).collect();
        ids.sort();
        assert_eq!(ids, Vec::from_iter((world.rank() as u32..30).step_by(3)));
        Ok(())
    });
}

#[derive(Serialize, Deserialize)]
struct Count {
    word: String,
    letters: usize,
}

#[test]
fn a_task_farm_hands_each_job_to_a_worker_that_is_free() {
    const JOB: u32 = 0;
    const RESULT: u32 = 1;
    let text = "a farm gives its next job to whichever worker has just returned a result";
    in_tasks(4, async |world| {
        if world.rank() > 0 {
            while let (Some(word), _) = world.recv_value_async::<Option<String>>(0, JOB).await? {
                world.isend_value(&Count { letters: word.len(), word }, 0, RESULT).await?;
            }
            return Ok(());
        }
        let (mut jobs, mut counts) = (text.split(' '), Vec::new());
        for worker in 1..world.size() {
            world.isend_value(&jobs.next(), worker, JOB).await?;
        }
        let mut results = world.incoming_values::<Count>(Source::Any, RESULT);
        while let Some(result) = results.next().await {
            let (count, status) = result?;
            counts.push((count.word, count.letters));
            world.isend_value(&jobs.next(), status.peer(), JOB).await?;
        }
        let mut expected: Vec<_> = text.split(' ').map(|it| (it.to_owned(), it.len())).collect();
        expected.sort();
        counts.sort();
        assert_eq!(counts, expected);
        Ok(())
    });
}
