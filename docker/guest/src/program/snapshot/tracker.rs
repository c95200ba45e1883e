//! Keeps the index of the last snapshot, and scans for what differs from it.

use std::ffi::CStr;
use std::slice;

use super::aliases::Aliases;
use super::index::{self, Node};
use super::journal::{Changes, Dirty, Filesystem, Journal};
use super::scan::{Purpose, Scan};
use super::tally::Tally;
use super::writers::Writers;
use crate::program::fault::{Context, Result};
use crate::program::{Guest, coverage, files, warn};

#[derive(Default)]
enum Watching {
    #[default]
    NotYet,
    Journal(Box<Journal>),
    /// Every scan is a walk.
    Never,
}

#[derive(Default)]
pub struct Tracker {
    pub roots: Vec<Node>,
    /// By filesystem.
    tallies: [Tally; 2],
    /// Whether the index rests on the journal, and no walk has checked that since.
    pub is_unchecked: bool,
    /// Whether such a walk has found a change.
    pub has_found_change: bool,
    watching: Watching,
    aliases: Aliases,
    writers: Writers,
}

/// For each filesystem, a whole tree or a patch.
pub struct Scanned {
    pub roots: Vec<Node>,
    carried_over: [Changes; 2],
}

impl Tracker {
    pub fn set_index(&mut self, roots: Vec<Node>) {
        (self.tallies, self.roots) = Default::default();
        self.update(roots);
    }

    /// Filesystems that are not among `roots` leave the index.
    fn update(&mut self, roots: Vec<Node>) {
        let (mut before, tallies) =
            (std::mem::take(&mut self.roots), std::mem::take(&mut self.tallies));
        for new in roots {
            let filesystem = Filesystem::named(new.name.to_bytes()) as usize;
            self.tallies[filesystem] =
                tallies[filesystem] + Tally::change(&before, slice::from_ref(&new));
            let position = before.iter().position(|old| old.name == new.name);
            self.roots.push(match position.map(|position| before.remove(position)) {
                Some(mut root) => {
                    root.update(new);
                    root
                }
                None => new,
            });
        }
    }

    /// What the index would add up to with these `roots` of a scan.
    pub fn tally(&self, roots: &[Node]) -> Tally {
        self.tallies.into_iter().sum::<Tally>() + Tally::change(&self.roots, roots)
    }

    pub fn journal(&mut self) -> Option<&mut Journal> {
        if let Watching::Journal(journal) = &mut self.watching { Some(journal) } else { None }
    }

    fn give_up_journal(&mut self, why: &dyn std::fmt::Display) {
        warn(format_args!(
            "cannot watch the sandbox's files ({why}), so every save walks them; raise the host's fs.inotify.max_user_watches and max_user_instances"
        ));
        self.watching = Watching::Never;
    }

    /// Brings the journal up to date, and opens it if need be.
    pub fn catch_up(&mut self, guest: &Guest, scan: &Scan, are_own: bool) -> Result<()> {
        if let Watching::NotYet = self.watching {
            // What gVisor's own inotify leaves out is not known.
            match (!coverage::is_gvisor()).then(|| Journal::open(&guest.setup())) {
                Some(Ok(journal)) => self.watching = Watching::Journal(journal.into()),
                Some(Err(error)) => self.give_up_journal(&error),
                None => self.watching = Watching::Never,
            }
        }
        let Some(journal) = self.journal() else { return Ok(()) };
        journal.note_in_use(&scan.in_use, &scan.coverage);
        journal.catch_up(are_own).context("reading the journal")
    }

    /// A patch for the filesystem `old`, unless only a walk will do.
    fn follow(&self, scan: &Scan, old: &Node) -> Result<Option<Node>> {
        let Watching::Journal(journal) = &self.watching else { return Ok(None) };
        let filesystem = Filesystem::named(old.name.to_bytes());
        let Some(dirty) = journal.dirty(filesystem).filter(|_| scan.can_follow_journal(filesystem))
        else {
            return Ok(None);
        };
        // An event names only one of a file's links.
        let has_no_link =
            |patch: &Node| Tally::change(slice::from_ref(old), slice::from_ref(patch)).linked == 0;
        Ok(scan.follow(old, dirty, Some(&journal.watches))?.filter(has_no_link))
    }

    /// Follows the journal where it can, and otherwise walks. Nothing may be running.
    pub fn scan(&mut self, guest: &Guest, scan: &Scan, purpose: Purpose) -> Result<Scanned> {
        self.catch_up(guest, scan, purpose == Purpose::Index)?;
        let (mut roots, setup) = (Vec::new(), guest.setup());
        for name in scan.root_names() {
            let (filesystem, old) =
                (Filesystem::named(name.to_bytes()), index::find(&self.roots, name));
            match old.map(|old| self.follow(scan, old)).transpose().map(Option::flatten) {
                Ok(Some(patch)) if purpose != Purpose::Check => {
                    roots.push(patch);
                    continue;
                }
                Ok(Some(_)) => {}
                // One that failed may have seen a reason to walk that the next would not.
                unfollowed => {
                    if let Watching::Journal(journal) = &mut self.watching {
                        journal.require_walk(filesystem);
                        journal.watch_excluded(&scan.coverage);
                    }
                    unfollowed?;
                }
            }
            let journal = match &self.watching {
                Watching::Journal(journal) if scan.can_follow_journal(filesystem) => Some(journal),
                _ => None,
            };
            let mut walked =
                [scan.walk(name, old, journal.as_ref().map(|journal| &journal.watches))?];
            if filesystem == Filesystem::System {
                self.aliases.resolve(&mut walked, &(files::temporary_prefix(&setup) + "link"));
                self.writers.mark(&setup, &mut walked)?;
            }
            index::name_hard_links(&mut walked);
            roots.extend(walked);
        }
        if self.journal().is_some_and(|journal| journal.has_failed()) {
            self.give_up_journal(&"a folder could not be watched");
        }
        let carried_over = Journal::carried_over(&roots, &scan.in_use, &scan.coverage);
        Ok(Scanned { roots, carried_over })
    }

    /// What the journal has named in a filesystem, unless it has asked for a walk.
    pub fn dirty(&self, filesystem: Filesystem) -> Option<&Dirty> {
        if let Watching::Journal(journal) = &self.watching {
            journal.dirty(filesystem)
        } else {
            None
        }
    }

    /// Makes a scan the index. No event may have been taken in since it.
    pub fn commit(&mut self, Scanned { roots, carried_over }: Scanned) {
        (self.is_unchecked, self.has_found_change) = (roots.iter().any(Node::is_patch), false);
        self.update(roots);
        self.writers.committed();
        if let Some(journal) = self.journal() {
            journal.restart(carried_over);
        }
    }

    /// The disk space that a filesystem takes now, if the journal can tell. Processes may be running.
    pub fn measure(&self, scan: &Scan, name: &CStr) -> Result<Option<i64>> {
        // The index has nothing of what is under these.
        let has_excluded =
            scan.coverage.excluded.iter().any(|path| path.symlink_metadata().is_ok());
        let dirty = self.dirty(Filesystem::named(name.to_bytes())).filter(|_| !has_excluded);
        let Some((old, dirty)) = index::find(&self.roots, name).zip(dirty) else { return Ok(None) };
        let before = self.tallies[Filesystem::named(name.to_bytes()) as usize];
        Ok(scan
            .follow(old, dirty, None)?
            .map(|patch| (before + Tally::change(&self.roots, &[patch])).allocated))
    }
}
