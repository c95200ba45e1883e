//! Finds the files that may have been written with no trace in their stat data.
//!
//! On gVisor, outside the workspace, a write through a shared mapping changes none of a file's
//! times. So each saved file there is watched, and is read again if anything has had it open for
//! writing.

use std::collections::{HashMap, HashSet};

use super::index::{self, Node, component};
use crate::program::fault::{Context, Result};
use crate::program::sys::{Event, Inotify, c_path, events};
use crate::program::{coverage, process, quota};
use crate::protocol::Setup;

/// A file's device and inode.
type FileId = (u32, u64);

#[derive(Default)]
pub struct Writers {
    inotify: Option<Inotify>,
    watches: HashMap<i32, FileId>,
    /// The files that have been closed since the last commit.
    closed: HashSet<FileId>,
}

impl Writers {
    /// Marks such files in a new scan as suspect, and watches the rest. Nothing may be running.
    pub fn mark(&mut self, setup: &Setup, roots: &mut [Node]) -> Result<()> {
        if !coverage::is_gvisor() {
            return Ok(());
        }
        let inotify = match &self.inotify {
            Some(inotify) => inotify,
            None => self.inotify.insert(quota::new_inotify(setup).context("watching files")?),
        };
        let mut note = |event: Event| match event.is(events::OVERFLOW) {
            true => self.closed.extend(self.watches.drain().map(|(_, file)| file)),
            false => self.closed.extend(self.watches.remove(&event.watch)),
        };
        while let Some(all) = inotify.read().context("watching files")? {
            all.into_iter().for_each(&mut note);
        }
        let (open, watched) = (
            process::inodes_open_for_writing()?,
            HashSet::<_>::from_iter(self.watches.values().copied()),
        );
        index::visit_system_files(roots, &mut |directory, node| {
            let file = (node.stat.device, node.stat.inode);
            node.suspect |= self.closed.contains(&file) || open.contains(&node.stat.inode);
            // Without its overlay, gVisor watches a name and not a file.
            if node.stat.links > 1 || !watched.contains(&file) {
                let path = directory.join(component(&node.name));
                match c_path(&path).and_then(|path| inotify.watch_once(&path)) {
                    Ok(watch) => drop(self.watches.insert(watch, file)),
                    Err(_) => node.suspect = true,
                }
            }
        });
        Ok(())
    }

    pub fn committed(&mut self) {
        self.closed.clear();
    }
}
