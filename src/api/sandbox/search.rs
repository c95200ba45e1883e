//! Finds files by name and by content. The host does the matching, so the image needs no tools.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use holdover_guest::protocol::{self, FileKind, FileRequest, Output};
use regex::bytes::{Regex, RegexBuilder};
use regex_syntax::ParserBuilder;
use regex_syntax::hir::literal::{ExtractKind, Extractor};

use super::{Client, Sandbox};
use crate::guest::Incoming;
use crate::model::glob::{Glob, check_length, invalid};
use crate::model::{Error, FileErrorKind, Result, bytes_of};
use crate::support::runtime::Bridge;

const MAX_RESULTS: usize = 10_000;
/// A longer line is searched in pieces of this size.
const MAX_LINE: usize = 1 << 20;
/// How much of a matching line is given.
const SHOWN: usize = 400;
/// With more needles or shorter ones, looking for them costs the guest more than it saves.
const MAX_NEEDLES: usize = 8;
const SHORTEST_NEEDLE: usize = 3;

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

/// A line that a search found.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Match {
    /// Its file.
    #[serde(with = "crate::model::json")]
    #[cfg_attr(feature = "server", schema(value_type = String))]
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

    /// Only the files that match. A glob with no `/` is matched against names. Any other is a path
    /// as in the shell, absolute or relative to the folder.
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

fn check(pattern: &str, limit: usize) -> Result<()> {
    check_length(pattern)?;
    if !(1..=MAX_RESULTS).contains(&limit) {
        Err(Error::InvalidRequest(format!("`limit` must be between 1 and {MAX_RESULTS}")))
    } else {
        Ok(())
    }
}

fn path_of(name: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(name))
}

/// A path under `folder`, spelt so that a name that begins with `~` is not taken for a home.
fn under(folder: &Path, relative: &Path) -> PathBuf {
    if folder.as_os_str().is_empty() && relative.as_os_str().as_encoded_bytes().starts_with(b"~") {
        Path::new(".").join(relative)
    } else {
        folder.join(relative)
    }
}

impl Sandbox {
    /// At most `limit` of the paths that match a glob, such as `src/**/*.{rs,toml}`. `*` stays
    /// within one folder and `**` crosses them. Both match names that begin with a dot, and neither
    /// follows a symlink. A final `/` asks for folders only.
    pub async fn glob(&self, pattern: &str, limit: usize) -> Result<Found<PathBuf>> {
        check(pattern, limit)?;
        let (client, pattern) = (self.client.clone(), pattern.to_owned());
        self.call(
            self.lease.holdover.io().blocking(move |bridge| glob(bridge, &client, &pattern, limit)),
        )
        .await
    }

    /// The lines that match, in every readable text file. `.git` folders are left out.
    pub async fn search(&self, search: Search) -> Result<Found<Match>> {
        check(&search.pattern, search.limit)?;
        search.glob.iter().try_for_each(|glob| check(glob, search.limit))?;
        let client = self.client.clone();
        self.call(self.lease.holdover.io().blocking(move |bridge| search.run(bridge, &client)))
            .await
    }
}

/// `None` in place of the error for a folder that is not there, where a glob just matches nothing.
fn if_there<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::File { kind: FileErrorKind::NotFound | FileErrorKind::WrongKind, .. }) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// What a path leads to. Its name is the real, absolute path.
fn resolve(bridge: &Bridge, client: &Client, path: &Path) -> Result<protocol::FileInfo> {
    bridge.wait(client.describe(FileRequest::Resolve { path: bytes_of(path)? }))
}

fn glob(bridge: &Bridge, client: &Client, pattern: &str, limit: usize) -> Result<Found<PathBuf>> {
    let is_wanted = |path: &Path, kind| match kind {
        _ if !pattern.ends_with('/') => true,
        FileKind::Symlink => bridge.wait(client.stat(&path.join("."))).is_ok(),
        kind => kind == FileKind::Directory,
    };
    let mut found = Found::new();
    // These are in no folder's listing.
    if !pattern.contains(['*', '?', '[', '{', '\\'])
        && (Path::new(pattern).file_name().is_none() || pattern.ends_with("/.") || pattern == "~")
    {
        let path = Path::new(pattern);
        found.items.extend(if_there(bridge.wait(client.stat(path)))?.map(|_| path.to_owned()));
        return Ok(found);
    }
    let glob = Glob::new(pattern.trim_end_matches('/'))?;
    let request =
        FileRequest::Walk { path: bytes_of(&glob.folder)?, depth: glob.depth, skip: Vec::new() };
    let mut walk = bridge.wait(client.file(request))?;
    while !found.truncated
        && let Some(entries) = if_there(bridge.wait(walk.next_files()))?.flatten()
    {
        for entry in entries.iter().filter(|entry| glob.matches(path_of(&entry.name))) {
            let path = under(&glob.folder, path_of(&entry.name));
            if is_wanted(&path, entry.kind) {
                found.add(limit, || path);
            }
        }
    }
    Ok(found)
}

/// Where a search with a glob walks.
struct Start {
    /// The folder, spelt as the results' paths begin.
    folder: PathBuf,
    /// The part of it that the search is confined to.
    within: PathBuf,
}

