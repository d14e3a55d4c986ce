//! Which host each rank is on, in the short form of PMI-1's `PMI_process_mapping`.

use std::fmt;

pub(crate) const KEY: &str = "PMI_process_mapping";

/// MPICH reads the value into a buffer of 1024 bytes. Without one it compares host names.
pub(crate) const LENGTH_LIMIT: usize = 1000;

/// No job has more ranks, so no honest mapping has more blocks.
const MOST_BLOCKS: usize = 1 << 22;

/// Hosts in a row, with as many ranks on each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Block {
    first_rank: usize,
    first_host: usize,
    hosts: usize,
    ranks_each: usize,
}

/// Blocks of ranks, which start again from the first if the job has more ranks than they do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    blocks: Vec<Block>,
    /// The ranks in all blocks.
    period: usize,
}

impl Default for Mapping {
    /// All ranks on one host.
    fn default() -> Mapping {
        Mapping::spelled_out(&[0])
    }
}

impl Mapping {
    /// From each rank's host.
    pub fn of(hosts: &[usize]) -> Mapping {
        let whole = Mapping::spelled_out(hosts);
        if whole.blocks.len() == 1 {
            return whole;
        }
        Mapping::spelled_out(&hosts[..shortest_period(hosts)])
    }

    fn spelled_out(hosts: &[usize]) -> Mapping {
        let (mut blocks, mut first_rank) = (Vec::<Block>::new(), 0);
        for run in hosts.chunk_by(|a, b| a == b) {
            let (first_host, ranks_each) = (run[0], run.len());
            match blocks.last_mut() {
                Some(last)
                    if last.first_host + last.hosts == first_host
                        && last.ranks_each == ranks_each =>
                {
                    last.hosts += 1;
                }
                _ => blocks.push(Block { first_rank, first_host, hosts: 1, ranks_each }),
            }
            first_rank += ranks_each;
        }
        Mapping { blocks, period: first_rank }
    }

    /// Reads text such as `(vector,(0,2,4),(2,1,1))`, and Hydra's `(vector,[(0,2,1),5]x4,0)`, in
    /// which a lone number is one rank's host and brackets hold what is repeated.
    pub fn parse(text: &str) -> Option<Mapping> {
        let number = |text: &str| Some(text.parse::<u32>().ok()? as usize);
        let mut rest = text.strip_prefix("(vector,")?.strip_suffix(')')?;
        let (mut triples, mut repeat_starts) = (Vec::new(), Vec::new());
        while !rest.is_empty() {
            let word_end = |text: &str| text.find([',', ']']).unwrap_or(text.len());
            if let Some(inside) = rest.strip_prefix('[') {
                repeat_starts.push(triples.len());
                rest = inside;
            } else if let Some(after) = rest.strip_prefix("]x") {
                let times;
                (times, rest) = after.split_at(word_end(after));
                let (repeated, times) = (triples.split_off(repeat_starts.pop()?), number(times)?);
                (triples.len() + repeated.len().checked_mul(times)? <= MOST_BLOCKS).then_some(())?;
                triples.extend(repeated.repeat(times));
            } else if let Some(inside) = rest.strip_prefix('(') {
                let numbers;
                (numbers, rest) = inside.split_once(')')?;
                let numbers: Vec<_> = numbers.split(',').map(number).collect::<Option<_>>()?;
                triples.push(<[usize; 3]>::try_from(numbers).ok()?);
            } else {
                let host;
                (host, rest) = rest.split_at(word_end(rest));
                triples.push([number(host)?, 1, 1]);
            }
            rest = rest.strip_prefix(',').unwrap_or(rest);
        }
        let (mut blocks, mut first_rank) = (Vec::new(), 0_usize);
        for [first_host, hosts, ranks_each] in triples {
            blocks.push(Block { first_rank, first_host, hosts, ranks_each });
            let ranks = hosts.checked_mul(ranks_each).filter(|&ranks| ranks > 0)?;
            first_rank = first_rank.checked_add(ranks)?;
        }
        (first_rank > 0 && repeat_starts.is_empty())
            .then_some(Mapping { blocks, period: first_rank })
    }

