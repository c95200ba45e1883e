//! The image's own listing: a fingerprint of every entry, taken before anything has run.
//!
//! An entry is the image's own only if its path, inode and times are all as listed. No clock is
//! compared with another, so neither a step of the clock nor a moved directory can fool this. A
//! fingerprint that is missing only makes a snapshot larger.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::leftovers;
use super::scan::{Purpose, Scan};
use crate::program::call::Call;
use crate::program::coverage::IMAGE_LISTING;
use crate::program::fault::{Context, Result};
use crate::program::sys::Stat;
use crate::program::{Guest, lock};
use crate::protocol::{CHUNK, FileKind, Output};

/// Sorted fingerprints.
pub type Listing = Arc<Vec<u64>>;

#[derive(Default)]
pub struct Image(Mutex<Option<Listing>>);

impl Image {
    pub fn listing(&self) -> Result<Listing> {
        let mut cached = lock(&self.0);
        if cached.is_none() {
            *cached = Some(match fs::read(IMAGE_LISTING) {
                Err(error) if error.kind() == ErrorKind::NotFound => Listing::default(),
                bytes => parse(&bytes.context(IMAGE_LISTING)?),
            });
        }
        Ok(cached.clone().unwrap_or_default())
    }

    /// Lists the image, starting from what the host remembers of it, and sends the host the rest.
    pub fn record(&self, guest: &Guest, call: &Call) -> Result<()> {
        let mut bytes = Vec::new();
        while let Some(known) = call.receive_data()? {
            bytes.extend(known);
        }
        if !guest.setup().whole_filesystem {
            return Ok(());
        }
        *lock(&self.0) = Some(parse(&bytes));
        let (mut lasting, walks_everything) = (Vec::new(), bytes.is_empty());
        let scan = Scan::new(guest, Some(call), Purpose::ListImage, Default::default())?;
        let excluded = leftovers::describe_excluded(&scan.coverage);
        let unlisted = scan.unlisted()?;
        bytes.extend(excluded.into_iter().flat_map(u64::to_le_bytes));
        for (fingerprint, in_every_container) in unlisted.fingerprints {
            bytes.extend(fingerprint.to_le_bytes());
            if in_every_container {
                lasting.extend(fingerprint.to_le_bytes());
            }
        }
        fs::write(IMAGE_LISTING, &bytes).context(IMAGE_LISTING)?;
        *lock(&self.0) = Some(parse(&bytes));
        for chunk in unlisted.paths.chunks(CHUNK).filter(|_| walks_everything) {
            call.send(Output::Paths { bytes: chunk.to_vec() })?;
        }
        lasting
            .chunks(CHUNK)
            .try_for_each(|chunk| call.send(Output::Data { bytes: chunk.to_vec() }))
    }
}

fn parse(bytes: &[u8]) -> Listing {
    let mut fingerprints: Vec<u64> =
        bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    fingerprints.sort_unstable();
    Arc::new(fingerprints)
}

pub fn fingerprint(directory: &Path, name: &[u8], stat: &Stat) -> u64 {
    let mut hasher = DefaultHasher::new();
    (directory.as_os_str().as_bytes(), name).hash(&mut hasher);
    let size = if stat.kind() == FileKind::Directory { 0 } else { stat.size };
    (stat.inode, size, stat.mode, stat.uid, stat.gid, stat.modified, stat.changed)
        .hash(&mut hasher);
    hasher.finish()
}
