//! PMI-1's one message form: a line of space-separated `key=value` fields.

/// Slurm takes one read of at most this many bytes as one command, so requests stay below it.
pub(crate) const REQUEST_LIMIT: usize = 1024;

/// No honest peer sends a longer line.
pub(crate) const RECEIVE_LIMIT: usize = 8192;

/// The value of `key`. Fields come in any order, and unknown ones are ignored.
pub(crate) fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_ascii_whitespace().find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
}

/// Removes the first whole line from `received`.
pub(crate) fn take(received: &mut Vec<u8>) -> Option<String> {
    let end = received.iter().position(|&byte| byte == b'\n')?;
    let line = String::from_utf8_lossy(&received[..end]).into_owned();
    received.drain(..=end);
    Some(line)
}

/// The start of `line`, short enough for an error message.
pub(crate) fn excerpt(line: &str) -> String {
    line.chars().take(100).flat_map(char::escape_debug).collect()
}
