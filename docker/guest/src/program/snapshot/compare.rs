//! Finds where a scan differs from the index, without reading or sending anything.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::index::{self, Body, Node, component};
use super::journal::Dirty;
use crate::program::sys::Stat;

pub struct Difference<'a> {
    pub path: &'a Path,
    /// Whether the journal had neither named it nor asked for a walk.
    pub is_unforeseen: bool,
    /// Whether more than its times differ. A new ctime may be no more than `touch -a`.
    pub shows: bool,
    pub has_new_mtime: bool,
}

/// `dirty` is what the journal has named, unless it has asked for a walk.
pub fn differences(
    old: &Node,
    new: &Node,
    dirty: Option<&Dirty>,
    found: &mut impl FnMut(Difference),
) {
    // Holdover's own marks change the ctime of a filesystem's top.
    let old_stat = Stat { changed: new.stat.changed, ..old.stat };
    let mut path = index::root_path(&new.name).1.to_owned();
    compare(&mut path, Some((old, old_stat)), Some(new), dirty.ok_or(true), found);
}

/// For an entry that is not `dirty`, the error says whether the journal has an excuse.
fn compare(
    path: &mut PathBuf,
    old: Option<(&Node, Stat)>,
    new: Option<&Node>,
    dirty: Result<&Dirty, bool>,
    found: &mut impl FnMut(Difference),
) {
    let replaced = Difference {
        path,
        is_unforeseen: matches!(dirty, Err(false)),
        shows: true,
        has_new_mtime: true,
    };
    let Some(((old, mut was), new)) = old.zip(new) else {
        return found(replaced);
    };
    match (&old.body, &new.body) {
        (Body::Inherited, Body::Inherited) | (Body::Skipped, Body::Skipped) => return,
        // An overlay numbers its directories anew at each start.
        (Body::Directory(_), Body::Directory(_) | Body::Patch(_)) => {
            was = Stat { inode: new.stat.inode, size: new.stat.size, links: new.stat.links, ..was }
        }
        (Body::Leaf { .. }, Body::Leaf { .. }) => {}
        _ => return found(replaced),
    }
    if !was.same_state(&new.stat) {
        let Stat { changed, modified, .. } = new.stat;
        let shows = !Stat { changed, modified, ..was }.same_state(&new.stat);
        found(Difference { shows, has_new_mtime: modified != was.modified, ..replaced });
    }
    let gone = old.children().iter().filter(|_| !new.is_patch());
    for name in BTreeSet::from_iter(gone.chain(new.children()).map(|child| child.name.as_ref())) {
        let (old, new) = (index::find(old.children(), name), index::find(new.children(), name));
        let dirty = dirty.and_then(|dirty| dirty.0.get(name).ok_or(false));
        path.push(component(name));
        compare(path, old.map(|old| (old, old.stat)), new, dirty, found);
        path.pop();
    }
}
