//! Finds files by name and by content. The host does the matching, so the image needs no tools.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};
use holdover_guest::protocol::{self, FileRequest, Output};
use regex::bytes::{Regex, RegexBuilder};

use super::{Port, Sandbox, bytes_of};
use crate::channel::{Call, Incoming};
use crate::error::printable;
use crate::runtime::Bridge;
use crate::{Error, FileErrorKind, Result};

const MAX_RESULTS: usize = 10_000;
const MAX_PATTERN: usize = 4096;
/// A longer line is searched in pieces of this size.
const MAX_LINE: usize = 1 << 20;
/// How much of a matching line is given.
const SHOWN: usize = 400;

/// Results, in order of path.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Found<T> {
    /// At most as many as were asked for.
    pub items: Vec<T>,
    /// Whether there are more.
    pub truncated: bool,
}

impl<T> Found<T> {
    fn new() -> Self {
        Self { items: Vec::new(), truncated: false }
    }

    fn add(&mut self, limit: usize, item: impl FnOnce() -> T) {
        self.truncated = self.items.len() >= limit;
        self.items.extend((!self.truncated).then(item));
    }
}

/// A line that a [`Search`] found.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Match {
    /// Its file.
    pub path: PathBuf,
    /// Its number, from 1.
    pub line: u64,
    /// The line, or of a long one 400 bytes around the match.
    pub text: String,
}

/// What [`Sandbox::search`] looks for.
#[derive(Debug, Clone)]
#[must_use]
pub struct Search {
    pattern: String,
    path: PathBuf,
    glob: Option<String>,
    ignore_case: bool,
    limit: usize,
}

impl Search {
    /// Lines that match a regular expression, in the syntax of the `regex` crate.
    pub fn regex(pattern: impl Into<String>) -> Self {
        Self {
            pattern: pattern.into(),
            path: PathBuf::new(),
            glob: None,
            ignore_case: false,
            limit: 200,
        }
    }

    /// Lines that hold this text.
    pub fn literal(text: &str) -> Self {
        Self::regex(regex::escape(text))
    }

    /// The folder or the file to search, if not `/workspace`.
    pub fn path(self, path: impl AsRef<Path>) -> Self {
        Self { path: path.as_ref().to_owned(), ..self }
    }

    /// Only the files under the folder that match. A glob with no `/` is matched against names.
    pub fn glob(self, glob: impl Into<String>) -> Self {
        Self { glob: Some(glob.into()), ..self }
    }

    /// Whether capital and small letters count as the same.
    pub fn ignore_case(self, ignore_case: bool) -> Self {
        Self { ignore_case, ..self }
    }

    /// The most lines to give, up to 10,000, instead of 200.
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }
}

fn invalid(pattern: &str, why: impl std::fmt::Display) -> Error {
    // The regex crate draws the pattern first, and gives the reason last.
    let why = why.to_string();
    let why = why.lines().next_back().unwrap_or_default().trim_start_matches("error: ");
    Error::InvalidPattern(format!("the pattern {pattern:.200?} is invalid: {}", printable(why)))
}

fn check(pattern: &str, limit: usize) -> Result<()> {
    if pattern.is_empty() || pattern.len() > MAX_PATTERN {
        Err(invalid(pattern, format_args!("it needs 1 to {MAX_PATTERN} bytes")))
    } else if !(1..=MAX_RESULTS).contains(&limit) {
        Err(Error::InvalidRequest(format!("`limit` must be between 1 and {MAX_RESULTS}")))
    } else {
        Ok(())
    }
}

fn compile_glob(pattern: &str) -> Result<GlobMatcher> {
    // globset panics on a glob that is too complex for its regex, so that is tried here first.
    let glob = GlobBuilder::new(pattern)
        .literal_separator(true)
        .build()
        .map_err(|error| invalid(pattern, error.kind()))?;
    Regex::new(glob.regex()).map_err(|_| invalid(pattern, "it is too complex"))?;
    Ok(glob.compile_matcher())
}

fn path_of(name: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(name))
}

/// The next entries of a walk, or `None` at its end.
fn next_entries(bridge: &Bridge, walk: &mut Call) -> Result<Option<Vec<protocol::FileInfo>>> {
    match bridge.wait(walk.next())? {
        Incoming::Output(Output::Files { files })
            if files.iter().all(|file| file.name.len() < 4096) =>
        {
            Ok(Some(files))
        }
        Incoming::Reply(_) => Ok(None),
        Incoming::Output(_) => Err(Error::unexpected_answer()),
    }
}

impl Sandbox {
    /// At most `limit` of the paths that match a glob, such as `src/**/*.{rs,toml}`. `*` stays
    /// within one folder and `**` crosses them. Symlinks are listed and not followed.
    pub async fn glob(&self, pattern: &str, limit: usize) -> Result<Found<PathBuf>> {
        check(pattern, limit)?;
        let (port, pattern) = (self.port.clone(), pattern.to_owned());
        self.call(
            self.lease.holdover.io().blocking(move |bridge| glob(bridge, &port, &pattern, limit)),
        )
        .await
    }

    /// The lines that match, in every readable text file. `.git` folders are left out.
    pub async fn search(&self, search: Search) -> Result<Found<Match>> {
        check(&search.pattern, search.limit)?;
        search.glob.iter().try_for_each(|glob| check(glob, search.limit))?;
        let port = self.port.clone();
        self.call(self.lease.holdover.io().blocking(move |bridge| search.run(bridge, &port))).await
    }
}

