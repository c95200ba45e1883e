//! Globs, read as the shell reads them.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use globset::GlobBuilder;
use holdover_guest::protocol::WORKSPACE;
use regex::bytes::{Regex, RegexBuilder};

use super::{Error, Result, printable};

const MAX_PATTERN: usize = 4096;
const MAX_PATTERNS: usize = 256;

/// The error for a glob or a regular expression.
pub fn invalid(pattern: &str, why: impl std::fmt::Display) -> Error {
    // The regex crate draws the pattern first, and gives the reason last.
    let why = why.to_string();
    let why = why.lines().next_back().unwrap_or_default().trim_start_matches("error: ");
    Error::InvalidPattern(format!("the pattern {pattern:.200?} is invalid: {}", printable(why)))
}

pub fn check_length(pattern: &str) -> Result<()> {
    match pattern.len() {
        1..=MAX_PATTERN => Ok(()),
        _ => Err(invalid(pattern, format_args!("it needs 1 to {MAX_PATTERN} bytes"))),
    }
}

/// POSIX's classes, which globset would take for lists of letters.
const CLASSES: [(&str, &str); 7] = [
    ("[:alnum:]", "0-9A-Za-z"),
    ("[:alpha:]", "A-Za-z"),
    ("[:digit:]", "0-9"),
    ("[:lower:]", "a-z"),
    ("[:space:]", " \t-\r"),
    ("[:upper:]", "A-Z"),
    ("[:xdigit:]", "0-9A-Fa-f"),
];

/// A folder, which the sandbox looks up as it does any path, and a pattern for what is under it.
pub struct Glob {
    /// The parts that come before the first wildcard.
    pub folder: PathBuf,
    /// How many levels under the folder a match can be.
    pub depth: u32,
    rest: String,
    regex: Regex,
}

impl Glob {
    pub fn new(pattern: &str) -> Result<Self> {
        let plain = pattern.find(['*', '?', '[', '{', '\\']).unwrap_or(pattern.len());
        let (folder, rest) =
            pattern.split_at(pattern[..plain].rfind('/').map_or(0, |slash| slash + 1));
        let parts: Vec<_> = rest.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        if parts.contains(&"..") {
            return Err(invalid(pattern, "`..` cannot follow a wildcard"));
        }
        let rest = parts.join("/");
        let spelt = CLASSES.iter().fold(rest.clone(), |rest, (name, set)| rest.replace(name, set));
        let glob = GlobBuilder::new(&spelt).literal_separator(true).empty_alternates(true).build();
        let glob = glob.map_err(|error| invalid(pattern, error.kind()))?;
        // To globset `?` is one byte, and to the shell one character.
        let pieces: Vec<_> =
            glob.regex().split("[^/]*").map(|piece| piece.replace("[^/]", "(?u:[^/])")).collect();
        let regex = RegexBuilder::new(&pieces.join("[^/]*")).dot_matches_new_line(true).build();
        Ok(Self {
            folder: folder.into(),
            depth: if rest.contains("**") { u32::MAX } else { parts.len() as u32 },
            regex: regex.map_err(|_| invalid(pattern, "it is too complex"))?,
            rest,
        })
    }

    /// Takes a path relative to the folder. A pattern also stands for itself, as `app/[id].tsx` does.
    pub fn matches(&self, path: &Path) -> bool {
        let path = path.as_os_str().as_bytes();
        self.regex.is_match(path) || path == self.rest.as_bytes()
    }
}

/// Picks paths by globs, each of which also stands for all that is under a folder that it matches.
#[derive(Default)]
pub struct PathFilter {
    /// Nothing but what is under this is picked.
    within: PathBuf,
    /// What relative globs start from.
    base: PathBuf,
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
}

struct Pattern {
    target: Target,
    is_for_folders: bool,
}

enum Target {
    Name(Glob),
    Path(Glob),
}

impl Target {
    fn new(base: &Path, text: &str) -> Result<Self> {
        check_length(text)?;
        let name = text.trim_end_matches('/');
        if !name.contains('/') && !matches!(name, "" | ".") {
            return Glob::new(name).map(Self::Name);
        }
        let glob = Glob::new(text.strip_suffix("/**").unwrap_or(name))?;
        if glob.folder.components().any(|part| part == Component::ParentDir) {
            return Err(invalid(text, "it cannot have `..`; give an absolute path"));
        }
        let base = if text.starts_with('/') { Path::new("/") } else { base };
        Ok(Self::Path(Glob { folder: base.join(&glob.folder), ..glob }))
    }

    fn matches(&self, base: &Path, path: &Path) -> bool {
        match self {
            // The base's own name, and those above it, do not count.
            Self::Name(glob) => {
                path.file_name().is_some_and(|name| glob.matches(name.as_ref()))
                    && !base.starts_with(path)
            }
            Self::Path(glob) => path.strip_prefix(&glob.folder).is_ok_and(|rest| {
                glob.rest.is_empty() || (!rest.as_os_str().is_empty() && glob.matches(rest))
            }),
        }
    }

    fn may_match_under(&self, path: &Path) -> bool {
        match self {
            Self::Name(_) => true,
            Self::Path(glob) => is_in_line(&glob.folder, path),
        }
    }
}

