//! Reads and writes the extended attributes that snapshots keep, and counts the others.

use std::io::{self, ErrorKind};

use crate::program::sys::{self, Xattrs};
use crate::protocol::Meta;

/// The most that one entry's attributes may take, so that it fits in a frame and in a tar header.
const MAX_BYTES: usize = 256 * 1024;

/// Labels that the host's security modules put on every file. They do not count as skipped.
const HOST_LABELS: [&[u8]; 5] = [
    b"security.selinux",
    b"security.SMACK64",
    b"security.ima",
    b"security.evm",
    b"system.nfs4_acl",
];

#[derive(Default)]
pub struct Found {
    pub kept: Vec<(Vec<u8>, Vec<u8>)>,
    pub skipped: u16,
}

pub fn read(xattrs: Xattrs) -> io::Result<Found> {
    let (mut found, mut bytes) = (Found::default(), 0);
    for name in xattrs.names()? {
        if !Meta::keeps_xattr(&name) {
            found.skipped += u16::from(!HOST_LABELS.iter().any(|label| name.starts_with(label)));
        } else if let Some(value) = xattrs.get(&name)? {
            bytes += name.len() + value.len();
            if bytes <= MAX_BYTES {
                found.kept.push((name, value));
            } else {
                found.skipped += 1;
            }
        }
    }
    Ok(found)
}

/// Gives how many the filesystem would not take. Filesystems differ in which attributes they hold
/// and how much, and that must not keep an owner from their files.
pub fn write(xattrs: Xattrs, attributes: &[(Vec<u8>, Vec<u8>)]) -> io::Result<u64> {
    let mut refused = 0;
    for (name, value) in attributes {
        match xattrs.set(name, value) {
            Err(error) if is_refusal(&error)? => refused += 1,
            other => other?,
        }
    }
    Ok(refused)
}

fn is_refusal(error: &io::Error) -> io::Result<bool> {
    const ERANGE: i32 = 34;
    const ROOM_FOR_ANY_ATTRIBUTE: u64 = 16 * 1024 * 1024;
    Ok(match error.kind() {
        // ext4 says this when an inode's attributes outgrow one block.
        ErrorKind::StorageFull => sys::free_space(c"/workspace")? > ROOM_FOR_ANY_ATTRIBUTE,
        ErrorKind::Unsupported
        | ErrorKind::InvalidInput
        | ErrorKind::PermissionDenied
        | ErrorKind::ArgumentListTooLong => true,
        _ => error.raw_os_error() == Some(ERANGE),
    })
}
