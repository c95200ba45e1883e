//! Cuts a byte stream into messages: a length of four bytes, and then the payload.

use super::{Malformed, Wire};

/// The most that one frame carries.
pub const MAX_PAYLOAD: usize = 1024 * 1024;

/// The bytes before a frame's payload.
pub const HEADER: usize = 4;

/// A message that does not fit in a frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TooLarge;

/// Encodes `message` as a frame.
pub fn encode(message: &impl Wire) -> Result<Vec<u8>, TooLarge> {
    let mut frame = Vec::with_capacity(128);
    0u32.put(&mut frame);
    message.put(&mut frame);
    let length = frame.len() - HEADER;
    if length > MAX_PAYLOAD {
        return Err(TooLarge);
    }
    frame[..HEADER].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(frame)
}

/// Collects received bytes, and gives the messages in them.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    start: usize,
}

impl Decoder {
    /// Adds received bytes. Call [`Self::take`] until it gives `None` before adding more.
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.start));
        if self.buffer.is_empty() {
            // One large frame should not cost an idle sandbox memory for good.
            self.buffer.shrink_to(256 * 1024);
        }
        self.buffer.extend_from_slice(bytes);
    }

    /// The next message and its [`cost`](super::cost), or `None` if more bytes are needed.
    pub fn take<T: Wire>(&mut self) -> Result<Option<(T, i64)>, Malformed> {
        let Some((header, rest)) = self.buffer[self.start..].split_first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(*header) as usize;
        if length > MAX_PAYLOAD {
            return Err(Malformed);
        }
        let Some(payload) = rest.get(..length) else { return Ok(None) };
        self.start += HEADER + length;
        Ok(Some((T::decode(payload)?, super::cost(HEADER + length))))
    }
}
