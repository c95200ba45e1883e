//! Globs, read as the shell reads them.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;
use regex::bytes::{Regex, RegexBuilder};

use super::invalid;
use crate::model::Result;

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
}
