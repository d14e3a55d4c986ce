//! Merges the ranks' byte streams so that no line holds bytes of two ranks. No I/O and no clock.
//!
//! Whole lines pass at once. An unfinished line is shown when it has waited a moment, or is too long
//! to hold; it is then *open*, and other ranks' output waits for its end. If that takes too long, a
//! newline is put in, since the line's owner may itself be waiting for those ranks.

use std::time::Duration;

/// A source is not read while this much of its output is waiting.
const BACKLOG_LIMIT: usize = 64 * 1024;

/// How long an unfinished line is held back in the hope of its end.
const HOLD: Duration = Duration::from_millis(50);

/// How long a progress bar, or a line that was broken before, may keep others waiting.
const BRIEF_PATIENCE: Duration = Duration::from_millis(100);

/// C's stdio flushes to a pipe in blocks of this size, wherever in a line they end.
const STDIO_BLOCK: usize = 4096;

#[derive(Default)]
struct Source {
    label: Vec<u8>,
    backlog: Vec<u8>,
    /// How much of the backlog is whole lines.
    whole: usize,
    /// When the unfinished line at the backlog's end began to wait.
    unfinished_since: Duration,
    /// The last read was whole stdio blocks, so an unfinished line is no prompt.
    cut_by_stdio: bool,
    /// Its current line has had a newline put in.
    broken: bool,
    ended: bool,
}

impl Source {
    /// When its backlog should be shown.
    fn due(&self) -> Option<Duration> {
        if self.backlog.is_empty() {
            None
        } else if self.whole > 0 || self.ended || self.backlog.len() >= BACKLOG_LIMIT {
            Some(self.unfinished_since)
        } else {
            (!self.cut_by_stdio).then_some(self.unfinished_since + HOLD)
        }
    }

    fn emit_whole_lines(&mut self, out: &mut Vec<u8>) {
        if self.whole == 0 {
            return;
        }
        let already_written = usize::from(self.broken && self.backlog[0] == b'\n');
        let lines = &self.backlog[already_written..self.whole];
        if self.label.is_empty() {
            out.extend_from_slice(lines);
        } else {
            for line in lines.split_inclusive(|&byte| byte == b'\n') {
                out.extend_from_slice(&self.label);
                out.extend_from_slice(line);
            }
        }
        self.backlog.drain(..self.whole);
        (self.whole, self.broken) = (0, false);
    }
}

struct OpenLine {
    owner: usize,
    /// Since when others have waited while the line made little headway.
    contested_since: Option<Duration>,
    /// Bytes written since it last counted as making headway.
    written: usize,
    is_progress_bar: bool,
}

/// The merger for one destination.
pub struct Lines {
    sources: Vec<Source>,
    open: Option<OpenLine>,
    patience: Duration,
}

impl Lines {
    /// One source for each label. An open line may keep others waiting for `patience`.
    pub fn new(labels: impl IntoIterator<Item = String>, patience: Duration) -> Lines {
        let source = |label: String| Source { label: label.into_bytes(), ..Source::default() };
        Lines { sources: labels.into_iter().map(source).collect(), open: None, patience }
    }

    pub fn has_room(&self, source: usize) -> bool {
        self.sources[source].backlog.len() < BACKLOG_LIMIT
    }

    /// Whether the output so far lacks a final newline.
    pub fn is_mid_line(&self) -> bool {
        self.open.is_some()
    }

    /// Takes what one read of `source` gave.
    pub fn push(&mut self, source: usize, bytes: &[u8], now: Duration) {
        let source = &mut self.sources[source];
        if let Some(newline) = bytes.iter().rposition(|&byte| byte == b'\n') {
            source.whole = source.backlog.len() + newline + 1;
        }
        if source.whole >= source.backlog.len() {
            source.unfinished_since = now;
        }
        source.cut_by_stdio = bytes.len().is_multiple_of(STDIO_BLOCK);
        source.backlog.extend_from_slice(bytes);
    }

    pub fn end(&mut self, source: usize) {
        self.sources[source].ended = true;
    }

