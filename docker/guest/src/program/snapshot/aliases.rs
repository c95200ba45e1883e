//! Finds the names of one file that a rootless overlay shows with different inode numbers.
//!
//! Linking to a file of the image copies it up. Its old name then keeps the image's number for as
//! long as the kernel caches it, while any new name has the copy's.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::{fs, io};

use super::index::{self, Node, component};
use crate::program::sys::{Dir, Stat, c_path};

/// The real number of each inode that has been looked into.
#[derive(Default)]
pub struct Aliases(HashMap<(u32, u64), u64>);

impl Aliases {
    /// Gives each such name the copy's number. `spare` is a name that no file has.
    pub fn resolve(&mut self, roots: &mut [Node], spare: &str) {
        let mut names: HashMap<(u32, u64), (Stat, u32)> = HashMap::new();
        index::visit_system_files(roots, &mut |_, Node { stat, .. }| {
            if stat.links > 1 {
                names.entry((stat.device, stat.inode)).or_insert((*stat, 0)).1 += 1;
            }
        });
        self.0.retain(|file, _| names.contains_key(file));
        // An alias lacks some of its names, and so does another number with the same times.
        names.retain(|_, (stat, found)| *found < stat.links);
        let likeness = |stat: &Stat| (stat.size, stat.modified, stat.changed);
        let mut seen = HashSet::new();
        let shared: HashSet<_> = names
            .values()
            .map(|(stat, _)| likeness(stat))
            .filter(|like| !seen.insert(*like))
            .collect();
        if shared.is_empty() {
            return;
        }
        index::visit_system_files(roots, &mut |directory, node| {
            let file = (node.stat.device, node.stat.inode);
            if names.contains_key(&file) && shared.contains(&likeness(&node.stat)) {
                // Where no link can be made, each name is saved as a file of its own.
                let look = || {
                    number_of_new_link(&directory.join(component(&node.name)), spare)
                        .unwrap_or(file.1)
                };
                node.stat.inode = *self.0.entry(file).or_insert_with(look);
            }
        });
    }
}

fn number_of_new_link(file: &Path, name: &str) -> io::Result<u64> {
    let (root, link) = (Dir::open(c"/")?, Path::new("/").join(name));
    let modified = root.stat(c".")?.modified;
    fs::hard_link(file, &link)?;
    let stat = root.stat(&c_path(name)?);
    fs::remove_file(link)?;
    root.set_modified(c".", modified)?;
    Ok(stat?.inode)
}
