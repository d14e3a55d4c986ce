//! Spells which node each rank is on, as MPICH reads it from `PMI_process_mapping`.

/// MPICH reads the value into a buffer of 1024 bytes.
const LENGTH_LIMIT: usize = 1000;

/// Blocks of (first node, nodes, ranks on each). `None` if it is too long: MPICH then compares
/// host names instead.
pub(crate) fn describe(nodes: &[usize]) -> Option<String> {
    let mut blocks: Vec<[usize; 3]> = Vec::new();
    for run in nodes.chunk_by(|a, b| a == b) {
        match blocks.last_mut() {
            Some([first, count, each]) if *first + *count == run[0] && *each == run.len() => {
                *count += 1;
            }
            _ => blocks.push([run[0], 1, run.len()]),
        }
    }
    let spell = |[first, count, each]: [usize; 3]| format!(",({first},{count},{each})");
    let text = format!("(vector{})", blocks.into_iter().map(spell).collect::<String>());
    (text.len() <= LENGTH_LIMIT).then_some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn like_nodes_share_a_block() {
        assert_eq!(describe(&[0, 0, 0]).unwrap(), "(vector,(0,1,3))");
        assert_eq!(describe(&[0, 0, 1, 1, 2, 0]).unwrap(), "(vector,(0,2,2),(2,1,1),(0,1,1))");
        assert_eq!(describe(&[0, 1].repeat(500)), None);
    }
}
