//! Creates the data directory and its files, which only their owner may read.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::model::{Cause, Error, Result};

pub fn prepare(path: &Path) -> Result<()> {
    let prepare = || {
        private_dir(path)?;
        // Restrict only an empty folder, since others may use one such as /tmp. Our own files are
        // private either way.
        if fs::read_dir(path)?.next().is_none()
            && fs::metadata(path)?.permissions().mode() & 0o077 != 0
        {
            match fs::set_permissions(path, Permissions::from_mode(0o700)) {
                // A volume that another user owns and lets us write to.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                other => other?,
            }
        }
        Ok(())
    };
    prepare().map_err(|error| unusable(path, error))
}

pub fn unusable(path: &Path, error: io::Error) -> Error {
    let text = format!(
        "cannot use {path:?}: {error}; fix it, or set HOLDOVER_DATA_DIR to a folder that you can write"
    );
    Error::Settings(Cause::new(text, error))
}

pub fn private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn private_file(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// The files in a folder, by name. One that another process removes meanwhile is left out.
pub fn files_in(folder: &Path) -> io::Result<Vec<(String, fs::Metadata)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        match entry.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            file => files.push((entry.file_name().to_string_lossy().into_owned(), file?)),
        }
    }
    Ok(files)
}

/// Writes a private file so that a reader sees all of it or none.
pub fn replace_file(path: &Path, content: &[u8]) -> io::Result<()> {
    publish(path, content, |temporary| fs::rename(temporary, path))
}

/// Like [`replace_file`], except that a file which is already there stays.
#[cfg(any(feature = "server", feature = "postgres"))]
fn create_file(path: &Path, content: &[u8]) -> io::Result<()> {
    publish(path, content, |temporary| match fs::hard_link(temporary, path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => fs::remove_file(temporary),
    })
}

fn publish(
    path: &Path,
    content: &[u8],
    put_in_place: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let temporary = path.with_extension(crate::support::runtime::random_id());
    let written = private_file(&temporary).and_then(|mut file| {
        io::Write::write_all(&mut file, content)?;
        file.sync_all()?;
        put_in_place(&temporary)
    });
    // The first error is the one to report.
    written.inspect_err(|_| drop(fs::remove_file(&temporary)))
}

/// The path in a URL of the local scheme, or `default` if there is no URL.
pub fn local_path(
    key: &str,
    url: Option<&str>,
    [local, remote]: [&str; 2],
    default: PathBuf,
) -> Result<PathBuf> {
    let Some(url) = url else { return Ok(default) };
    let path = url.strip_prefix(local).filter(|path| path.starts_with('/'));
    path.map(PathBuf::from).ok_or_else(|| {
        Error::settings(format!(
            "the setting `{key}` must begin with {remote}, or be {local} and an absolute path"
        ))
    })
}

/// Reads a one-line file, and first creates it from `make` if it is missing.
#[cfg(any(feature = "server", feature = "postgres"))]
pub fn kept_line(path: &Path, make: impl FnOnce() -> String) -> Result<String> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            create_file(path, format!("{}\n", make()).as_bytes())
                .and_then(|()| fs::read_to_string(path))
        }
        read => read,
    };
    match text.map_err(|error| unusable(path, error))?.trim_start_matches('\u{feff}').trim() {
        "" => Err(Error::settings(format!("{path:?} is empty; delete it, and it is made again"))),
        line => Ok(line.to_owned()),
    }
}
