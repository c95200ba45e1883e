//! Cuts output to a size that a model can use, and says so.

use std::collections::VecDeque;

use crate::api::ProcessOutput;

/// About 6,000 tokens.
pub const MAX_TEXT: usize = 24_000;
/// The end of a long output, where its errors are, gets the most room.
const HEAD: usize = MAX_TEXT / 4;

/// The beginning and the end of a process's output.
#[derive(Default)]
pub struct Clip {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total: u64,
}

impl Clip {
    pub fn push(&mut self, output: &ProcessOutput) {
        let room = if output.offset == self.head.len() as u64 { HEAD - self.head.len() } else { 0 };
        let (head, tail) = output.bytes.split_at(room.min(output.bytes.len()));
        self.head.extend(head);
        self.tail.extend(tail);
        self.tail.drain(..self.tail.len().saturating_sub(MAX_TEXT - HEAD));
        self.total = output.end();
    }

    pub fn text(mut self) -> String {
        let omitted = self.total.saturating_sub((self.head.len() + self.tail.len()) as u64);
        if omitted > 0 {
            let notice = format!(
                "\n[output truncated: {omitted} of {} bytes are left out here; to see all, send it to a file and read or search that]\n",
                self.total
            );
            self.head.extend(notice.bytes());
        }
        self.head.extend(self.tail);
        String::from_utf8_lossy(&self.head).into_owned()
    }
}

/// As many whole lines as fit, or the start of the first, and how many of them there are.
pub fn fit(lines: impl IntoIterator<Item = String>) -> (String, usize, bool) {
    let (mut text, mut count) = (String::new(), 0);
    for line in lines {
        if text.len() + line.len() >= MAX_TEXT {
            if count == 0 {
                (text, count) = (format!("{}…\n", &line[..line.floor_char_boundary(MAX_TEXT)]), 1);
            }
            return (text, count, true);
        }
        text.extend([&line, "\n"]);
        count += 1;
    }
    (text, count, false)
}

/// A listing, with `if_empty` for none and `if_cut` after one that is not whole.
pub fn list(
    lines: impl IntoIterator<Item = String>,
    has_more: bool,
    if_empty: &str,
    if_cut: &str,
) -> String {
    match fit(lines) {
        (_, 0, _) => if_empty.into(),
        (text, count, was_cut) if was_cut || has_more => {
            format!("{text}[truncated after {count}; {if_cut}]")
        }
        (text, ..) => text,
    }
}
