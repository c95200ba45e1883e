//! Reads ustar, GNU and pax archives, plain or gzipped, in bounded memory.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::{self, BufReader, Cursor, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use flate2::read::MultiGzDecoder;
use holdover_guest::protocol::{BLOCK, Meta, Time, is_valid_name};
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::acl::Owners;
use super::{Entry, EntryKind, MAX_SPARSE_RUNS, RECORD, Records, padding, xattrs};
use crate::model::{Error, Result};

/// The most that the extended headers of one entry may hold.
const MAX_EXTENDED: u64 = 512 << 10;

/// One [`BLOCK`] of a file, or the shorter rest at its end. What no piece covers is a hole.
pub struct Piece {
    pub offset: u64,
    pub bytes: Vec<u8>,
    /// How many of the bytes the archive held. The others are a sparse file's holes.
    pub stored: usize,
}

enum Source<R> {
    Plain(R),
    Gzip(Box<MultiGzDecoder<R>>),
}

impl<R: Read> Read for Source<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(input) => input.read(buffer),
            Self::Gzip(input) => input.read(buffer),
        }
    }
}

pub struct Reader<R> {
    input: BufReader<Source<io::Chain<Cursor<Vec<u8>>, R>>>,
    /// The bytes of the current entry that have not been read, padding included.
    unread: u64,
    /// The size of the current file, holes included.
    size: u64,
    /// Where in the file the unread bytes belong.
    runs: VecDeque<Range<u64>>,
}

fn malformed(what: impl std::fmt::Display) -> Error {
    Error::InvalidRequest(format!(
        "the archive is not a whole tar or tar.gz: {}",
        crate::model::printable(&what.to_string())
    ))
}

fn failed(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => malformed("it ends too early"),
        _ => error.downcast().unwrap_or_else(malformed),
    }
}

/// The error for one entry of an archive.
pub fn refused(path: impl AsRef<OsStr>, why: &str) -> Error {
    let name = path.as_ref().as_bytes();
    let name = OsStr::from_bytes(&name[..name.len().min(1024)]);
    Error::InvalidRequest(format!("the archive's entry {name:?} {why}"))
}

impl<R: Read> Reader<R> {
    pub fn new(mut input: R) -> Result<Self> {
        let mut magic = Vec::new();
        (&mut input).take(2).read_to_end(&mut magic).map_err(failed)?;
        let gzipped = magic == [0x1f, 0x8b];
        let input = Cursor::new(magic).chain(input);
        let source = if gzipped {
            Source::Gzip(Box::new(MultiGzDecoder::new(input)))
        } else {
            Source::Plain(input)
        };
        Ok(Self {
            input: BufReader::with_capacity(BLOCK, source),
            unread: 0,
            size: 0,
            runs: VecDeque::new(),
        })
    }

