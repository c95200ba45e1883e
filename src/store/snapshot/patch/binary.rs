//! git's form for a whole binary file: zlib, in lines of base 85 that each begin with their length.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;

use crate::model::{Error, Result};

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// A line has up to 52 bytes, and the letters count them.
const LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

pub fn write_literal<W: Write>(
    size: u64,
    out: &mut W,
    content: impl FnOnce(&mut ZlibEncoder<Lines<W>>) -> Result<()>,
) -> Result<()> {
    writeln!(out, "literal {size}").map_err(Error::from_io)?;
    let mut encoder = ZlibEncoder::new(Lines { out, pending: Vec::new() }, Compression::fast());
    content(&mut encoder)?;
    let end = |mut lines: Lines<W>| lines.end_line().and_then(|()| writeln!(lines.out));
    encoder.finish().and_then(end).map_err(Error::from_io)
}

pub struct Lines<'a, W> {
    out: &'a mut W,
    pending: Vec<u8>,
}

impl<W: Write> Lines<'_, W> {
    fn end_line(&mut self) -> io::Result<()> {
        let Some(last) = self.pending.len().checked_sub(1) else { return Ok(()) };
        self.pending.resize(self.pending.len().next_multiple_of(4), 0);
        let (mut line, mut length) = ([LENGTHS[last]; 67], 1);
        for group in self.pending.as_chunks().0 {
            let mut number = u32::from_be_bytes(*group);
            for digit in line[length..length + 5].iter_mut().rev() {
                (*digit, number) = (DIGITS[(number % 85) as usize], number / 85);
            }
            length += 5;
        }
        line[length] = b'\n';
        self.pending.clear();
        self.out.write_all(&line[..=length])
    }
}

impl<W: Write> Write for Lines<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = bytes.len().min(LENGTHS.len() - self.pending.len());
        self.pending.extend_from_slice(&bytes[..taken]);
        if self.pending.len() == LENGTHS.len() {
            self.end_line()?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
