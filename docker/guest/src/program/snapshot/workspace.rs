//! Gives a new container's workspace to the sandbox's user.

use std::ffi::CStr;
use std::io;
use std::path::Path;

use super::index::component;
use crate::program::coverage::Coverage;
use crate::program::fault::{Context, Result};
use crate::program::sys::Dir;
use crate::program::users::User;
use crate::protocol::{FileKind, Setup, WORKSPACE};

/// That includes whatever the image put there, and the directories that the engine made for mounts.
pub fn give_to_user(setup: &Setup) -> Result<()> {
    let user = User::resolve(&setup.user)?;
    let top = Dir::open(c"/workspace").context(WORKSPACE)?;
    top.set_owner(c".", user.uid, user.gid).context(WORKSPACE)?;
    if user.uid == 0 {
        return Ok(());
    }
    give_entries(&top, Path::new(WORKSPACE), &user, &Coverage::now(setup)?)
}

fn give_entries(dir: &Dir, path: &Path, user: &User, coverage: &Coverage) -> Result<()> {
    for name in dir.names().at(path)? {
        let path = path.join(component(&name));
        if !coverage.foreign.contains(&path)
            && let Some(child) = give(dir, &name, user).at(&path)?
        {
            give_entries(&child, &path, user, coverage)?;
        }
    }
    Ok(())
}

/// Changes an entry's owner, and opens it if it is a directory.
fn give(dir: &Dir, name: &CStr, user: &User) -> io::Result<Option<Dir>> {
    let stat = dir.stat(name)?;
    if stat.uid != user.uid {
        dir.set_owner(name, user.uid, user.gid)?;
    }
    (stat.kind() == FileKind::Directory).then(|| dir.child(name)).transpose()
}
