//! Resolves users the way Docker does, from the sandbox's own `/etc/passwd` and `/etc/group`.

use std::fs::{self, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::{Arc, Mutex};

use super::fault::{Context, Result};
use super::{borrowed, lock, sys};
use crate::protocol::{Fault, FaultKind, MAX_LIST, WORKSPACE};

const MAX_TABLE: u64 = 4 * 1024 * 1024;

static PASSWD: Table = Table { path: "/etc/passwd", known: Mutex::new(None) };
static GROUP: Table = Table { path: "/etc/group", known: Mutex::new(None) };

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

impl User {
    /// Looks up `user`, `uid`, `user:group` or `uid:gid`. The empty string is root.
    pub fn resolve(spec: &str) -> Result<Self> {
        Self::from_tables(spec, &PASSWD.text(), &GROUP.text())
    }

    fn from_tables(spec: &str, passwd: &str, group: &str) -> Result<Self> {
        let (user, chosen_group) =
            spec.split_once(':').map_or((spec, None), |(user, group)| (user, Some(group)));
        let user = if user.is_empty() { "0" } else { user };
        let account = find(passwd, user);
        let field = |index: usize| account.as_ref().and_then(|fields| fields.get(index).copied());
        let unnamed_root = (user == "root").then_some(0);
        let uid =
            id(field(2).unwrap_or(user)).or(unnamed_root).ok_or_else(|| unknown("user", user))?;
        let gid = match chosen_group {
            Some(name) => id(find(group, name).map_or(name, |fields| fields[2]))
                .or((name == "root").then_some(0))
                .ok_or_else(|| unknown("group", name))?,
            None => field(3).and_then(id).unwrap_or(0),
        };
        let mut groups = vec![gid];
        if let (Some(name), None) = (field(0), chosen_group) {
            let memberships =
                rows(group).filter(|row| row[3].split(',').any(|member| member == name));
            groups.extend(memberships.filter_map(|row| id(row[2])).take(MAX_LIST - 1));
        }
        // A user with no account still needs somewhere to keep its dotfiles.
        let is_path = |home: &&str| home.len() < 4096 && !home.contains('\0');
        let home = field(5)
            .filter(is_path)
            .unwrap_or(if uid == 0 { "/root" } else { WORKSPACE })
            .to_owned();
        Ok(Self { uid, gid, groups, home })
    }

    /// Makes this thread's file calls this user's.
    pub fn assume(&self) -> Result<()> {
        if borrowed::is_already(self.uid) {
            return Ok(());
        }
        sys::use_file_identity(self.uid, self.gid, &self.groups).context("switching user")
    }

    /// Runs `action` as root, on a thread that has assumed this user.
    pub fn as_root<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        if borrowed::is_already(self.uid) {
            return action();
        }
        sys::use_file_identity(0, 0, &[]).context("switching user")?;
        let outcome = action();
        self.assume()?;
        outcome
    }
}

/// The names of users and groups.
pub struct Names([Arc<str>; 2]);

impl Names {
    pub fn read() -> Self {
        Self([PASSWD.text(), GROUP.text()])
    }

    pub fn of(&self, uid: u32, gid: u32) -> (String, String) {
        let name = |table, id: u32| {
            let id = id.to_string();
            find(table, &id).map_or(id, |fields| format!("{:.256}", fields[0]))
        };
        (name(&self.0[0], uid), name(&self.0[1], gid))
    }
}

fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|fields| fields.len() >= 4)
}

fn find<'a>(table: &'a str, name_or_id: &str) -> Option<Vec<&'a str>> {
    // A number is always an id, even if some entry has it as its name.
    let column = if id(name_or_id).is_some() { 2 } else { 0 };
    rows(table).find(|fields| fields[column] == name_or_id)
}

fn unknown(what: &str, name: &str) -> Fault {
    Fault::new(
        FaultKind::Invalid,
        format!(
            "the sandbox has no {what} {name:?}; use a name from its /etc/passwd and /etc/group, or numbers such as 0:0"
        ),
    )
}

/// A file that every call needs, and that is read again only when it has changed.
struct Table {
    path: &'static str,
    known: Mutex<Option<(Version, Arc<str>)>>,
}

/// The inode, the size and the time of the last change.
type Version = (u64, u64, i64, i64);

impl Table {
    /// A file that cannot be read counts as empty, as in the C library. Numeric ids still work, so
    /// some user can always repair it.
    fn text(&self) -> Arc<str> {
        self.current().unwrap_or_default()
    }

    fn current(&self) -> io::Result<Arc<str>> {
        let (now, file) = (sys::file_clock()?, fs::metadata(self.path)?);
        if !file.is_file() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let version = (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
        if let Some((_, text)) = lock(&self.known).as_ref().filter(|(known, _)| *known == version) {
            return Ok(text.clone());
        }
        let mut bytes = Vec::new();
        let opened =
            OpenOptions::new().read(true).custom_flags(sys::OPEN_CAREFULLY).open(self.path)?;
        opened.take(file.len().min(MAX_TABLE)).read_to_end(&mut bytes)?;
        let text: Arc<str> = String::from_utf8_lossy(&bytes).into();
        // A file changed this recently is not cached, as it could change again with the same ctime.
        *lock(&self.known) = (file.ctime() < now.seconds - 2).then(|| (version, text.clone()));
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(spec: &str) -> Result<(u32, Vec<u32>, String)> {
        let passwd = "root:x:0:0::/root:/bin/sh\nagent:x:1000:100::/home/agent:/bin/sh\n";
        let group = "users:x:100:\nstaff:x:50:other,agent\n";
        User::from_tables(spec, passwd, group).map(|user| (user.uid, user.groups, user.home))
    }

    #[test]
    fn names_and_numbers_resolve_like_dockers() {
        assert_eq!(resolve(""), Ok((0, vec![0], "/root".into())));
        assert_eq!(resolve("agent"), Ok((1000, vec![100, 50], "/home/agent".into())));
        assert_eq!(resolve("1000"), resolve("agent"));
        assert_eq!(resolve("agent:staff"), Ok((1000, vec![50], "/home/agent".into())));
        assert_eq!(resolve("7:8"), Ok((7, vec![8], "/workspace".into())));
    }

    #[test]
    fn no_table_changes_what_a_number_means() {
        let user = User::from_tables("0:0", "0:x:7:7::/:\nroot:x:0:0::/\0:\n", "0:x:7:\n").unwrap();
        assert_eq!((user.uid, user.gid, user.home.as_str()), (0, 0, "/root"));
    }

    #[test]
    fn unknown_names_are_refused() {
        for spec in ["nobody", "agent:wheel", "-1", "4294967295"] {
            assert_eq!(resolve(spec).unwrap_err().kind, FaultKind::Invalid, "{spec}");
        }
    }
}
