//! Reads and changes a part of a text file.

use std::path::Path;

use futures_util::TryStreamExt;
use holdover_guest::protocol::FileRequest;

use super::Sandbox;
use crate::model::{Error, Result, bytes_of};

const MAX_TEXT: usize = 1 << 20;

/// Some of a file's lines.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Lines {
    /// The lines with their endings, and U+FFFD for whatever is not UTF-8.
    pub text: String,
    /// Whether the file goes on after them.
    pub more: bool,
    /// Whether they were cut off at 1 MiB, perhaps in the middle of a line.
    pub truncated: bool,
}

impl Sandbox {
    /// At most `count` lines of a file, from line `first`. The first line is 1.
    /// [`Self::open_range`] reads by bytes.
    pub async fn read_lines(
        &self,
        path: impl AsRef<Path>,
        first: u64,
        count: u64,
    ) -> Result<Lines> {
        if first == 0 || count == 0 {
            return Err(Error::InvalidRequest(
                "the first line is 1, and at least one line must be asked for".into(),
            ));
        }
        let mut file = self.open(path).await?;
        let (mut lines, mut text, mut number) = (Lines::default(), Vec::new(), 1);
        'reading: while let Some(chunk) = file.try_next().await? {
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                if number >= first.saturating_add(count) {
                    lines.more = true;
                    break 'reading;
                } else if number >= first {
                    text.extend_from_slice(piece);
                }
                if text.len() > MAX_TEXT {
                    text.truncate(MAX_TEXT);
                    (lines.more, lines.truncated) = (true, true);
                    break 'reading;
                }
                number += u64::from(piece.ends_with(b"\n"));
            }
        }
        Ok(Lines { text: String::from_utf8_lossy(&text).into_owned(), ..lines })
    }

    /// Replaces `old` with `new` in a file of at most 16 MiB, as [`Self::write`] would. Unless the
    /// file has `old` exactly once, nothing changes and the error is [`Error::EditMismatch`].
    ///
    /// In a text file LF and CRLF match each other, and `new` gets the file's line endings. To
    /// change an ending, spell out its CR in `old`.
    pub async fn edit(
        &self,
        path: impl AsRef<Path>,
        old: impl AsRef<[u8]>,
        new: impl AsRef<[u8]>,
    ) -> Result<()> {
        if old.as_ref().is_empty() {
            return Err(Error::InvalidRequest(
                "the text to replace is empty; to make a file, write it".into(),
            ));
        }
        let request = FileRequest::Edit {
            path: bytes_of(path)?,
            old: old.as_ref().to_vec(),
            new: new.as_ref().to_vec(),
        };
        self.call(self.client.change(request)).await
    }
}
