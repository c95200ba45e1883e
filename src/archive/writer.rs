//! Writes a pax archive.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use holdover_guest::protocol::Time;
use tar::{EntryType, Header};

use super::{Entry, EntryKind, RECORD, XATTR_PREFIX, padding};
use crate::{Error, Result};

pub struct Writer<W> {
    out: W,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self { out }
    }

    /// Adds an entry. For a file, `content` must write exactly its size.
    pub fn add(&mut self, entry: &Entry, content: impl FnOnce(&mut W) -> Result<()>) -> Result<()> {
        self.headers(entry).map_err(Error::from_io)?;
        if let EntryKind::File { size } = entry.kind {
            content(&mut self.out)?;
            self.out.write_all(&[0; RECORD][..padding(size)]).map_err(Error::from_io)?;
        }
        Ok(())
    }

    /// Only this writes the end marker, so an archive that failed halfway does not look whole.
    pub fn finish(mut self) -> Result<()> {
        self.out.write_all(&[0; 2 * RECORD]).and_then(|()| self.out.flush()).map_err(Error::from_io)
    }

    fn headers(&mut self, Entry { path, meta, kind }: &Entry) -> io::Result<()> {
        let name = |path: &Path| [b"./", path.as_os_str().as_bytes()].concat();
        let (entry_type, size, target) = match kind {
            EntryKind::Directory => (EntryType::Directory, 0, Vec::new()),
            EntryKind::File { size } => (EntryType::Regular, *size, Vec::new()),
            EntryKind::Symlink(target) => (EntryType::Symlink, 0, target.clone()),
            EntryKind::HardLink(first) => (EntryType::Link, 0, name(first)),
            EntryKind::Fifo => (EntryType::Fifo, 0, Vec::new()),
        };
        let name = if *kind == EntryKind::Directory { name(&path.join("")) } else { name(path) };

        let mut header = header(entry_type, size);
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
        for (name, value) in &meta.xattrs {
            record(&mut records, &[XATTR_PREFIX.as_bytes(), name].concat(), value);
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
