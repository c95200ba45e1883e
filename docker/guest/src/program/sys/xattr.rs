//! Lists, reads and writes extended attributes.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use super::{Dir, check, libc};
use crate::protocol::Meta;

const ENODATA: i32 = 61;

unsafe extern "C" {
    fn llistxattr(path: *const c_char, list: *mut c_char, size: usize) -> i64;
    fn lgetxattr(path: *const c_char, name: *const c_char, value: *mut c_void, size: usize) -> i64;
    fn lsetxattr(
        path: *const c_char,
        name: *const c_char,
        value: *const c_void,
        size: usize,
        flags: c_int,
    ) -> c_int;
    fn lremovexattr(path: *const c_char, name: *const c_char) -> c_int;
}

/// The attributes of one file.
#[derive(Clone, Copy)]
pub enum Xattrs<'a> {
    Of(&'a File),
    /// For a FIFO, since opening one wakes whoever waits at its other end.
    At(&'a Dir, &'a CStr),
    /// A final symlink is not followed.
    Named(&'a CStr),
}

impl Xattrs<'_> {
    /// Sorted. A filesystem without attributes has none.
    pub fn names(self) -> io::Result<Vec<Vec<u8>>> {
        let list = sized(|buffer| {
            let (list, size) = (buffer.as_mut_ptr().cast(), buffer.len());
            // SAFETY: `path` is a C string, and the kernel writes at most `size` bytes to `list`.
            self.call(
                |fd| unsafe { libc::flistxattr(fd, list, size) },
                |path| unsafe { llistxattr(path.as_ptr(), list, size) },
            )
        });
        let list = match list {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Vec::new(),
            other => other?,
        };
        let mut names: Vec<_> =
            list.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(Vec::from).collect();
        names.sort_unstable();
        Ok(names)
    }

    pub fn get(self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let name = CString::new(name)?;
        let value = sized(|buffer| {
            let (value, size) = (buffer.as_mut_ptr().cast(), buffer.len());
            // SAFETY: the names are C strings, and the kernel writes at most `size` bytes.
            self.call(
                |fd| unsafe { libc::fgetxattr(fd, name.as_ptr(), value, size) },
                |path| unsafe { lgetxattr(path.as_ptr(), name.as_ptr(), value, size) },
            )
        });
        match value {
            Err(error) if error.raw_os_error() == Some(ENODATA) => Ok(None),
            other => other.map(Some),
        }
    }

    pub fn set(self, name: &[u8], value: &[u8]) -> io::Result<()> {
        let (name, size, value) = (CString::new(name)?, value.len(), value.as_ptr().cast());
        // SAFETY: the names are C strings, and the kernel reads `size` bytes of `value`.
        self.call(
            |fd| unsafe { libc::fsetxattr(fd, name.as_ptr(), value, size, 0) },
            |path| unsafe { lsetxattr(path.as_ptr(), name.as_ptr(), value, size, 0) },
        )
        .map(drop)
    }

    /// Removes those that snapshots keep.
    pub fn clear(self) -> io::Result<()> {
        self.names()?
            .iter()
            .filter(|name| Meta::keeps_xattr(name))
            .try_for_each(|name| self.remove(name))
    }

    pub fn remove(self, name: &[u8]) -> io::Result<()> {
        let name = CString::new(name)?;
        // SAFETY: the names are C strings.
        self.call(
            |fd| unsafe { libc::fremovexattr(fd, name.as_ptr()) },
            |path| unsafe { lremovexattr(path.as_ptr(), name.as_ptr()) },
        )
        .map(drop)
    }

    fn call<T: Copy + Into<i64>>(
        self,
        by_descriptor: impl FnOnce(c_int) -> T,
        by_path: impl FnOnce(&CStr) -> T,
    ) -> io::Result<T> {
        match self {
            Self::Of(file) => check(by_descriptor(file.as_raw_fd())),
            Self::Named(path) => check(by_path(path)),
            Self::At(dir, name) => {
                let dir = format!("/proc/self/fd/{}/", dir.file().as_raw_fd());
                let path = CString::new([dir.as_bytes(), name.to_bytes()].concat())?;
                check(by_path(&path))
            }
        }
    }
}

/// Runs a call that, given an empty buffer, says how long a buffer it needs.
fn sized(call: impl Fn(&mut [u8]) -> io::Result<i64>) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; call(&mut [])? as usize];
    if !buffer.is_empty() {
        let length = call(&mut buffer)?;
        buffer.truncate(length as usize);
    }
    Ok(buffer)
}