/// Whether one path is the other, or is under it.
fn is_in_line(one: &Path, other: &Path) -> bool {
    one.starts_with(other) || other.starts_with(one)
}

impl PathFilter {
    /// A glob with no `/` but at its end matches names. Any other is absolute, or relative to the
    /// `folder`, or without one to the workspace.
    pub fn new(folder: Option<&Path>, include: &[String], exclude: &[String]) -> Result<Self> {
        if include.len() + exclude.len() > MAX_PATTERNS {
            return Err(Error::InvalidPattern(format!("give at most {MAX_PATTERNS} globs")));
        }
        let base = folder.unwrap_or(Path::new(WORKSPACE));
        let pattern = |text: &String| {
            let is_for_folders = text.ends_with('/') || text.ends_with("/**");
            Target::new(base, text).map(|target| Pattern { target, is_for_folders })
        };
        let parse = |texts: &[String]| texts.iter().map(pattern).collect::<Result<_>>();
        let within = folder.map(Path::to_owned).unwrap_or_default();
        Ok(Self { within, base: base.into(), include: parse(include)?, exclude: parse(exclude)? })
    }

    /// What the globs make of an absolute path, given what they made of its folder.
    pub fn judge(&self, path: &Path, is_folder: bool, folder: Verdict) -> Verdict {
        let matches = |pattern: &Pattern| {
            (is_folder || !pattern.is_for_folders) && pattern.target.matches(&self.base, path)
        };
        match folder {
            Verdict::Drop => Verdict::Drop,
            _ if !is_in_line(&self.within, path) || self.exclude.iter().any(matches) => {
                Verdict::Drop
            }
            Verdict::Keep => Verdict::Keep,
            _ if self.include.is_empty() || self.include.iter().any(matches) => Verdict::Keep,
            _ if self.include.iter().any(|pattern| pattern.target.may_match_under(path)) => {
                Verdict::LookInside
            }
            _ => Verdict::Drop,
        }
    }

    pub fn picks(&self, path: &Path, verdict: Verdict) -> bool {
        verdict == Verdict::Keep && !self.within.starts_with(path)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Keep,
    /// It is not picked, but something under it may be.
    LookInside,
    /// Neither it nor anything under it is picked.
    Drop,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_what_the_shell_matches() {
        for (pattern, folder, path, expected) in [
            ("./lib/*.py", "./lib/", "a.py", true),
            ("/workspace/lib/*.py", "/workspace/lib/", "deep/a.py", false),
            ("*//./a.py", "", "lib/a.py", true),
            ("caf?.txt", "", "café.txt", true),
            ("caf??.txt", "", "café.txt", false),
            ("v[[:digit:]]", "", "v7", true),
            ("a{,.bak}", "", "a", true),
            ("app/[id]/page.tsx", "app/", "[id]/page.tsx", true),
            ("**/*.py", "", "new\nline/a.py", true),
        ] {
            let glob = Glob::new(pattern).unwrap();
            assert_eq!(
                (glob.folder.to_str(), glob.matches(Path::new(path))),
                (Some(folder), expected),
                "{pattern}"
            );
        }
        assert!(Glob::new("*/../a").is_err());
    }

    #[test]
    fn a_filter_takes_names_paths_and_whole_folders() {
        for (include, exclude, path, expected) in [
            ("", ".git", "/workspace/lib/.git/HEAD", false),
            ("", ".git/", "/workspace/lib/.git/HEAD", false),
            ("", ".git", "/workspace/.gitignore", true),
            ("", ".git/**", "/workspace/.git/HEAD", false),
            ("", "**/test*/**", "/workspace/src/test_a.py", true),
            ("", "build/", "/workspace/scripts/build", true),
            ("", ".git/**", "/workspace/lib/.git/HEAD", true),
            ("", "**/.git/**", "/workspace/.git/HEAD", false),
            ("", "/tmp", "/tmp/a", false),
            ("", "/tmp", "/workspace/tmp/a", true),
            ("*.py", "", "/opt/deep/a.py", true),
            ("*.py", "", "/workspace/deep", false),
            ("w*", "", "/workspace/a", false),
            ("src/*.py", "", "/workspace/src/a.py", true),
            ("src/*.py", "", "/workspace/lib/src/a.py", false),
            ("./src", "*.pyc", "/workspace/src/deep/a.py", true),
            ("./src", "*.pyc", "/workspace/src/a.pyc", false),
            ("/workspace/**", "", "/workspace/a", true),
            (".", "", "/etc/passwd", false),
            (".", "", "/workspace/a", true),
            ("/", "", "/etc/passwd", true),
        ] {
            let list = |text: &str| Vec::from_iter(text.split_whitespace().map(String::from));
            let filter = PathFilter::new(None, &list(include), &list(exclude)).unwrap();
            let trail = Vec::from_iter(Path::new(path).ancestors());
            let verdict = trail.iter().rev().fold(Verdict::LookInside, |folder, step| {
                filter.judge(step, *step != Path::new(path), folder)
            });
            assert_eq!(
                filter.picks(Path::new(path), verdict),
                expected,
                "{include:?} {exclude:?} {path}"
            );
        }
    }
}
