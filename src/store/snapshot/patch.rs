//! Writes the difference between two snapshots as `git diff --binary` would.

mod binary;
mod hunks;

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sha1::{Digest, Sha1};

use super::tree::{Content, Leaf};
use super::{Node, Reader, read_file};
use crate::model::{Error, Result};

/// A larger file is given whole, as a binary one is, so that it need not be in memory.
const MAX_TEXT: u64 = 8 << 20;

/// git refuses a patch of this size.
const MAX_FILE: u64 = 1 << 30;

const NO_BLOB: &str = "0000000000000000000000000000000000000000";
const SYMLINK: u32 = 0o120_000;

/// A file or a symlink, as git sees it.
struct Blob {
    mode: u32,
    size: u64,
    node: Node,
}

impl Blob {
    /// git knows no directories and no pipes.
    fn of(node: &Node) -> Option<Self> {
        let Node::Leaf(Leaf { meta, content, .. }) = node else { return None };
        let (mode, size) = match content {
            Content::File { size, .. } if meta.mode & 0o100 != 0 => (0o100_755, *size),
            Content::File { size, .. } => (0o100_644, *size),
            Content::Symlink(target) => (SYMLINK, target.len() as u64),
            Content::Fifo => return None,
        };
        Some(Self { mode, size, node: node.clone() })
    }

    fn content(&self) -> Option<&Content> {
        if let Node::Leaf(leaf) = &self.node { Some(&leaf.content) } else { None }
    }

    fn write(&self, reader: &mut Reader, out: &mut impl Write) -> Result<()> {
        match self.content() {
            Some(Content::Symlink(target)) => out.write_all(target).map_err(Error::from_io),
            _ => read_file(reader, &self.node, out),
        }
    }

    /// Its id, and its content if that is text.
    fn examine(&self, reader: &mut Reader) -> Result<(String, Option<Vec<u8>>)> {
        let hasher = Sha1::new_with_prefix(format!("blob {}\0", self.size));
        let mut seen = Examiner { hasher, text: (self.size <= MAX_TEXT).then(Vec::new) };
        self.write(reader, &mut seen)?;
        let id = seen.hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok((id, seen.text))
    }
}

struct Examiner {
    hasher: Sha1,
    text: Option<Vec<u8>>,
}

impl Write for Examiner {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hasher.update(bytes);
        self.text.take_if(|_| memchr::memchr(0, bytes).is_some());
        self.text.iter_mut().for_each(|text| text.extend_from_slice(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The files of a patch. All are checked as they are added, since a stream cannot say why it broke off.
#[derive(Default)]
pub struct Patch(Vec<(PathBuf, [Option<Blob>; 2])>);

impl Patch {
    /// Adds the change to `path`, which the patch calls `name`.
    pub fn add(&mut self, path: &Path, name: &Path, nodes: [Option<&Node>; 2]) -> Result<()> {
        let refuse = |why| {
            Err(Error::InvalidRequest(format!(
                "a patch cannot have {path:?}, since {why}; exclude it"
            )))
        };
        let [old, new] = nodes.map(|node| node.and_then(Blob::of));
        if nodes.contains(&Some(&Node::Inherited)) {
            return refuse("one side of it is in the image, and in no snapshot");
        } else if old.iter().chain(&new).any(|blob| blob.size >= MAX_FILE) {
            return refuse("it has 1 GiB or more");
        }
        let pairs = match (old, new) {
            (None, None) => vec![],
            (Some(old), Some(new)) if (old.mode, old.content()) == (new.mode, new.content()) => {
                vec![]
            }
            (Some(old), Some(new)) if (old.mode == SYMLINK) != (new.mode == SYMLINK) => {
                vec![[Some(old), None], [None, Some(new)]]
            }
            (old, new) => vec![[old, new]],
        };
        self.0.extend(pairs.into_iter().map(|pair| (name.to_owned(), pair)));
        Ok(())
    }

    pub fn write(&self, reader: &mut Reader, out: &mut impl Write) -> Result<()> {
        self.0.iter().try_for_each(|(name, blobs)| write_file(reader, name, blobs, out))?;
        out.flush().map_err(Error::from_io)
    }
}

fn write_file(
    reader: &mut Reader,
    name: &Path,
    [old, new]: &[Option<Blob>; 2],
    out: &mut impl Write,
) -> Result<()> {
    let mut examine = |blob: &Option<Blob>| match blob {
        Some(blob) => blob.examine(reader),
        None => Ok((NO_BLOB.into(), Some(Vec::new()))),
    };
    let ((old_id, old_text), (new_id, new_text)) = (examine(old)?, examine(new)?);
    let [a, b] = ["a/", "b/"].map(|side| quoted(side, name));
    let (modes, same_mode) = match [old, new].map(|blob| blob.as_ref().map(|blob| blob.mode)) {
        [Some(old), Some(new)] if old != new => {
            (format!("old mode {old:o}\nnew mode {new:o}\n"), String::new())
        }
        [Some(old), None] => (format!("deleted file mode {old:o}\n"), String::new()),
        [None, Some(new)] => (format!("new file mode {new:o}\n"), String::new()),
        // Only its holes have moved.
        _ if old_id == new_id => return Ok(()),
        [mode, _] => (String::new(), format!(" {:o}", mode.unwrap_or_default())),
    };
    write!(out, "diff --git {a} {b}\n{modes}").map_err(Error::from_io)?;
    if old_id == new_id {
        return Ok(());
    }
    writeln!(out, "index {old_id}..{new_id}{same_mode}").map_err(Error::from_io)?;
    match (old_text, new_text) {
        // An empty file that comes or goes has no lines.
        (Some(before), Some(after)) if before == after => Ok(()),
        (Some(before), Some(after)) => {
            // The tab marks the end of a name that has spaces.
            let label = |blob: &Option<Blob>, name: String| match blob {
                Some(_) if name.contains(' ') => name + "\t",
                Some(_) => name,
                None => "/dev/null".into(),
            };
            let labels = writeln!(out, "--- {}\n+++ {}", label(old, a), label(new, b));
            labels.and_then(|()| hunks::write(&before, &after, out)).map_err(Error::from_io)
        }
        _ => {
            writeln!(out, "GIT binary patch").map_err(Error::from_io)?;
            // The second is for `git apply --reverse`.
            [new, old].into_iter().try_for_each(|blob| {
                binary::write_literal(blob.as_ref().map_or(0, |blob| blob.size), out, |content| {
                    blob.iter().try_for_each(|blob| blob.write(reader, content))
                })
            })
        }
    }
}

/// A name as git writes it: in quotes and with escapes, unless it is all printable ASCII.
fn quoted(side: &str, name: &Path) -> String {
    let name = name.as_os_str().as_bytes();
    let escape = |byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(*byte)),
        b' '..=b'~' => char::from(*byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    match name.iter().map(escape).collect::<String>() {
        text if text.len() == name.len() => format!("{side}{text}"),
        text => format!("\"{side}{text}\""),
    }
}
