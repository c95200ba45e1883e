//! Finds the file that a hard link names, during a restore.
//!
//! Only a file's first name comes with its content. If a mount has since taken that name's place,
//! the file is written aside, so that its other names can still be linked to it.

use std::collections::HashMap;
use std::ffi::CString;
use std::io::{self, ErrorKind};

use std::path::{Path, PathBuf};

use super::index::component;
use crate::program::sys::{Dir, c_path};

/// The directory, at the top of a saved filesystem, for what is written aside.
pub struct Aside {
    pub name: CString,
    pub dir: Dir,
    path: PathBuf,
}

pub struct FirstNames {
    aside_name: String,
    pub aside: Option<Aside>,
    /// Where files and directories are that are not at their own path.
    moved: HashMap<PathBuf, PathBuf>,
}

impl FirstNames {
    /// No snapshot has a name that begins with `temporary_prefix`.
    pub fn new(temporary_prefix: &str) -> Self {
        Self { aside_name: format!("{temporary_prefix}aside"), aside: None, moved: HashMap::new() }
    }

    /// Gives the name in [`Self::aside`] under which to write `path`.
    pub fn set_aside(&mut self, top: &Dir, top_path: &Path, path: &Path) -> io::Result<CString> {
        let aside = match &mut self.aside {
            Some(aside) => aside,
            none => {
                let name = CString::new(self.aside_name.as_str())?;
                top.make_dir(&name)?;
                let (dir, path) = (top.child(&name)?, top_path.join(&self.aside_name));
                none.insert(Aside { name, dir, path })
            }
        };
        let name = CString::new(self.moved.len().to_string())?;
        self.moved.insert(path.to_owned(), aside.path.join(component(&name)));
        Ok(name)
    }

    /// Has later links to `first` go to `copy`.
    pub fn replace(&mut self, first: &Path, copy: &Path) {
        self.moved.insert(first.to_owned(), self.locate(copy));
    }

    /// Opens the directory that has `first`, however long its path, and gives its name there.
    pub fn open(&self, first: &Path) -> io::Result<(Dir, CString)> {
        let path = self.locate(first);
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidData)?;
        Ok((Dir::reach(parent)?, c_path(name)?))
    }

    fn locate(&self, path: &Path) -> PathBuf {
        let moved = path
            .ancestors()
            .find_map(|above| Some(self.moved.get(above)?.join(path.strip_prefix(above).ok()?)));
        moved.unwrap_or_else(|| path.to_owned())
    }
}
