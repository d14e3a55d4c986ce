//! The ranks that a job has gone on without, and what that makes of its exit code. No I/O.

use std::collections::BTreeMap;

use super::verdict::Verdict;
use rankwire_pmi::hang::name_ranks;

/// So many losses are told as they happen. The last line names all.
const MOST_TOLD: usize = 10;

/// The record of a job under `--keep-going`.
#[derive(Default)]
pub struct Casualties {
    /// What each loss would have meant for another job, oldest first.
    losses: Vec<Verdict>,
    /// For each dead rank, the index of its loss.
    dead: BTreeMap<usize, usize>,
    /// The first rank to fail after it had finalized, which is how a program reports its result.
    result: Option<Verdict>,
    has_finisher: bool,
}

impl Casualties {
    /// Records that `ranks` died, and returns the line to print now, if any.
    pub fn add(&mut self, ranks: &[usize], verdict: Verdict) -> Option<String> {
        let (index, before) = (self.losses.len(), self.dead.len());
        ranks.iter().for_each(|&rank| _ = self.dead.entry(rank).or_insert(index));
        if self.dead.len() == before {
            return None;
        }
        let line = verdict.message.as_ref().map(|what| format!("{what}; the job goes on"));
        self.losses.push(verdict);
        line.filter(|_| index < MOST_TOLD)
    }

    /// Records the end of a rank that had finalized: nothing if it exited with 0.
    pub fn add_finisher(&mut self, failure: Option<Verdict>) {
        self.has_finisher = true;
        self.result = self.result.take().or(failure);
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.dead.contains_key(&rank)
    }

    pub fn is_empty(&self) -> bool {
        self.dead.is_empty()
    }

    /// The verdict on a job that cannot get through start-up without `rank`, if that has died.
    pub fn verdict_in_start_up(&self, rank: usize) -> Option<Verdict> {
        let Verdict { code, message } = &self.losses[*self.dead.get(&rank)?];
        let message = message.as_ref().map(|what| format!("start-up needs every rank, but {what}"));
        Some(Verdict { code: *code, message })
    }

    /// The verdict once all ranks have ended. Losses are forgiven only if a rank has finalized,
    /// since nobody else can have made up for them.
    pub fn verdict(self) -> Verdict {
        let dead = name_ranks(&Vec::from_iter(self.dead.into_keys()));
        match (self.result, self.losses.into_iter().next()) {
            (Some(result), _) => result,
            (None, None) => Verdict::default(),
            (None, Some(_)) if self.has_finisher => {
                Verdict { code: 0, message: Some(format!("the job finished without {dead}")) }
            }
            (None, Some(Verdict { code, message })) => {
                let summary =
                    |first| format!("{dead} failed and no rank finalized; first, {first}");
                Verdict { code, message: message.map(summary) }
            }
        }
    }
}
