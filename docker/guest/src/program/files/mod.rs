//! File calls, done as the sandbox's user, so that the kernel allows what it allows their shell.

mod attributes;
mod edit;
mod paths;
mod read;
mod relocate;
mod remove;
mod temporary;
mod walk;
mod write;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::call::Call;
use super::coverage::Coverage;
use super::disk_watch::{self, Allowance};
use super::fault::{Context, Result};
use super::users::User;
use super::{Guest, sys};
use crate::protocol::{Fault, FaultKind, FileInfo, FileRequest, Reply, Setup, WriteMode};
use attributes::Attributes;
pub use paths::absolute;
use paths::{Follow, c_path, resolve};
use temporary::replace_with;
pub use temporary::{Uploads, temporary_prefix};
use write::Upload;

pub fn serve(guest: &Guest, call: &Call, request: FileRequest, ephemeral: bool) -> Result<Reply> {
    let setup = guest.setup();
    let user = User::resolve(&setup.user)?;
    let changes = !matches!(
        request,
        FileRequest::Read { .. }
            | FileRequest::Stat { .. }
            | FileRequest::Resolve { .. }
            | FileRequest::List { .. }
            | FileRequest::Walk { .. }
            | FileRequest::ReadTexts { .. }
            | FileRequest::CheckReadable { .. }
    );
    let coverage = (changes && !ephemeral).then(|| Coverage::now(&setup)).transpose()?;
    let allowance = match request {
        FileRequest::Write { how: WriteMode::Provision, .. } => Allowance::default(),
        FileRequest::Write { .. } | FileRequest::Edit { .. } => disk_watch::admit_write(guest),
        _ => Allowance::default(),
    };
    user.assume()?;
    FileCall { guest, call, setup: &setup, user: &user, coverage, allowance }.serve(request)
}

struct FileCall<'a> {
    guest: &'a Guest,
    call: &'a Call,
    setup: &'a Setup,
    user: &'a User,
    /// What the call may change, unless it may change anything.
    coverage: Option<Coverage>,
    allowance: Allowance,
}