fn glob(bridge: &Bridge, port: &Port, pattern: &str, limit: usize) -> Result<Found<PathBuf>> {
    let pattern = pattern.trim_end_matches('/');
    let plain = pattern.find(['*', '?', '[', '{', '\\']).unwrap_or(pattern.len());
    let (folder, rest) = pattern.split_at(pattern[..plain].rfind('/').map_or(0, |slash| slash + 1));
    let matcher = compile_glob(rest)?;
    let depth = if rest.contains("**") { u32::MAX } else { rest.split('/').count() as u32 };
    let mut walk = bridge.wait(port.file(FileRequest::Walk {
        path: bytes_of(folder)?,
        depth,
        skip: Vec::new(),
    }))?;
    let mut found = Found::new();
    while !found.truncated {
        let entries = match next_entries(bridge, &mut walk) {
            Ok(Some(entries)) => entries,
            Ok(None)
            | Err(Error::File {
                kind: FileErrorKind::NotFound | FileErrorKind::WrongKind, ..
            }) => break,
            Err(error) => return Err(error),
        };
        for path in
            entries.iter().map(|entry| path_of(&entry.name)).filter(|path| matcher.is_match(path))
        {
            found.add(limit, || Path::new(folder).join(path));
        }
    }
    Ok(found)
}

impl Search {
    fn run(&self, bridge: &Bridge, port: &Port) -> Result<Found<Match>> {
        let regex = RegexBuilder::new(&self.pattern).case_insensitive(self.ignore_case).build();
        let regex = regex.map_err(|error| invalid(&self.pattern, error))?;
        let only = self
            .glob
            .as_ref()
            .map(|glob| {
                if glob.contains('/') {
                    compile_glob(glob)
                } else {
                    compile_glob(&format!("**/{glob}"))
                }
            })
            .transpose()?;
        let mut scanner = Scanner {
            regex,
            limit: self.limit,
            found: Found::new(),
            path: PathBuf::new(),
            number: 1,
            line: Vec::new(),
        };
        let request = FileRequest::Walk {
            path: bytes_of(self.path.join("."))?,
            depth: u32::MAX,
            skip: vec![b".git".to_vec()],
        };
        let mut walk = bridge.wait(port.file(request))?;
        while !scanner.found.truncated {
            let entries = match next_entries(bridge, &mut walk) {
                Ok(Some(entries)) => entries,
                Ok(None) => break,
                Err(Error::File { kind: FileErrorKind::WrongKind, .. }) => {
                    scanner.scan(bridge, port, vec![bytes_of(&self.path)?])?;
                    break;
                }
                Err(error) => return Err(error),
            };
            let files = entries
                .iter()
                .filter(|entry| entry.kind == protocol::FileKind::File)
                .map(|entry| path_of(&entry.name));
            let wanted = files.filter(|path| only.as_ref().is_none_or(|only| only.is_match(path)));
            scanner.scan(
                bridge,
                port,
                wanted.map(|path| bytes_of(self.path.join(path))).collect::<Result<_>>()?,
            )?;
        }
        Ok(scanner.found)
    }
}

struct Scanner {
    regex: Regex,
    limit: usize,
    found: Found<Match>,
    path: PathBuf,
    number: u64,
    /// The part of the current line that has arrived.
    line: Vec<u8>,
}

impl Scanner {
    fn scan(&mut self, bridge: &Bridge, port: &Port, paths: Vec<Vec<u8>>) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        let mut texts = bridge.wait(port.file(FileRequest::ReadTexts { paths }))?;
        while !self.found.truncated {
            match bridge.wait(texts.next())? {
                Incoming::Output(Output::Files { files }) => {
                    self.end_file();
                    let file = files
                        .first()
                        .filter(|file| file.name.len() < 4096)
                        .ok_or_else(Error::unexpected_answer)?;
                    (self.path, self.number) = (path_of(&file.name).to_owned(), 1);
                }
                Incoming::Output(Output::Data { bytes }) => self.feed(&bytes),
                Incoming::Output(_) => return Err(Error::unexpected_answer()),
                Incoming::Reply(_) => break,
            }
        }
        self.end_file();
        Ok(())
    }

    fn feed(&mut self, bytes: &[u8]) {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', bytes) {
            self.line.extend_from_slice(&bytes[start..end]);
            self.line.pop_if(|byte| *byte == b'\r');
            self.match_line();
            (start, self.number) = (end + 1, self.number + 1);
        }
        self.line.extend_from_slice(&bytes[start..]);
        if self.line.len() >= MAX_LINE {
            self.match_line();
        }
    }

    fn end_file(&mut self) {
        if !self.line.is_empty() {
            self.match_line();
        }
    }

    fn match_line(&mut self) {
        let is_known = |last: &Match| last.line == self.number && last.path == self.path;
        if let Some(found) =
            self.regex.find(&self.line).filter(|_| !self.found.items.last().is_some_and(is_known))
        {
            let start =
                found.start().saturating_sub(SHOWN / 4).min(self.line.len().saturating_sub(SHOWN));
            let shown = &self.line[start..self.line.len().min(start + SHOWN)];
            self.found.add(self.limit, || Match {
                path: self.path.clone(),
                line: self.number,
                text: String::from_utf8_lossy(shown).into_owned(),
            });
        }
        self.line.clear();
    }
}
