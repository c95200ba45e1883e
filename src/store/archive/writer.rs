//! Writes a pax archive.

use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use holdover_guest::protocol::Time;
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::{Entry, EntryKind, RECORD, padding, xattrs};
use crate::model::{Error, Result};

pub struct Writer<W> {
    out: W,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self { out }
    }

    /// Adds an entry. For a file, `content` must write exactly its size.
    pub fn add(&mut self, entry: &Entry, content: impl FnOnce(&mut W) -> Result<()>) -> Result<()> {
        let size = if let EntryKind::File { size } = entry.kind { Some(size) } else { None };
        let entry_type = match entry.kind {
            EntryKind::Directory => EntryType::Directory,
            EntryKind::File { .. } => EntryType::Regular,
            EntryKind::Symlink(_) => EntryType::Symlink,
            EntryKind::HardLink(_) => EntryType::Link,
            EntryKind::Fifo => EntryType::Fifo,
        };
        self.headers(entry, header(entry_type, size.unwrap_or(0))).map_err(Error::from_io)?;
        size.map_or(Ok(()), |size| self.content(size, content))
    }

    /// Adds a file of `size` bytes that has data only in `runs`, which `content` must write one
    /// after another. It uses GNU's format, which more programs read than the one for pax.
    pub fn add_sparse(
        &mut self,
        entry: &Entry,
        size: u64,
        runs: &[Range<u64>],
        content: impl FnOnce(&mut W) -> Result<()>,
    ) -> Result<()> {
        let stored = runs.iter().map(|run| run.end - run.start).sum();
        // An empty run marks the end of a file that ends in a hole.
        let end = runs.last().is_none_or(|last| last.end < size).then_some(size..size);
        let mut map = runs.iter().cloned().chain(end).peekable();
        let mut fill = |slots: &mut [GnuSparseHeader]| {
            for (slot, run) in slots.iter_mut().zip(&mut map) {
                slot.set_offset(run.start);
                slot.set_length(run.end - run.start);
            }
            map.peek().is_some()
        };
        let (mut header, mut more) = (Header::new_gnu(), false);
        header.set_entry_type(EntryType::GNUSparse);
        header.set_size(stored);
        if let Some(gnu) = header.as_gnu_mut() {
            more = fill(&mut gnu.sparse);
            gnu.set_is_extended(more);
            gnu.set_real_size(size);
        }
        self.headers(entry, header).map_err(Error::from_io)?;
        while more {
            let mut next = GnuExtSparseHeader::new();
            more = fill(next.sparse_mut());
            next.set_is_extended(more);
            self.out.write_all(next.as_bytes()).map_err(Error::from_io)?;
        }
        self.content(stored, content)
    }

    fn content(&mut self, size: u64, write: impl FnOnce(&mut W) -> Result<()>) -> Result<()> {
        write(&mut self.out)?;
        self.out.write_all(&[0; RECORD][..padding(size)]).map_err(Error::from_io)
    }

    /// Only this writes the end marker, so an archive that failed halfway does not look whole.
    pub fn finish(mut self) -> Result<()> {
        self.out.write_all(&[0; 2 * RECORD]).and_then(|()| self.out.flush()).map_err(Error::from_io)
    }

    fn headers(
        &mut self,
        Entry { path, meta, kind }: &Entry,
        mut header: Header,
    ) -> io::Result<()> {
        let name = |path: &Path| [b"./", path.as_os_str().as_bytes()].concat();
        let target = match kind {
            EntryKind::Symlink(target) => target.clone(),
            EntryKind::HardLink(first) => name(first),
            _ => Vec::new(),
        };
        let name = if *kind == EntryKind::Directory { name(&path.join("")) } else { name(path) };

        let mut records = Vec::new();
        let fields = header.as_old_mut();
        for (key, value, field) in
            [("path", &name, &mut fields.name), ("linkpath", &target, &mut fields.linkname)]
        {
            let length = value.len().min(field.len());
            field[..length].copy_from_slice(&value[..length]);
            if length < value.len() {
                record(&mut records, key.as_bytes(), value);
            }
        }
        if !records.is_empty() && str::from_utf8(&[&name[..], &target].concat()).is_err() {
            record(&mut records, b"hdrcharset", b"BINARY");
        }
        if meta.modified.nanos != 0 || meta.modified.seconds < 0 {
            record(&mut records, b"mtime", decimal(meta.modified).as_bytes());
        }
        for (key, value) in xattrs::to_records(&meta.xattrs) {
            record(&mut records, &key, &value);
        }
        header.set_mode(meta.mode);
        header.set_uid(meta.uid.into());
        header.set_gid(meta.gid.into());
        header.set_mtime(meta.modified.seconds.max(0).unsigned_abs());

        if !records.is_empty() {
            let mut extended = self::header(EntryType::XHeader, records.len() as u64);
            extended.set_path("PaxHeader")?;
            extended.set_cksum();
            records.resize(records.len().next_multiple_of(RECORD), 0);
            self.out.write_all(extended.as_bytes())?;
            self.out.write_all(&records)?;
        }
        header.set_cksum();
        self.out.write_all(header.as_bytes())
    }
}

fn header(entry_type: EntryType, size: u64) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(entry_type);
    header.set_size(size);
    header
}

/// A record is `LENGTH KEY=VALUE\n`, where the length counts its own digits.
fn record(records: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    let rest = key.len() + value.len() + 3;
    let length = rest + (rest + rest.to_string().len()).to_string().len();
    records.extend([length.to_string().as_bytes(), b" ", key, b"=", value, b"\n"].concat());
}

fn decimal(time: Time) -> String {
    let nanos = i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanos);
    format!(
        "{}{}.{:09}",
        if nanos < 0 { "-" } else { "" },
        nanos.abs() / 1_000_000_000,
        nanos.abs() % 1_000_000_000
    )
}