impl FileCall<'_> {
    fn serve(&self, request: FileRequest) -> Result<Reply> {
        let Self { guest, call, user, allowance, .. } = *self;
        match request {
            FileRequest::Read { path, offset, length } => {
                read::content(call, &self.absolute(&path), offset, length)?
            }
            FileRequest::Stat { path } => {
                return Ok(Reply::File { file: read::describe(&self.absolute(&path))? });
            }
            FileRequest::Resolve { path } => {
                let path = self.absolute(&path);
                let real = fs::canonicalize(&path).at(&path)?;
                let file = read::describe(&real)?;
                let name = real.into_os_string().into_vec();
                return Ok(Reply::File { file: FileInfo { name, ..file } });
            }
            FileRequest::List { path } => read::list(call, &self.absolute(&path))?,
            FileRequest::Walk { path, depth, skip } => {
                walk::entries(call, &self.absolute(&path), depth, &skip)?
            }
            FileRequest::ReadTexts { paths } => {
                walk::texts(call, paths, |name| self.absolute(name))?
            }
            FileRequest::CheckReadable { path } => {
                walk::check_readable(call, &self.absolute(&path))?
            }
            FileRequest::Edit { path, old, new } => {
                let path = self.target(&path, Follow::Yes)?;
                allowance.check(&path, new.len().saturating_sub(old.len()) as u64)?;
                Upload {
                    guest,
                    call,
                    user,
                    allowance,
                    path: &path,
                    attributes: Attributes::default(),
                }
                .rewrite(|| edit::edited(&path, &old, &new))?;
            }
            FileRequest::Write { path, how, mode, modified } => {
                self.write(&path, how, Attributes { mode, modified })?
            }
            FileRequest::MakeDir { path, mode, modified } => {
                let path = self.target(&path, Follow::Yes)?;
                let _changing = guest.changing();
                let _ordered = guest.uploads.in_order();
                fs::create_dir_all(&path).at(&path)?;
                Attributes { mode, modified }.set_at(&path).at(&path)?;
            }
            FileRequest::OpenUp { path } => return self.open_up(&path),
            FileRequest::Rename { from, to } => self.rename(&from, &to)?,
            FileRequest::Remove { path, recursive } => {
                let path = self.entry(&path)?;
                let _changing = guest.changing();
                let _ordered = guest.uploads.in_order();
                remove::remove(&path, recursive)?;
            }
            FileRequest::Clear { path } => {
                let path = self.target(&path, Follow::No)?;
                let _changing = guest.changing();
                remove::clear(user, &path)?;
            }
            FileRequest::Symlink { path, target, modified } => {
                replace_with(guest, &self.target(&path, Follow::No)?, |new| {
                    symlink(OsStr::from_bytes(&target), new)?;
                    Attributes { mode: None, modified: Some(modified) }.set_at(new)
                })?
            }
            FileRequest::HardLink { path, existing } => {
                replace_with(guest, &self.target(&path, Follow::No)?, |new| {
                    fs::hard_link(self.absolute(&existing), new)
                })?
            }
            FileRequest::Fifo { path, mode, modified } => {
                replace_with(guest, &self.target(&path, Follow::No)?, |new| {
                    sys::make_fifo(&c_path(new)?)?;
                    Attributes { mode: Some(mode), modified: Some(modified) }.set_at(new)
                })?
            }
        }
        Ok(Reply::Done)
    }

    fn absolute(&self, path: &[u8]) -> PathBuf {
        absolute(path, self.setup, self.user)
    }

    /// The real path of something that is about to change.
    fn target(&self, path: &[u8], follow: Follow) -> Result<PathBuf> {
        let real = resolve(&self.absolute(path), follow)?;
        if self.coverage.as_ref().is_some_and(|coverage| !coverage.covers(&real)) {
            return Err(Fault::new(FaultKind::NotSaved, format!("{real:?}")));
        }
        Ok(real)
    }

    /// The real path of something that is about to be removed or moved.
    fn entry(&self, path: &[u8]) -> Result<PathBuf> {
        paths::require_name(path)?;
        let real = self.target(path, Follow::No)?;
        let metadata = fs::symlink_metadata(&real).at(&real)?;
        if path.ends_with(b"/") && !metadata.is_dir() {
            return Err(Fault::new(FaultKind::WrongKind, format!("{real:?} is not a directory")));
        }
        Ok(real)
    }

    fn write(&self, path: &[u8], how: WriteMode, attributes: Attributes) -> Result<()> {
        if paths::names_directory(path) {
            return Err(not_a_file(&self.absolute(path)));
        }
        let follow = match how {
            WriteMode::Replace | WriteMode::Append => Follow::Yes,
            WriteMode::Unpack { .. } | WriteMode::Provision => Follow::No,
        };
        let Self { guest, call, user, allowance, .. } = *self;
        let path = self.target(path, follow)?;
        Upload { guest, call, user, allowance, path: &path, attributes }.receive(how)
    }

    fn open_up(&self, path: &[u8]) -> Result<Reply> {
        let path = self.target(path, Follow::Yes)?;
        let _changing = self.guest.changing();
        if !path.is_dir() {
            return fs::create_dir_all(&path).at(&path).map(|()| Reply::Done);
        }
        let file = read::describe(&path)?;
        if file.uid == self.user.uid {
            attributes::let_owner_in(&path, file.mode).at(&path)?;
        }
        Ok(Reply::File { file })
    }

    fn rename(&self, from: &[u8], to: &[u8]) -> Result<()> {
        let _changing = self.guest.changing();
        let _ordered = self.guest.uploads.in_order();
        let wants_directory = paths::names_directory(to);
        let (from, to) = (self.entry(from)?, self.target(to, Follow::No)?);
        if wants_directory && !fs::symlink_metadata(&from).at(&from)?.is_dir() {
            return Err(not_a_file(&to));
        }
        relocate::relocate(self.guest, self.call, self.user, &from, &to)
    }
}

fn not_a_file(path: &Path) -> Fault {
    Fault::new(FaultKind::WrongKind, format!("{path:?} names a directory; add the file's name"))
}