    pub fn host_of(&self, rank: usize) -> usize {
        let rank = rank % self.period;
        let block = self.blocks[self.blocks.partition_point(|block| block.first_rank <= rank) - 1];
        block.first_host + (rank - block.first_rank) / block.ranks_each
    }

    /// The ranks on the host of `rank`, in a job of `size`.
    pub fn neighbours(&self, rank: usize, size: usize) -> Vec<usize> {
        let host = self.host_of(rank);
        let on_host = |block: &Block| {
            let place = host.checked_sub(block.first_host).filter(|&place| place < block.hosts)?;
            let first = block.first_rank + place * block.ranks_each;
            Some(first..size.min(first + block.ranks_each))
        };
        let in_period: Vec<_> = self.blocks.iter().filter_map(on_host).flatten().collect();
        let periods = (0..size).step_by(self.period);
        let ranks = periods.flat_map(|start| in_period.iter().map(move |rank| start + rank));
        ranks.take_while(|&rank| rank < size).collect()
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("(vector")?;
        for Block { first_host, hosts, ranks_each, .. } in &self.blocks {
            write!(formatter, ",({first_host},{hosts},{ranks_each})")?;
        }
        formatter.write_str(")")
    }
}

/// The length of the shortest start of `items` that gives all of them when it is repeated, by the
/// prefix function of Knuth, Morris and Pratt.
fn shortest_period(items: &[usize]) -> usize {
    let mut borders = vec![0; items.len()];
    for index in 1..items.len() {
        let mut border = borders[index - 1];
        while border > 0 && items[index] != items[border] {
            border = borders[border - 1];
        }
        borders[index] = border + usize::from(items[index] == items[border]);
    }
    items.len() - borders.last().unwrap_or(&0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn like_hosts_share_a_block_and_a_repeated_pattern_is_given_once() {
        let text = |hosts: &[usize]| Mapping::of(hosts).to_string();
        assert_eq!(text(&[0, 0, 0]), "(vector,(0,1,3))");
        assert_eq!(text(&[0, 0, 1, 1, 2, 1]), "(vector,(0,2,2),(2,1,1),(1,1,1))");
        assert_eq!(text(&[0, 1].repeat(500)), "(vector,(0,2,1))");
    }

    #[test]
    fn any_placement_is_read_back_as_it_was() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let pattern: Vec<_> = (0..random.usize(1..9)).map(|_| random.usize(..4)).collect();
            let size = random.usize(1..30);
            let hosts: Vec<_> = pattern.into_iter().cycle().take(size).collect();
            let mapping = Mapping::parse(&Mapping::of(&hosts).to_string()).unwrap();
            for (rank, &host) in hosts.iter().enumerate() {
                let near: Vec<_> = (0..size).filter(|&peer| hosts[peer] == host).collect();
                assert_eq!(mapping.host_of(rank), host, "seed {seed}");
                assert_eq!(mapping.neighbours(rank, size), near, "seed {seed}");
            }
        }
    }

    #[test]
    fn hydras_repeats_and_lone_hosts_are_read() {
        let mapping = Mapping::parse("(vector,[(0,1,2),1,(2,1,3)]x2,(0,1,2),1)").unwrap();
        let hosts: String = (0..15).map(|rank| mapping.host_of(rank).to_string()).collect();
        assert_eq!(hosts, "001222001222001");
        for text in ["(vector,[[0]x99999]x99999)", "(vector,[0)", "(vector,0]x2)", "(vector,[0]x0)"]
        {
            assert_eq!(Mapping::parse(text), None, "{text}");
        }
    }

    #[test]
    fn a_mapping_without_ranks_is_not_read() {
        for text in ["", "(vector)", "(vector,(0,0,4))", "(vector,(0,1))", "(vector,(0,1,-1))"] {
            assert_eq!(Mapping::parse(text), None, "{text}");
        }
    }
}
