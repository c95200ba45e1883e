//! Counts the files that a save changes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use holdover_guest::protocol::WORKSPACE;

use crate::model::Result;
use crate::store::snapshot::tree::{Entries, Node};
use crate::store::snapshot::{ImagePaths, Reader};

/// Reads the list that [`ImagePaths::parse`] takes.
pub type ReadImagePaths<'a> = Box<dyn FnOnce() -> Result<Vec<u8>> + 'a>;

/// A snapshot does not list the image's files, so counting removed ones needs the image's listing.
#[derive(Default)]
pub struct Tally<'a> {
    pub changed_files: u64,
    /// Called when the paths are first needed, which in most saves is never.
    pub read_image: Option<ReadImagePaths<'a>>,
    image: ImagePaths,
}

impl Tally<'_> {
    fn image(&mut self) -> Result<&ImagePaths> {
        if let Some(read) = self.read_image.take() {
            self.image = ImagePaths::parse(&read()?);
        }
        Ok(&self.image)
    }

    /// What the image has in the directory at `path`.
    pub fn inherited_entries(&mut self, path: &Path) -> Result<Entries> {
        Ok(self.image()?.entries(path))
    }

    pub fn add(&mut self, files: u64) {
        self.changed_files = self.changed_files.saturating_add(files);
    }

    /// The files at and under `path`, the image's included.
    pub fn files(&mut self, reader: &mut Reader, path: &Path, node: &Node) -> Result<u64> {
        match node {
            Node::Inherited => Ok(self.image()?.files(path)),
            Node::Directory(directory)
                if !path.starts_with(WORKSPACE) && self.image()?.is_directory(path) =>
            {
                reader.entries(directory)?.iter().try_fold(0u64, |sum, (name, node)| {
                    let files = self.files(reader, &path.join(OsStr::from_bytes(name)), node)?;
                    Ok(sum.saturating_add(files))
                })
            }
            _ => Ok(node.totals().files),
        }
    }
}
