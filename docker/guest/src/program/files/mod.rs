//! File calls, done as the sandbox's user, so that the kernel allows what it allows their shell.

mod attributes;
mod details;
pub mod items;
mod paths;
mod read;
mod relocate;
mod remove;
mod temporary;
mod unpack;
mod walk;
mod watch;
mod write;

use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::Guest;
use super::call::Call;
use super::coverage::Coverage;
use super::disk_watch::{self, Allowance};
use super::fault::{Context, Result};
use super::users::User;
use crate::protocol::edit::{MAX_EDITED, edited};
use crate::protocol::{
    Fault, FaultKind, FileInfo, FileRequest, Output, Reply, Setup, WORKSPACE, names_directory,
    require_name,
};
use attributes::{Attributes, open_directory};
pub use paths::absolute;
use paths::{Follow, resolve};
pub use relocate::fill_workspace;
pub use temporary::{Uploads, temporary_prefix};
use write::Upload;

pub fn serve(
    guest: &Guest,
    call: &Call,
    request: FileRequest,
    ephemeral: bool,
    user: Option<String>,
) -> Result<Reply> {
    let setup = guest.setup();
    let user = User::resolve(user.as_ref().unwrap_or(&setup.user))?;
    if let FileRequest::Watch { path, recursive } = &request {
        return watch::serve(call, &setup, &user, &absolute(path, &setup, &user), *recursive)
            .map(|()| Reply::Done);
    }
    let changes = !matches!(
        request,
        FileRequest::Read { .. }
            | FileRequest::Stat { .. }
            | FileRequest::Resolve { .. }
            | FileRequest::List { .. }
            | FileRequest::Walk { .. }
            | FileRequest::Describe { .. }
            | FileRequest::ReadTexts { .. }
            | FileRequest::Pack { .. }
    );
    let coverage = (changes && !ephemeral).then(|| Coverage::now(&setup)).transpose()?;
    user.assume()?;
    FileCall { guest, call, setup: &setup, user: &user, coverage }.serve(request)
}

struct FileCall<'a> {
    guest: &'a Guest,
    call: &'a Call,
    setup: &'a Setup,
    user: &'a User,
    /// The paths that the call may change. `None` allows all.
    coverage: Option<Coverage>,
}

impl FileCall<'_> {
    fn serve(&self, request: FileRequest) -> Result<Reply> {
        let Self { guest, call, .. } = *self;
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
                let send = |files| call.send(Output::Files { files });
                walk::entries(call, &self.absolute(&path), depth, &skip, send)?
            }
            FileRequest::Describe { path, depth } => {
                details::describe(call, &self.absolute(&path), depth)?
            }
            FileRequest::ReadTexts { paths, needles } => {
                walk::texts(call, paths, &needles, |name| self.absolute(name))?
            }
            FileRequest::Pack { path, skip_unreadable } => {
                walk::pack(call, &self.absolute(&path), skip_unreadable)?
            }
            FileRequest::Unpack { path, source } => {
                unpack::unpack(self, &self.absolute(&path), source)?
            }
            FileRequest::Edit { path, old, new } => {
                let path = self.target(&self.absolute(&path), Follow::Yes)?;
                let allowance = disk_watch::admit_write(guest);
                allowance.check(&path, new.len().saturating_sub(old.len()) as u64)?;
                let upload = self.upload(&path, Attributes::default(), allowance);
                upload.rewrite(|| {
                    let mut text = Vec::new();
                    read::open(&path)?
                        .0
                        .take(MAX_EDITED as u64 + 1)
                        .read_to_end(&mut text)
                        .at(&path)?;
                    edited(&path, text, &old, &new, super::sys::find)
                })?;
            }
            FileRequest::Write { path, .. } if names_directory(&path) => {
                return Err(not_a_file(&self.absolute(&path)));
            }
            FileRequest::Write { path, how, mode, modified, attributes } => {
                let path = self.target(&self.absolute(&path), Follow::Yes)?;
                let allowance = disk_watch::admit_write(guest);
                self.upload(&path, Attributes { mode, modified }, allowance).receive(how)?;
                attributes.map_or(Ok(()), |all| details::set_attributes(&path, &all))?
            }
            FileRequest::MakeDir { path } => {
                let path = self.target(&self.absolute(&path), Follow::Yes)?;
                let _locked = guest.changing_files();
                fs::create_dir_all(&path).at(&path)?;
            }
            FileRequest::Rename { from, to } => self.rename(&from, &to)?,
            FileRequest::Remove { path, recursive } => {
                let path = self.entry(&path)?;
                let _locked = guest.changing_files();
                remove::remove(&path, recursive)?;
            }
            FileRequest::Watch { .. } => unreachable!("it is served before the user is assumed"),
            FileRequest::Clear { path } => self.clear(&self.absolute(&path))?,
        }
        Ok(Reply::Done)
    }

    fn absolute(&self, path: &[u8]) -> PathBuf {
        absolute(path, self.setup, self.user)
    }

    /// The real path of something that is about to change.
    fn target(&self, path: &Path, follow: Follow) -> Result<PathBuf> {
        let real = resolve(path, follow)?;
        if self.coverage.as_ref().is_some_and(|coverage| !coverage.covers(&real)) {
            return Err(Fault::new(FaultKind::NotSaved, format!("{real:?}")));
        }
        Ok(real)
    }

    /// The real path of something that is about to be removed or moved.
    fn entry(&self, path: &[u8]) -> Result<PathBuf> {
        require_name(path)?;
        let real = self.target(&self.absolute(path), Follow::No)?;
        let metadata = fs::symlink_metadata(&real).at(&real)?;
        if path.ends_with(b"/") && !metadata.is_dir() {
            return Err(Fault::new(FaultKind::WrongKind, format!("{real:?} is not a directory")));
        }
        Ok(real)
    }

    fn upload<'a>(
        &'a self,
        path: &'a Path,
        attributes: Attributes,
        allowance: Allowance,
    ) -> Upload<'a> {
        Upload { guest: self.guest, call: self.call, user: self.user, allowance, path, attributes }
    }

    fn clear(&self, path: &Path) -> Result<()> {
        let _changing = self.guest.changing();
        let above = path.ancestors().skip(1).filter(|above| above.starts_with(WORKSPACE));
        for directory in Vec::from_iter(above).into_iter().rev() {
            open_directory(self.user, &self.target(directory, Follow::Yes)?)?;
        }
        let path = self.target(path, Follow::No)?;
        match remove::clear(self.user, &path) {
            Err(fault) if fault.kind != FaultKind::NotFound => Err(fault),
            _ => open_directory(self.user, &path).map(drop),
        }
    }

    fn rename(&self, from: &[u8], to: &[u8]) -> Result<()> {
        let _locked = self.guest.changing_files();
        let wants_directory = names_directory(to);
        let (from, to) = (self.entry(from)?, self.target(&self.absolute(to), Follow::No)?);
        if wants_directory && !fs::symlink_metadata(&from).at(&from)?.is_dir() {
            return Err(not_a_file(&to));
        }
        relocate::relocate(self.guest, self.call, self.user, &from, &to)
    }
}

fn not_a_file(path: &Path) -> Fault {
    Fault::new(FaultKind::WrongKind, format!("{path:?} names a directory; add the file's name"))
}
