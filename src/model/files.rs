//! Descriptions of files, and options for writing them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use holdover_guest::protocol;
use serde::{Deserialize, Serialize};

use super::{Error, Result, json};

/// How [`Sandbox::write_stream`](crate::Sandbox::write_stream) writes. The default replaces the file.
#[derive(Debug, Clone, Copy, Default)]
#[must_use]
pub struct WriteOptions {
    pub(crate) append: bool,
    pub(crate) mode: Option<u32>,
    pub(crate) modified: Option<SystemTime>,
}

impl WriteOptions {
    /// Adds to the file instead.
    pub fn append(self) -> Self {
        Self { append: true, ..self }
    }

    /// Sets its permission bits, which only its owner and root may.
    pub fn mode(self, mode: u32) -> Self {
        Self { mode: Some(mode), ..self }
    }

    /// Sets its time of modification.
    pub fn modified(self, time: SystemTime) -> Self {
        Self { modified: Some(time), ..self }
    }
}

/// What a path is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A FIFO, socket or device.
    Other,
}

/// The description of a path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema), schema(as = File))]
#[non_exhaustive]
pub struct FileInfo {
    /// Its last component.
    #[serde(with = "json")]
    #[cfg_attr(feature = "server", schema(value_type = String))]
    pub name: OsString,
    /// `file`, `directory`, `symlink` or `other`.
    #[cfg_attr(feature = "server", schema(value_type = String))]
    pub kind: FileKind,
    /// Its length in bytes.
    pub size: u64,
    /// Its permission bits. JSON has them in octal.
    #[serde(with = "json")]
    #[cfg_attr(feature = "server", schema(value_type = String))]
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When its content last changed.
    #[serde(with = "json")]
    #[cfg_attr(feature = "server", schema(value_type = String, format = DateTime))]
    pub modified: SystemTime,
    /// Where a symlink points.
    #[serde(with = "json")]
    #[cfg_attr(feature = "server", schema(value_type = Option<String>))]
    pub target: Option<PathBuf>,
}

impl From<protocol::FileInfo> for FileInfo {
    fn from(file: protocol::FileInfo) -> Self {
        let protocol::FileInfo { name, kind, size, mode, uid, gid, modified, target, .. } = file;
        let target = target.map(|target| OsString::from_vec(target).into());
        Self {
            name: OsString::from_vec(name),
            kind: kind.into(),
            size,
            mode,
            uid,
            gid,
            modified: modified.to_system_time(),
            target,
        }
    }
}

impl From<protocol::FileKind> for FileKind {
    fn from(kind: protocol::FileKind) -> Self {
        match kind {
            protocol::FileKind::File => Self::File,
            protocol::FileKind::Directory => Self::Directory,
            protocol::FileKind::Symlink => Self::Symlink,
            protocol::FileKind::Fifo | protocol::FileKind::Other => Self::Other,
        }
    }
}

/// The full description of a path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct FileDetails {
    /// Its absolute path.
    #[serde(with = "json")]
    #[cfg_attr(feature = "server", schema(value_type = String))]
    pub path: PathBuf,
    /// What `stat` gives.
    #[serde(flatten)]
    pub info: FileInfo,
    /// Its owner's name, or else number.
    pub owner: String,
    /// The same for its group.
    pub group: String,
    /// Where a symlink leads in the end, unless it is broken.
    #[serde(with = "json")]
    #[cfg_attr(feature = "server", schema(value_type = Option<String>))]
    pub real_path: Option<PathBuf>,
    /// What is there.
    #[cfg_attr(feature = "server", schema(value_type = Option<String>))]
    pub real_kind: Option<FileKind>,
    /// Up to 16 KiB of its extended attributes under `user.`, without that, as text.
    pub attributes: BTreeMap<String, String>,
}

impl From<protocol::FileDetails> for FileDetails {
    fn from(details: protocol::FileDetails) -> Self {
        let protocol::FileDetails { file, owner, group, real, attributes } = details;
        let (mut info, text) =
            (FileInfo::from(file), |bytes| String::from_utf8_lossy(bytes).into_owned());
        let path = PathBuf::from(&info.name);
        info.name = path.file_name().unwrap_or_default().into();
        let (real_kind, real_path) =
            real.map(|(kind, path)| (kind.into(), OsString::from_vec(path).into())).unzip();
        let attributes = attributes.iter().map(|(name, value)| (text(name), text(value))).collect();
        Self { path, info, owner, group, real_path, real_kind, attributes }
    }
}

/// A path as the guest takes it.
pub(crate) fn bytes_of(path: impl AsRef<Path>) -> Result<Vec<u8>> {
    match path.as_ref().as_os_str().as_bytes() {
        bytes if bytes.len() >= 4096 => {
            Err(Error::InvalidRequest("a path has fewer than 4096 bytes".into()))
        }
        bytes if bytes.contains(&0) => {
            Err(Error::InvalidRequest("a path cannot hold a NUL byte".into()))
        }
        bytes => Ok(bytes.to_vec()),
    }
}
