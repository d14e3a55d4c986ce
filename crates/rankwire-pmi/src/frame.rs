//! Length-prefixed values on a byte stream, for the sockets that only our own programs speak.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// No honest peer sends a longer frame.
pub const LIMIT: usize = 256 << 20;

const HEADER: usize = size_of::<u32>();

/// The stream holds something other than a frame of the expected type.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it sent bytes that make no sense")]
pub struct Garbled;

/// `value` as one frame.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut frame = postcard::to_extend(value, vec![0; HEADER]).expect("plain data serializes");
    let len = u32::try_from(frame.len() - HEADER).unwrap_or(u32::MAX);
    frame[..HEADER].copy_from_slice(&len.to_le_bytes());
    frame
}

/// Collects a stream's bytes, cut anywhere, and gives back its frames.
#[derive(Debug, Default)]
pub struct Frames {
    bytes: Vec<u8>,
    consumed: usize,
}

impl Frames {
    /// Adds the next bytes of the stream.
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.drain(..std::mem::take(&mut self.consumed));
        self.bytes.extend_from_slice(bytes);
    }

    /// The next value, if all of it has come. After an error the stream is of no further use.
    pub fn take<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Garbled> {
        let Some((header, rest)) = self.bytes[self.consumed..].split_first_chunk() else {
            return Ok(None);
        };
        let len = u32::from_le_bytes(*header) as usize;
        if len > LIMIT {
            return Err(Garbled);
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let Ok((value, [])) = postcard::take_from_bytes(body) else { return Err(Garbled) };
        self.consumed += HEADER + len;
        Ok(Some(value))
    }
}
