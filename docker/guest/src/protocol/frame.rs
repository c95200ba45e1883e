//! Framing that finds its place again.
//!
//! ```text
//! MAGIC (4) | nonce (8) | length (4) | payload | nonce (8) | 0xFF
//! ```
//!
//! The guest cannot see an attachment end, so it may be left in the middle of a frame. Each
//! attachment therefore opens with [`padding`], enough zeros to fill the longest frame. A frame
//! that the zeros complete has the wrong trailer and is dropped whole.

use super::Wire;

/// The most that one frame carries.
pub const MAX_PAYLOAD: usize = 1024 * 1024;

const MAGIC: [u8; 4] = [0xF0, b'H', b'O', b'V'];
const HEADER: usize = 16;
const TRAILER: usize = 9;

/// The zeros that open an attachment.
pub fn padding() -> Vec<u8> {
    vec![0; HEADER + MAX_PAYLOAD + TRAILER]
}

/// A message that does not fit in a frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TooLarge;

/// Encodes `message` as a frame of the attachment that `nonce` names.
pub fn encode(nonce: u64, message: &impl Wire) -> Result<Vec<u8>, TooLarge> {
    let mut frame = Vec::with_capacity(128);
    frame.extend_from_slice(&MAGIC);
    nonce.put(&mut frame);
    0u32.put(&mut frame);
    message.put(&mut frame);
    let length = frame.len() - HEADER;
    if length > MAX_PAYLOAD {
        return Err(TooLarge);
    }
    frame[HEADER - 4..HEADER].copy_from_slice(&(length as u32).to_le_bytes());
    frame.reserve_exact(TRAILER);
    frame.extend_from_slice(&trailer(nonce));
    Ok(frame)
}

/// The length of an encoded frame's payload, which is what flow control counts.
pub fn payload_length(frame: &[u8]) -> usize {
    frame.len() - HEADER - TRAILER
}

fn trailer(nonce: u64) -> [u8; TRAILER] {
    let mut trailer = [0xFF; TRAILER];
    trailer[..8].copy_from_slice(&nonce.to_le_bytes());
    trailer
}

/// What a [`Decoder`] found next.
#[derive(Debug, PartialEq, Eq)]
pub enum Decoded<'a> {
    /// A whole frame.
    Frame {
        /// The attachment that it belongs to.
        nonce: u64,
        /// The encoded message.
        payload: &'a [u8],
    },
    /// Bytes that were no frame, and have been skipped.
    Junk,
}

/// Cuts a byte stream into frames.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    start: usize,
    only: Option<u64>,
}

impl Decoder {
    /// A decoder to which other attachments' frames are junk. It needs no padding to find its
    /// place, because it never waits for the rest of a frame that does not carry `nonce`.
    pub fn only(nonce: u64) -> Self {
        Self { only: Some(nonce), ..Self::default() }
    }

    /// Adds received bytes. Call [`Self::take`] until it gives `None` before adding more.
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.start));
        if self.buffer.is_empty() {
            // One large frame should not cost an idle sandbox memory for good.
            self.buffer.shrink_to(256 * 1024);
        }
        self.buffer.extend_from_slice(bytes);
    }

    /// The next frame or run of junk, or `None` if more bytes are needed.
    pub fn take(&mut self) -> Option<Decoded<'_>> {
        let pending = &self.buffer[self.start..];
        let mut header = pending.get(..HEADER)?;
        let magic = header.split_off(..MAGIC.len())?;
        let nonce = u64::take(&mut header).ok()?;
        let length = u32::take(&mut header).ok()? as usize;
        if magic != MAGIC || length > MAX_PAYLOAD || self.only.is_some_and(|only| only != nonce) {
            let next = pending[1..].iter().position(|byte| *byte == MAGIC[0]);
            self.start += next.map_or(pending.len(), |offset| offset + 1);
            return Some(Decoded::Junk);
        }
        let (payload, end) = pending.get(HEADER..HEADER + length + TRAILER)?.split_at(length);
        self.start += HEADER + length + TRAILER;
        Some(if end == trailer(nonce) { Decoded::Frame { nonce, payload } } else { Decoded::Junk })
    }
}
