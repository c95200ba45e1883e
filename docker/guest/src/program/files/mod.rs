//! File calls, done as the sandbox's user.

mod paths;
mod read;
mod walk;
mod write;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::Guest;
use super::call::Call;
use super::coverage::Coverage;
use super::fault::{Context, Result};
use super::users::User;
use crate::protocol::{Fault, FaultKind, FileRequest, Reply, WORKSPACE};
use paths::{Follow, absolute, resolve};
pub use write::{Uploads, temporary_prefix};

pub fn serve(guest: &Guest, call: &Call, request: FileRequest, ephemeral: bool) -> Result<Reply> {
    let setup = guest.setup();
    let user = User::resolve(&setup.user)?;
    let changes = !matches!(
        request,
        FileRequest::Read { .. }
            | FileRequest::Stat { .. }
            | FileRequest::List { .. }
            | FileRequest::Walk { .. }
            | FileRequest::ReadTexts { .. }
    );
    let coverage = (changes && !ephemeral).then(|| Coverage::now(&setup)).transpose()?;
    user.assume()?;
    // The real path of something that is about to change.
    let target = |path: &[u8], follow| {
        let real = resolve(&absolute(path), follow)?;
        if coverage.as_ref().is_some_and(|coverage| !coverage.covers(&real)) {
            return Err(Fault::new(FaultKind::NotSaved, format!("{real:?}")));
        }
        Ok(real)
    };

    match request {
        FileRequest::Read { path, offset, length } => {
            read::content(call, &absolute(&path), offset, length)?
        }
        FileRequest::Stat { path } => {
            return Ok(Reply::File { file: read::describe(&absolute(&path))? });
        }
        FileRequest::List { path } => read::list(call, &absolute(&path))?,
        FileRequest::Walk { path, depth, skip } => {
            walk::entries(call, &absolute(&path), depth, &skip)?
        }
        FileRequest::ReadTexts { paths } => walk::texts(call, paths)?,
        FileRequest::Edit { path, old, new } => {
            let path = target(&path, Follow::Yes)?;
            write::Upload { guest, call, user: &user, path: &path, mode: None, modified: None }
                .edit(&old, &new)?;
        }
        FileRequest::Write { path, how, mode, modified } => {
            if path.ends_with(b"/") {
                return Err(Fault::new(
                    FaultKind::WrongKind,
                    format!("{:?} names a directory", absolute(&path)),
                ));
            }
            let path = target(&path, Follow::Yes)?;
            write::Upload { guest, call, user: &user, path: &path, mode, modified }.receive(how)?;
        }
        FileRequest::MakeDir { path, mode, modified } => {
            let path = target(&path, Follow::Yes)?;
            let _changing = guest.changing();
            fs::create_dir_all(&path).at(&path)?;
            write::set_attributes(&path, mode, modified)?;
        }
        FileRequest::Rename { from, to } => {
            let (from, to) = (target(&from, Follow::No)?, target(&to, Follow::No)?);
            let _changing = guest.changing();
            let _ordered = guest.uploads.in_order();
            fs::symlink_metadata(&from).at(&from)?;
            paths::make_parents(&to)?;
            fs::rename(&from, &to).context(format_args!("moving {from:?} to {to:?}"))?;
        }
        FileRequest::Remove { path, recursive } => {
            let path = target(&path, Follow::No)?;
            let _changing = guest.changing();
            let _ordered = guest.uploads.in_order();
            remove(&path, recursive)?;
        }
        FileRequest::Link { path, target: to, hard } => {
            let path = target(&path, Follow::No)?;
            let _changing = guest.changing();
            write::replace_with(guest, &path, |temporary| match hard {
                true => fs::hard_link(absolute(&to), temporary),
                false => symlink(OsStr::from_bytes(&to), temporary),
            })?;
        }
    }
    Ok(Reply::Done)
}

fn remove(path: &Path, recursive: bool) -> Result<()> {
    // Removing one of these would empty it, and only then fail.
    if path == Path::new("/") || path == Path::new(WORKSPACE) {
        return Err(Fault::new(
            FaultKind::Invalid,
            format!("{path:?} cannot be removed; remove what is in it"),
        ));
    }
    match (fs::symlink_metadata(path).at(path)?.is_dir(), recursive) {
        (true, true) => fs::remove_dir_all(path),
        (true, false) => fs::remove_dir(path),
        (false, _) => fs::remove_file(path),
    }
    .at(path)
}