impl Search {
    fn run(&self, bridge: &Bridge, client: &Client) -> Result<Found<Match>> {
        let regex = RegexBuilder::new(&self.pattern).case_insensitive(self.ignore_case).build();
        let regex = regex.map_err(|error| invalid(&self.pattern, error))?;
        let glob = Glob::new(&match self.glob.as_deref() {
            None => "**".into(),
            Some(name) if !name.contains('/') => format!("**/{name}"),
            Some(folder) if folder.ends_with('/') => format!("{folder}**"),
            Some(path) => path.into(),
        })?;
        let mut scanner = Scanner {
            regex,
            needles: needles(&self.pattern, self.ignore_case),
            limit: self.limit,
            found: Found::new(),
            path: PathBuf::new(),
            number: 1,
            line: Vec::new(),
        };
        let searched = resolve(bridge, client, &self.path)?;
        if searched.kind != FileKind::Directory {
            // A scan passes over what it cannot read, which here would look like no match.
            bridge.wait(client.read(&self.path, 0, Some(0)))?;
            scanner.scan(bridge, client, vec![bytes_of(&self.path)?])?;
            return Ok(scanner.found);
        }
        let start = self.start(bridge, client, &glob.folder, path_of(&searched.name));
        let Some(Start { folder, within }) = if_there(start)? else { return Ok(scanner.found) };
        let request = FileRequest::Walk {
            path: bytes_of(folder.join(&within).join("."))?,
            depth: glob.depth,
            skip: vec![b".git".to_vec()],
        };
        let shown = if within.as_os_str().is_empty() { &folder } else { &self.path };
        let mut walk = bridge.wait(client.file(request))?;
        while !scanner.found.truncated
            && let Some(entries) = if_there(bridge.wait(walk.next_files()))?.flatten()
        {
            let wanted = entries
                .iter()
                .filter(|entry| entry.kind == FileKind::File)
                .map(|entry| path_of(&entry.name))
                .filter(|path| glob.matches(&within.join(path)))
                .map(|path| bytes_of(under(shown, path)));
            scanner.scan(bridge, client, wanted.collect::<Result<_>>()?)?;
        }
        Ok(scanner.found)
    }

    /// However the glob spells its folder, the results are spelt from the search's own path, which
    /// leads to `real_path`.
    fn start(
        &self,
        bridge: &Bridge,
        client: &Client,
        folder: &Path,
        real_path: &Path,
    ) -> Result<Start> {
        let whole = |folder| Ok(Start { folder, within: PathBuf::new() });
        let is_home = folder.as_os_str().as_bytes().starts_with(b"~");
        let parts = || folder.components().filter(|part| *part != Component::CurDir);
        if !is_home && parts().all(|part| matches!(part, Component::Normal(_))) {
            return whole(under(&self.path, &parts().collect::<PathBuf>()));
        }
        let is_absolute = is_home || folder.is_absolute();
        let folder = if is_absolute { folder.to_owned() } else { self.path.join(folder) };
        let real_folder = resolve(bridge, client, &folder)?.name;
        let real_folder = path_of(&real_folder);
        match (real_folder.strip_prefix(real_path), real_path.strip_prefix(real_folder)) {
            (Ok(below), _) => whole(under(&self.path, below)),
            (_, Ok(within)) if !self.path.as_os_str().is_empty() && is_absolute => {
                Ok(Start { folder, within: within.to_owned() })
            }
            _ => whole(folder),
        }
    }
}

/// A few texts, of which every match has one, so that the guest need not send the files that have
/// none. It is empty if there are none such.
fn needles(pattern: &str, ignore_case: bool) -> Vec<Vec<u8>> {
    let parsed =
        ParserBuilder::new().utf8(false).case_insensitive(ignore_case).build().parse(pattern);
    let at = |end| {
        let all =
            Extractor::new().kind(end).limit_total(MAX_NEEDLES).extract(parsed.as_ref().ok()?);
        let shortest = all.min_literal_len().filter(|length| *length >= SHORTEST_NEEDLE)?;
        Some((shortest, Vec::from_iter(all.literals()?.iter().map(|it| it.as_bytes().to_vec()))))
    };
    at(ExtractKind::Prefix).max(at(ExtractKind::Suffix)).map(|(_, all)| all).unwrap_or_default()
}

struct Scanner {
    regex: Regex,
    needles: Vec<Vec<u8>>,
    limit: usize,
    found: Found<Match>,
    path: PathBuf,
    number: u64,
    /// The part of the current line that has arrived.
    line: Vec<u8>,
}

impl Scanner {
    fn scan(&mut self, bridge: &Bridge, client: &Client, paths: Vec<Vec<u8>>) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        let request = FileRequest::ReadTexts { paths, needles: self.needles.clone() };
        let mut texts = bridge.wait(client.file(request))?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_that_matches_has_a_needle() {
        let parts = [
            "abk",
            "ſtr",
            "b",
            "|",
            "?",
            "*",
            "+",
            "[ab]",
            "(?i)",
            "^",
            "$",
            r"\b",
            ".",
            "(kab|str)",
        ];
        let (mut random, mut checked) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..300 {
            let pattern = String::from_iter((0..4).filter_map(|_| random.choice(parts)));
            let ignore_case = random.bool();
            let needles = needles(&pattern, ignore_case);
            let regex = RegexBuilder::new(&pattern).case_insensitive(ignore_case).build();
            let (Ok(regex), false) = (regex, needles.is_empty()) else { continue };
            for _ in 0..200 {
                let words = ["abk", "AB\u{212a}", "ſtr", "STR", "str", "kab", "a", "b", " "];
                let line = String::from_iter((0..5).filter_map(|_| random.choice(words)));
                if regex.is_match(line.as_bytes()) {
                    let has = |it: &Vec<u8>| memchr::memmem::find(line.as_bytes(), it).is_some();
                    assert!(needles.iter().any(has), "{pattern} in {line}");
                    checked += 1;
                }
            }
        }
        assert!(checked > 500, "{checked}");
    }
}