    /// The next entry. Devices are passed over, as a snapshot passes over them.
    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        let (mut records, mut extended) = (Records::new(), 0u64);
        loop {
            let Some(header) = self.next_header()? else { return Ok(None) };
            let kind = header.entry_type();
            let own_size = or_if_blank(&header.as_old().size, header.entry_size(), 0)?;
            let is_extension = matches!(
                kind,
                EntryType::XHeader
                    | EntryType::XGlobalHeader
                    | EntryType::GNULongName
                    | EntryType::GNULongLink
            );
            let size =
                if is_extension { own_size } else { number(&records, "size")?.unwrap_or(own_size) };
            self.unread = size
                .checked_add(padding(size) as u64)
                .ok_or_else(|| malformed("an entry has an impossible size"))?;
            if !is_extension {
                match self.entry(&header, &std::mem::take(&mut records), size)? {
                    Some(entry) => return Ok(Some(entry)),
                    None => continue,
                }
            }
            extended = extended.saturating_add(size);
            if extended > MAX_EXTENDED {
                return Err(malformed("an entry's name and attributes take more than 512 KiB"));
            }
            let bytes = self.take(size as usize)?;
            let text = || bytes.split(|byte| *byte == 0).next().unwrap_or_default().to_vec();
            match kind {
                EntryType::GNULongName => drop(records.insert(b"path".to_vec(), text())),
                EntryType::GNULongLink => drop(records.insert(b"linkpath".to_vec(), text())),
                EntryType::XHeader => parse_records(&bytes, &mut records)
                    .ok_or_else(|| malformed("a pax header is damaged"))?,
                _ => {}
            }
        }
    }

    /// The next part of the current file.
    pub fn next_piece(&mut self) -> Result<Option<Piece>> {
        let Some(run) = self.runs.front() else { return Ok(None) };
        let offset = run.start - run.start % BLOCK as u64;
        let end = self.size.min(offset + BLOCK as u64);
        let (mut bytes, mut stored) = (Vec::new(), 0);
        while let Some(run) = self.runs.pop_front_if(|run| run.start < end) {
            if run.end > end {
                self.runs.push_front(end..run.end);
            }
            let data = self.take((run.end.min(end) - run.start) as usize)?;
            stored += data.len();
            bytes.resize((run.start - offset) as usize, 0);
            bytes.extend(data);
        }
        bytes.resize((end - offset) as usize, 0);
        Ok(Some(Piece { offset, bytes, stored }))
    }

    fn take(&mut self, length: usize) -> Result<Vec<u8>> {
        self.unread = self
            .unread
            .checked_sub(length as u64)
            .ok_or_else(|| malformed("an entry is shorter than its map says"))?;
        let mut bytes = vec![0; length];
        self.input.read_exact(&mut bytes).map(|()| bytes).map_err(failed)
    }

    fn next_header(&mut self) -> Result<Option<Header>> {
        self.runs.clear();
        let skipped = std::mem::take(&mut self.unread);
        io::copy(&mut (&mut self.input).take(skipped), &mut io::sink()).map_err(failed)?;
        let mut header = Header::new_old();
        self.input.read_exact(header.as_mut_bytes()).map_err(failed)?;
        if *header.as_bytes() == [0; RECORD] {
            // Reading on to the end is what checks a gzip's checksum.
            io::copy(&mut (&mut self.input).take(16 << 20), &mut io::sink()).map_err(failed)?;
            return Ok(None);
        }
        let mut expected = header.clone();
        expected.set_cksum();
        if header.cksum().ok() != expected.cksum().ok() {
            return Err(malformed("a header fails its checksum"));
        }
        Ok(Some(header))
    }

    fn entry(&mut self, header: &Header, records: &Records, size: u64) -> Result<Option<Entry>> {
        let text = |key: &str| records.get(key.as_bytes()).cloned();
        let name = text("GNU.sparse.name")
            .or_else(|| text("path"))
            .unwrap_or_else(|| header.path_bytes().into_owned());
        let target = text("linkpath")
            .or_else(|| Some(header.link_name_bytes()?.into_owned()))
            .unwrap_or_default();
        let shown = OsStr::from_bytes(&name);
        let path =
            inside(&name).ok_or_else(|| refused(shown, "escapes the root, or is no valid path"))?;
        let kind = match header.entry_type() {
            EntryType::Directory => EntryKind::Directory,
            EntryType::Regular if name.ends_with(b"/") => EntryKind::Directory,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.size = self.map_file(header, records, shown, size)?;
                EntryKind::File { size: self.size }
            }
            EntryType::Symlink if (1..4096).contains(&target.len()) && !target.contains(&0) => {
                EntryKind::Symlink(target)
            }
            EntryType::Link => EntryKind::HardLink(
                inside(&target)
                    .ok_or_else(|| refused(shown, "is a hard link that escapes the root"))?,
            ),
            EntryType::Fifo => EntryKind::Fifo,
            EntryType::Char | EntryType::Block => return Ok(None),
            _ => return Err(refused(shown, "is of a kind that cannot be unpacked")),
        };
        let fields = header.as_old();
        let id = |key, field: &[u8], own: io::Result<u64>| {
            let id = number(records, key)?.map_or_else(|| or_if_blank(field, own, 0), Ok)?;
            u32::try_from(id)
                .ok()
                .filter(|id| *id != u32::MAX)
                .ok_or_else(|| refused(shown, "has an impossible owner"))
        };
        let modified = match text("mtime") {
            Some(decimal) => {
                parse_time(&decimal).ok_or_else(|| refused(shown, "has an impossible time"))?
            }
            None => {
                Time { seconds: or_if_blank(&fields.mtime, header.mtime(), 0)? as i64, nanos: 0 }
            }
        };
        let usual_mode = if kind == EntryKind::Directory { 0o755 } else { 0o644 };
        let mut meta = Meta {
            mode: or_if_blank(&fields.mode, header.mode(), usual_mode)? & 0o7777,
            uid: id("uid", &fields.uid, header.uid())?,
            gid: id("gid", &fields.gid, header.gid())?,
            modified,
            xattrs: Vec::new(),
        };
        let owners = Owners {
            user: (header.username_bytes().unwrap_or_default(), meta.uid),
            group: (header.groupname_bytes().unwrap_or_default(), meta.gid),
        };
        xattrs::from_records(records, &kind, &owners, &mut meta);
        Ok(Some(Entry { path, meta, kind }))
    }

    /// Works out where the entry's bytes belong, and gives the file's real size.
    fn map_file(
        &mut self,
        header: &Header,
        records: &Records,
        name: &OsStr,
        size: u64,
    ) -> Result<u64> {
        let (real_size, runs) = if let Some(gnu) =
            header.as_gnu().filter(|_| header.entry_type() == EntryType::GNUSparse)
        {
            (gnu.real_size().map_err(failed)?, self.gnu_sparse_map(&gnu.sparse, gnu.is_extended())?)
        } else if let Some(real_size) = number(records, "GNU.sparse.realsize")? {
            (real_size, self.pax_sparse_map()?)
        } else if records.keys().any(|key| key.starts_with(b"GNU.sparse.")) {
            return Err(refused(
                name,
                "uses an obsolete sparse format; make the archive without --sparse-version",
            ));
        } else {
            (size, vec![(0, size)])
        };
        let mut end = 0;
        for (offset, length) in runs {
            let fits = offset.checked_add(length).filter(|run_end| {
                offset >= end && *run_end <= real_size && real_size <= i64::MAX as u64
            });
            end = fits.ok_or_else(|| refused(name, "has an impossible size or sparse map"))?;
            self.runs.extend((length > 0).then_some(offset..end));
        }
        Ok(real_size.min(i64::MAX as u64))
    }

    fn gnu_sparse_map(
        &mut self,
        first: &[GnuSparseHeader],
        mut more: bool,
    ) -> Result<Vec<(u64, u64)>> {
        let parse = |runs: &[GnuSparseHeader]| -> Result<Vec<(u64, u64)>> {
            runs.iter()
                .filter(|run| !run.is_empty())
                .map(|run| Ok((run.offset().map_err(failed)?, run.length().map_err(failed)?)))
                .collect()
        };
        let mut runs = parse(first)?;
        while more {
            let mut next = GnuExtSparseHeader::new();
            self.input.read_exact(next.as_mut_bytes()).map_err(failed)?;
            runs.extend(parse(next.sparse())?);
            more = next.is_extended();
            if runs.len() > MAX_SPARSE_RUNS {
                return Err(malformed("a sparse map is too long"));
            }
        }
        Ok(runs)
    }

    /// The map comes before the data: a count, then offsets and lengths, one number to a line.
    fn pax_sparse_map(&mut self) -> Result<Vec<(u64, u64)>> {
        let damaged = || malformed("a sparse map is damaged or too long");
        let (mut numbers, mut digits) = (Vec::<u64>::new(), 0u64);
        let is_whole = |numbers: &[u64]| {
            numbers.first().is_some_and(|count| (numbers.len() as u64 - 1) / 2 == *count)
        };
        while !is_whole(&numbers) {
            for byte in self.take(RECORD)? {
                match byte {
                    _ if is_whole(&numbers) => break,
                    b'\n' if numbers.len() <= 2 * MAX_SPARSE_RUNS => {
                        numbers.push(std::mem::take(&mut digits))
                    }
                    b'0'..=b'9' => {
                        digits = digits
                            .checked_mul(10)
                            .and_then(|tens| tens.checked_add((byte - b'0').into()))
                            .ok_or_else(damaged)?
                    }
                    _ => return Err(damaged()),
                }
            }
        }
        Ok(numbers[1..].as_chunks().0.iter().map(|[offset, length]| (*offset, *length)).collect())
    }
}

