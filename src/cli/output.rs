//! Writes listings and downloads.

use std::io::Write;
use std::path::{Path, PathBuf};

use futures_util::TryStreamExt;
use reqwest::Response;
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncWrite, AsyncWriteExt};

use super::args::Format;
use super::client::broken;
use super::{Failure, Outcome};
use crate::model::printable;
use crate::server::rest::wire::Encoding;

pub fn print(bytes: impl AsRef<[u8]>) -> Outcome {
    let mut stdout = std::io::stdout().lock();
    stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()).map_err(Failure::writing_output)
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value
        .map(|value| value.to_string())
        .filter(|text| !text.is_empty())
        .unwrap_or_else(|| "-".into())
}

pub fn time(time: std::time::SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

/// A JSON value as plain text.
pub fn text(value: &serde_json::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Output that was asked for in base64.
pub fn decode(data: String) -> Outcome<Vec<u8>> {
    Encoding::Base64.decode("data", data).map_err(Failure::Refused)
}

impl Format {
    /// Prints `value` as JSON if that was asked for, and otherwise `rows` under `header`.
    pub fn show<const N: usize>(
        self,
        value: &impl Serialize,
        header: Option<[&str; N]>,
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Outcome {
        if self.json {
            let json = serde_json::to_string_pretty(value).map_err(|error| failure!("{error}"))?;
            return print(json + "\n");
        }
        let header = header.map(|header| header.map(String::from));
        let rows: Vec<[String; N]> =
            header.into_iter().chain(rows).map(|row| row.map(|cell| printable(&cell))).collect();
        let widths: [usize; N] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60)
        });
        let line = |row: &[String; N]| {
            let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
            format!("{}\n", cells.collect::<String>().trim_end())
        };
        print(rows.iter().map(line).collect::<String>())
    }
}

pub async fn write_all(out: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> std::io::Result<()> {
    out.write_all(bytes).await?;
    out.flush().await
}

/// Writes a download to standard output, or to a file that appears only once it is whole.
pub async fn save(mut response: Response, path: Option<&Path>) -> Outcome {
    let Some(path) = path.filter(|path| *path != Path::new("-")) else {
        let mut stdout = tokio::io::stdout();
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            write_all(&mut stdout, &chunk).await.map_err(Failure::writing_output)?;
        }
        return Ok(());
    };
    let failed = Failure::at(path);
    let real = std::fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let existing = std::fs::metadata(path).ok();
    // Such as /dev/stdout, which must be written to and not replaced.
    let is_special = existing.as_ref().is_some_and(|existing| !existing.is_file());
    let name = format!(".holdover-{}", crate::support::runtime::random_id());
    let partial = (!is_special).then(|| Partial(real.with_file_name(name)));
    let written = partial.as_ref().map_or(path, |partial| &partial.0);
    let mut file = tokio::fs::File::create(written).await.map_err(&failed)?;
    if let Some(existing) = existing.filter(|_| !is_special) {
        file.set_permissions(existing.permissions()).await.map_err(&failed)?;
    }
    while let Some(chunk) = response.chunk().await.map_err(broken)? {
        file.write_all(&chunk).await.map_err(&failed)?;
    }
    file.flush().await.map_err(&failed)?;
    let Some(partial) = partial else { return Ok(()) };
    file.sync_all().await.and_then(|()| std::fs::rename(&partial.0, real)).map_err(failed)
}

struct Partial(PathBuf);

impl Drop for Partial {
    fn drop(&mut self) {
        // Once the download is whole, it has been renamed.
        drop(std::fs::remove_file(&self.0));
    }
}

/// A file, or standard input, as a request's body.
pub async fn upload(path: Option<&Path>) -> Outcome<reqwest::Body> {
    let stream = |input: Box<dyn tokio::io::AsyncRead + Send + Unpin>| {
        reqwest::Body::wrap_stream(tokio_util::io::ReaderStream::with_capacity(input, 256 << 10))
    };
    match path.filter(|path| *path != Path::new("-")) {
        Some(path) if path.is_dir() => {
            Err(failure!("{path:?} is a folder; make a tar of it, or use `holdover cp`"))
        }
        Some(path) => {
            Ok(stream(Box::new(tokio::fs::File::open(path).await.map_err(Failure::at(path))?)))
        }
        None => Ok(stream(Box::new(tokio::io::stdin()))),
    }
}

/// Prints a sandbox's text for a terminal, with its control characters escaped.
pub async fn show_text(response: Response) -> Outcome {
    let chunks = response.bytes_stream().map_err(std::io::Error::other);
    let mut lines = tokio_util::io::StreamReader::new(chunks).split(b'\n');
    while let Some(line) = lines.next_segment().await.map_err(|error| failure!("{error}"))? {
        let cells = Vec::from_iter(String::from_utf8_lossy(&line).split('\t').map(printable));
        print(cells.join("\t") + "\n")?;
    }
    Ok(())
}
