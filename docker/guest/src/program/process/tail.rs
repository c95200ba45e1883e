//! The last part of a background process's output.

use std::collections::VecDeque;

pub const KEPT: usize = 1024 * 1024;

#[derive(Default)]
pub struct Tail {
    bytes: VecDeque<u8>,
    total: u64,
}

impl Tail {
    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        let bytes = &bytes[bytes.len().saturating_sub(KEPT)..];
        self.bytes.drain(..(self.bytes.len() + bytes.len()).saturating_sub(KEPT));
        self.bytes.extend(bytes);
    }

    /// At most `most` bytes from `offset`, or from the oldest that is kept, and where they begin.
    pub fn read(&self, offset: u64, most: usize) -> (u64, Vec<u8>) {
        let oldest = self.total - self.bytes.len() as u64;
        let offset = offset.clamp(oldest, self.total);
        (offset, self.bytes.range((offset - oldest) as usize..).take(most).copied().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_fell_behind_learns_where_it_resumes() {
        let mut tail = Tail::default();
        tail.push(&vec![b'a'; KEPT]);
        tail.push(b"bcd");
        assert_eq!(tail.read(0, 2), (3, b"aa".to_vec()));
        assert_eq!(tail.read(KEPT as u64 + 1, 9), (KEPT as u64 + 1, b"cd".to_vec()));
        assert_eq!(tail.read(u64::MAX, 9), (KEPT as u64 + 3, Vec::new()));
    }
}
