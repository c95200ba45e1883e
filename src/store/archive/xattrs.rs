//! Extended attributes and ACLs as pax records.

use std::collections::BTreeMap;

use holdover_guest::protocol::Meta;

use super::acl::{self, Owners};
use super::{EntryKind, Records};

const PREFIX: &[u8] = b"SCHILY.xattr.";

/// bsdtar writes each attribute under this too, and escapes more of its name than GNU tar does.
const BSDTAR_PREFIX: &[u8] = b"LIBARCHIVE.xattr.";

/// The records that `tar --acls` reads, and the attribute that each stands for.
const ACLS: [(&[u8], &[u8]); 2] =
    [(b"SCHILY.acl.access", Meta::ACCESS_ACL), (b"SCHILY.acl.default", Meta::DEFAULT_ACL)];

pub fn to_records(xattrs: &[(Vec<u8>, Vec<u8>)]) -> Records {
    let mut records = Records::new();
    for (name, value) in xattrs {
        records.insert([PREFIX, &escape(name)].concat(), value.clone());
        if let Some((key, _)) = ACLS.iter().find(|(_, attribute)| attribute == name) {
            records.extend(acl::to_text(value).map(|text| (key.to_vec(), text.into_bytes())));
        }
    }
    records
}

/// Fills in `meta`'s attributes with those that snapshots keep and that a `kind` can have.
pub fn from_records(records: &Records, kind: &EntryKind, owners: &Owners, meta: &mut Meta) {
    let mut xattrs = BTreeMap::new();
    for (key, value) in records {
        let Some(name) = key.strip_prefix(PREFIX) else { continue };
        let is_bsdtars = records.contains_key(&[BSDTAR_PREFIX, name].concat());
        xattrs.insert(unescape(name, |byte| is_bsdtars || needs_escape(byte)), value.clone());
    }
    for (key, attribute) in ACLS {
        if let Some(acl) = records.get(key).and_then(|text| acl::from_text(text, owners)) {
            xattrs.entry(attribute.to_vec()).or_insert(acl);
        }
    }
    xattrs.retain(|name, _| match kind {
        EntryKind::Directory => Meta::keeps_xattr(name),
        EntryKind::File { .. } => Meta::keeps_xattr(name) && name != Meta::DEFAULT_ACL,
        EntryKind::Fifo => name == Meta::ACCESS_ACL,
        EntryKind::Symlink(_) | EntryKind::HardLink(_) => false,
    });
    // To Linux a mode's group bits are the ACL's mask, and to bsdtar they are the group's.
    if let Some(bits) = xattrs.get(Meta::ACCESS_ACL).and_then(|acl| acl::permission_bits(acl)) {
        meta.mode = meta.mode & !0o777 | bits;
    }
    meta.xattrs = xattrs.into_iter().collect();
}

/// A record's key ends at its first `=`, so GNU tar writes that as `%3D`, and `%` as `%25`.
fn needs_escape(byte: u8) -> bool {
    matches!(byte, b'=' | b'%')
}

fn escape(name: &[u8]) -> Vec<u8> {
    let one = |byte: &u8| match needs_escape(*byte) {
        true => format!("%{byte:02X}").into_bytes(),
        false => vec![*byte],
    };
    name.iter().flat_map(one).collect()
}

fn unescape(mut key: &[u8], is_escaped: impl Fn(u8) -> bool) -> Vec<u8> {
    let mut name = Vec::with_capacity(key.len());
    while let Some((&first, rest)) = key.split_first() {
        let digits = rest.get(..2).filter(|_| first == b'%');
        let escaped = digits
            .and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok())
            .filter(|byte| is_escaped(*byte));
        name.push(escaped.unwrap_or(first));
        key = if escaped.is_some() { &rest[2..] } else { rest };
    }
    name
}