/// The path without its `.` parts. `None` if it is absolute, has a `..`, or is invalid.
pub fn inside(name: &[u8]) -> Option<PathBuf> {
    let parts = name.split(|byte| *byte == b'/').filter(|part| !matches!(*part, b"" | b"."));
    parts
        .map(|part| is_valid_name(part).then(|| OsStr::from_bytes(part)))
        .collect::<Option<_>>()
        .filter(|_| !name.starts_with(b"/"))
}

/// Some writers leave a number's field empty, as Cargo does the owner's.
fn or_if_blank<T>(field: &[u8], parsed: io::Result<T>, default: T) -> Result<T> {
    let is_blank = field.iter().all(|byte| matches!(byte, 0 | b' '));
    if is_blank { Ok(default) } else { parsed.map_err(failed) }
}

fn number(records: &Records, key: &str) -> Result<Option<u64>> {
    let parse = |value: &Vec<u8>| {
        String::from_utf8_lossy(value)
            .parse()
            .map_err(|_| malformed(format!("a pax `{key}` is no number")))
    };
    records.get(key.as_bytes()).map(parse).transpose()
}

fn parse_records(mut bytes: &[u8], records: &mut Records) -> Option<()> {
    while bytes.first().is_some_and(|byte| *byte != 0) {
        let space = bytes.iter().position(|byte| *byte == b' ')?;
        let length = str::from_utf8(&bytes[..space]).ok()?.parse().ok()?;
        let record = bytes.split_off(..length)?.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = record.iter().position(|byte| *byte == b'=')?;
        records.insert(record[..equals].to_vec(), record[equals + 1..].to_vec());
    }
    Some(())
}

fn parse_time(decimal: &[u8]) -> Option<Time> {
    let decimal = str::from_utf8(decimal).ok()?;
    let (whole, fraction) = decimal.split_once('.').unwrap_or((decimal, ""));
    let nanos: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    let sign = if whole.starts_with('-') { -1 } else { 1 };
    Some(Time::from_nanos(
        i128::from(whole.parse::<i64>().ok()?) * 1_000_000_000 + sign * i128::from(nanos),
    ))
}