    /// Appends what may be written now, and says when to ask again if no more input comes.
    pub fn emit(&mut self, now: Duration, out: &mut Vec<u8>) -> Option<Duration> {
        loop {
            self.continue_open_line(out);
            if self.open.is_none() {
                self.sources.iter_mut().for_each(|source| source.emit_whole_lines(out));
            }
            let waiting = self.sources.iter().enumerate();
            let (due, next) = waiting.filter_map(|(i, source)| Some((source.due()?, i))).min()?;
            if due > now {
                return Some(due);
            }
            let Some(open) = &mut self.open else {
                out.extend_from_slice(&self.sources[next].label);
                let line = OpenLine {
                    owner: next,
                    contested_since: None,
                    written: 0,
                    is_progress_bar: false,
                };
                self.open = Some(line);
                continue;
            };
            let owner = &mut self.sources[open.owner];
            let brief = open.is_progress_bar || owner.broken;
            let patience = if brief { BRIEF_PATIENCE } else { self.patience };
            let deadline = *open.contested_since.get_or_insert(now) + patience;
            if now < deadline && !owner.ended {
                return Some(deadline);
            }
            out.push(b'\n');
            (owner.broken, self.open) = (true, None);
        }
    }

    fn continue_open_line(&mut self, out: &mut Vec<u8>) {
        let Some(open) = &mut self.open else { return };
        let owner = &mut self.sources[open.owner];
        if let Some(newline) = owner.backlog[..owner.whole].iter().position(|&byte| byte == b'\n') {
            out.extend(owner.backlog.drain(..=newline));
            owner.whole -= newline + 1;
            (owner.broken, self.open) = (false, None);
        } else if !owner.backlog.is_empty() {
            open.is_progress_bar =
                owner.backlog.len() < STDIO_BLOCK && owner.backlog.contains(&b'\r');
            open.written += owner.backlog.len();
            if open.written >= BACKLOG_LIMIT {
                (open.written, open.contested_since) = (0, None);
            }
            out.append(&mut owner.backlog);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays `(milliseconds, source, text)` to two labelled sources; empty text only passes time.
    fn play(script: &[(u64, usize, &str)]) -> String {
        let mut lines = Lines::new(["0:".into(), "1:".into()], Duration::from_secs(1));
        let mut out = Vec::new();
        for &(time, source, text) in script {
            let now = Duration::from_millis(time);
            if !text.is_empty() {
                lines.push(source, text.as_bytes(), now);
            }
            assert!(lines.emit(now, &mut out).is_none_or(|again| again > now));
        }
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_line_written_in_pieces_lets_whole_lines_pass() {
        assert_eq!(play(&[(0, 0, "a"), (1, 1, "b\nc\n"), (2, 0, "d\n")]), "1:b\n1:c\n0:ad\n");
    }

    #[test]
    fn a_prompt_shows_after_a_moment_and_others_wait_for_its_end() {
        let script = [(0, 0, "name? "), (50, 0, ""), (60, 1, "b\n"), (900, 0, "ok\nz\n")];
        assert_eq!(play(&script[..3]), "0:name? ");
        assert_eq!(play(&script), "0:name? ok\n0:z\n1:b\n");
    }

    #[test]
    fn a_stalled_line_is_broken_so_that_others_can_go_on() {
        let script = [(0, 0, "a"), (50, 0, ""), (60, 1, "b\n"), (1060, 0, ""), (1070, 0, "\nc\n")];
        assert_eq!(play(&script), "0:a\n1:b\n0:c\n");
    }

    #[test]
    fn a_progress_bar_gives_way_quickly() {
        let script = [(0, 0, "\r1%"), (50, 0, ""), (60, 1, "b\n"), (160, 0, "\r2%")];
        assert_eq!(play(&script), "0:\r1%\r2%\n1:b\n");
    }

    #[test]
    fn a_line_cut_by_stdio_waits_for_its_other_half() {
        let block = "a".repeat(STDIO_BLOCK);
        let script = [(0, 0, &*block), (9000, 0, ""), (9001, 1, "b\n"), (99_000, 0, "c\n")];
        assert_eq!(play(&script), format!("1:b\n0:{block}c\n"));
    }

    #[test]
    fn a_huge_line_is_not_broken_while_it_flows() {
        let part = &*"a".repeat(BACKLOG_LIMIT);
        let script =
            [(0, 0, part), (1, 1, "b\n"), (900, 0, part), (1800, 0, part), (2700, 0, "\n")];
        assert_eq!(play(&script), format!("0:{}\n1:b\n", part.repeat(3)));
    }
}
