//! Reports the changes in a simulated folder, by comparing it with how it was a moment ago.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use holdover_guest::protocol::{Change, ChangeKind, Output};

use super::call::Call;
use super::tree::{Entries, Node, Result};

const INTERVAL: Duration = Duration::from_millis(2);

pub async fn serve(call: &mut Call, path: &Path, mut before: Node, recursive: bool) -> Result<()> {
    call.send(Output::Connected).await;
    loop {
        let is_asked = tokio::time::timeout(INTERVAL, call.receive_data()).await.is_ok();
        let (now, mut changes) =
            (call.guest.files(|root| Ok(root.get(path).ok().cloned()))?, Vec::new());
        compare(&mut changes, &[], [Some(&before), now.as_ref()], recursive);
        let gone = Change {
            path: Vec::new(),
            kind: ChangeKind::Removed,
            is_directory: true,
            is_filled: false,
        };
        for change in changes.into_iter().chain(now.is_none().then_some(gone)) {
            call.send(Output::Changes { changes: vec![change] }).await;
        }
        let Some(now) = now else { return Ok(()) };
        if is_asked {
            call.send(Output::Connected).await;
        }
        before = now;
    }
}

fn compare(changes: &mut Vec<Change>, path: &[u8], folders: [Option<&Node>; 2], recursive: bool) {
    let folders = folders.map(|folder| folder.and_then(Node::entries));
    for name in BTreeSet::from_iter(folders.into_iter().flatten().flat_map(Entries::keys)) {
        let [old, new] = folders.map(|entries| entries?.get(name));
        let path = if path.is_empty() { name.clone() } else { [path, b"/", name].concat() };
        let is_directory = new.or(old).and_then(Node::entries).is_some();
        let kind = match (old, new) {
            _ if old == new => continue,
            (Some(_), Some(_)) if is_directory => None,
            (Some(old), Some(new)) if old.content == new.content => Some(ChangeKind::Attributes),
            (Some(_), Some(_)) => Some(ChangeKind::Modified),
            (None, _) => Some(ChangeKind::Created),
            (_, None) => Some(ChangeKind::Removed),
        };
        changes.extend(kind.map(|kind| Change {
            path: path.clone(),
            kind,
            is_directory,
            is_filled: false,
        }));
        if recursive {
            compare(changes, &path, [old, new], recursive);
        }
    }
}
