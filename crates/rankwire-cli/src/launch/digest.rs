//! Keeps the cause of a failure in sight among the errors that follow from it. No I/O.
//!
//! When one rank fails, every other may report that. The library's own such lines are withheld
//! after the first few. What programs print always passes, so the failed rank's last lines are kept
//! to be shown again at the end.

/// How the library words an error whose cause is at another rank.
const POINTERS: [&str; 2] = ["its own output says why", "its own error says why"];

/// How many of those errors pass.
const SHOWN: usize = 3;

/// The most of a rank's last output that is shown again.
const TAIL_BYTES: usize = 1024;
const TAIL_LINES: usize = 6;

/// Output is out of sight once this many bytes have followed it: about ten errors.
const BURYING_BYTES: usize = 1000;

#[derive(Clone, Default)]
struct Tail {
    bytes: Vec<u8>,
    /// How much all sources had written by its end.
    end: usize,
}

/// Watches the job's stderr.
pub struct Digest {
    ranks: usize,
    /// By source.
    tails: Vec<Tail>,
    total: usize,
    is_mid_line: bool,
    shown: usize,
    withheld: Vec<Vec<u8>>,
}

impl Digest {
    pub fn new(ranks: usize) -> Digest {
        let (tails, withheld) = (vec![Tail::default(); ranks], Vec::new());
        Digest { ranks, tails, total: 0, is_mid_line: false, shown: 0, withheld }
    }

    /// Takes what one read of `source` gave.
    pub fn note(&mut self, source: usize, bytes: &[u8]) {
        self.total += bytes.len();
        let Some(tail) = self.tails.get_mut(source) else { return };
        tail.bytes.extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        tail.bytes.drain(..tail.bytes.len().saturating_sub(TAIL_BYTES));
        tail.end = self.total;
    }

    /// The next merged output, without the lines that are withheld.
    pub fn sift(&mut self, merged: &[u8]) -> Vec<u8> {
        let mut passed = Vec::with_capacity(merged.len());
        for line in merged.split_inclusive(|&byte| byte == b'\n') {
            let is_secondary = !self.is_mid_line && is_secondary_error(line);
            self.is_mid_line = !line.ends_with(b"\n");
            // A rank ends with such an error, so any beyond one for each rank are quotations.
            if is_secondary && self.shown == SHOWN && self.withheld.len() < self.ranks {
                self.withheld.push(line.to_vec());
            } else {
                self.shown = SHOWN.min(self.shown + usize::from(is_secondary));
                passed.extend_from_slice(line);
            }
        }
        passed
    }

    pub fn withheld(&self) -> &[Vec<u8>] {
        &self.withheld
    }

    /// The last lines of `source`, if much of other ranks' output has followed them.
    pub fn buried(&self, source: usize) -> Option<Vec<String>> {
        let tail = self.tails.get(source)?;
        let withheld: usize = self.withheld.iter().map(Vec::len).sum();
        let text = String::from_utf8_lossy(&tail.bytes);
        let lines = text.lines().rev().filter(|line| !line.trim().is_empty()).take(TAIL_LINES);
        let mut lines: Vec<_> = lines.map(str::to_owned).collect();
        lines.reverse();
        (!lines.is_empty() && self.total - tail.end >= withheld + BURYING_BYTES).then_some(lines)
    }
}

/// Whether the library printed this whole line, about another rank's failure.
fn is_secondary_error(line: &[u8]) -> bool {
    let label = line.strip_prefix(b"[").and_then(|rest| rest.iter().position(|&byte| byte == b' '));
    let line = &line[label.map_or(0, |space| space + 2)..];
    let points_elsewhere = |text: &str| POINTERS.iter().any(|words| text.contains(words));
    line.starts_with(b"rankwire: ")
        && line.ends_with(b"\n")
        && str::from_utf8(line).is_ok_and(points_elsewhere)
}
