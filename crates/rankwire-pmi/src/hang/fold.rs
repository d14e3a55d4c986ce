//! Folds what is said of like ranks into one line.

use std::collections::HashMap;

/// With fewer ranks than this, naming each one's peer is clearer than a rule.
const LEAST_FOR_A_RULE: usize = 3;

const MOST_RANGES: usize = 12;

/// What is said of a rank: the verb, `before`, the peer if there is one, and `after`.
#[derive(Debug, PartialEq, Eq)]
pub struct Fact {
    /// For one rank and for several.
    pub verb: [&'static str; 2],
    pub before: String,
    pub peer: Option<u32>,
    pub after: String,
}

impl Fact {
    pub fn plain(verb: [&'static str; 2], text: &str) -> Fact {
        Fact { verb, before: text.into(), peer: None, after: String::new() }
    }
}

/// One line for each group of ranks with the same fact, given in order of rank. A peer is named by
/// its number, or by where it lies in the ring of `size` ranks if more ranks share that.
pub fn fold(facts: Vec<(usize, Fact)>, size: usize) -> Vec<String> {
    let wordings = |(rank, fact): &(usize, Fact)| {
        let with = |peer: &str| (fact.verb, format!("{}{peer}{}", fact.before, fact.after));
        let Some(peer) = fact.peer.map(|peer| peer as usize) else { return [with(""), with("")] };
        let by_number = format!("rank {peer}");
        let by_rule = match (peer + size - rank) % size {
            _ if peer >= size => by_number.clone(),
            0 => "the same rank".into(),
            1 => "the next rank".into(),
            ahead if ahead == size - 1 => "the previous rank".into(),
            ahead if ahead <= size / 2 => format!("the rank {ahead} ahead"),
            ahead => format!("the rank {} behind", size - ahead),
        };
        [with(&by_number), with(&by_rule)]
    };
    let wordings: Vec<_> = facts.iter().map(wordings).collect();
    let mut counts = HashMap::<_, usize>::new();
    wordings.iter().flatten().for_each(|wording| *counts.entry(wording).or_default() += 1);

    let (mut groups, mut index_of) = (Vec::<(_, Vec<usize>)>::new(), HashMap::new());
    for ((rank, _), [by_number, by_rule]) in facts.iter().zip(&wordings) {
        let is_rule = counts[by_rule] > counts[by_number] && counts[by_rule] >= LEAST_FOR_A_RULE;
        let wording = if is_rule { by_rule } else { by_number };
        let index = *index_of.entry(wording).or_insert(groups.len());
        if index == groups.len() {
            groups.push((wording, Vec::new()));
        }
        groups[index].1.push(*rank);
    }
    let line = |((verb, text), ranks): (&([&str; 2], String), Vec<usize>)| {
        format!("{} {} {text}", name_ranks(&ranks), verb[usize::from(ranks.len() > 1)])
    };
    groups.into_iter().map(line).collect()
}

/// Such as "rank 3" or "ranks 0-2, 5", for ranks in order.
pub fn name_ranks(ranks: &[usize]) -> String {
    let runs: Vec<_> = ranks.chunk_by(|a, b| a + 1 == *b).collect();
    let spell = |run: &&[usize]| match **run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let (shown, hidden) = runs.split_at(runs.len().min(MOST_RANGES));
    let mut text = shown.iter().map(spell).collect::<Vec<_>>().join(", ");
    if !hidden.is_empty() {
        text += &format!(" and {} more", hidden.concat().len());
    }
    format!("{} {text}", if ranks.len() == 1 { "rank" } else { "ranks" })
}
