//! Reads what the bridge says about one cell, and keeps that within its bounds.
//!
//! The sandbox's own code can write these lines too, so nothing here trusts their size or form.

use serde::Deserialize;

use crate::model::{CellError, CellEvent, MimeBundle};

/// Room in a line for what surrounds a result, and for a piece of text or an error.
const LINE_SLACK: usize = 1 << 20;
const MAX_RESULTS: usize = 10_000;
const MAX_STRAY_BYTES: usize = 4096;

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// The cell is about to go to the kernel. Until this, it has had no effect.
    Started {
        new_kernel: bool,
    },
    /// The context's kernel is for this other language.
    OtherLanguage(String),
    Stdout(String),
    Stderr(String),
    Result(MimeBundle),
    Value(MimeBundle),
    End {
        error: Option<CellError>,
        execution_count: Option<u64>,
    },
}

pub struct Messages {
    /// What each line about this cell begins with. Other lines are about an abandoned one.
    prefix: String,
    line: Vec<u8>,
    longest_line: usize,
    /// The bytes that are left for standard output, for standard error and for results.
    room: [usize; 3],
    results: usize,
    /// The last of what the bridge wrote outside the protocol, which says why it failed to start.
    stray: Vec<u8>,
    pub truncated: bool,
}

impl Messages {
    pub fn new(cell_id: &str, limit: usize) -> Self {
        Self {
            prefix: format!("{cell_id} "),
            line: Vec::new(),
            longest_line: limit.saturating_add(LINE_SLACK),
            room: [limit; 3],
            results: 0,
            stray: Vec::new(),
            truncated: false,
        }
    }

    /// The messages that these bytes complete.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<Message> {
        let mut messages = Vec::new();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            // A line that is cut short here fails to parse below.
            let room = self.longest_line - self.line.len();
            self.line.extend_from_slice(&piece[..piece.len().min(room)]);
            if piece.ends_with(b"\n") {
                let line = std::mem::take(&mut self.line);
                messages.extend(self.parse(&line));
            }
        }
        messages
    }

    fn parse(&mut self, line: &[u8]) -> Option<Message> {
        let Some(json) = line.strip_prefix(self.prefix.as_bytes()) else {
            self.stray.extend_from_slice(&line[line.len().saturating_sub(MAX_STRAY_BYTES)..]);
            self.stray.drain(..self.stray.len().saturating_sub(MAX_STRAY_BYTES));
            return None;
        };
        let message = serde_json::from_slice(json).ok();
        let is_result = matches!(message, Some(Message::Result(_) | Message::Value(_)));
        if message.is_none() || is_result && !self.admit_result(json.len()) {
            self.truncated = true;
            return None;
        }
        message
    }

    fn admit_result(&mut self, size: usize) -> bool {
        let fits = size <= self.room[2] && self.results < MAX_RESULTS;
        if fits {
            (self.room[2], self.results) = (self.room[2] - size, self.results + 1);
        }
        fits
    }

    /// As much of an output message as there is room for.
    pub fn event(&mut self, message: Message) -> Option<CellEvent> {
        let mut fit = |stream: usize, mut text: String| {
            let room = self.room[stream];
            self.truncated |= text.len() > room;
            self.room[stream] = room.saturating_sub(text.len());
            text.truncate(text.floor_char_boundary(room));
            Some(text).filter(|text| !text.is_empty())
        };
        match message {
            Message::Stdout(text) => fit(0, text).map(CellEvent::Stdout),
            Message::Stderr(text) => fit(1, text).map(CellEvent::Stderr),
            Message::Result(result) => Some(CellEvent::Result(result)),
            Message::Value(value) => Some(CellEvent::Value(value)),
            _ => None,
        }
    }

    pub fn stray_text(&self) -> String {
        String::from_utf8_lossy(&self.stray).trim().to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_cells_whole_lines_count_wherever_the_stream_is_cut() {
        let bytes = b"t\":\"x\"}\nold {\"stdout\":\"y\"}\nid {\"stdout\":\"\xc3\xa9\"}\nid {\"std";
        for cut in 0..bytes.len() {
            let mut messages = Messages::new("id", 10);
            let all = [messages.push(&bytes[..cut]), messages.push(&bytes[cut..])];
            assert_eq!(Vec::from_iter(all.into_iter().flatten()), [Message::Stdout("é".into())]);
            assert!(!messages.truncated);
        }
    }

    #[test]
    fn an_endless_line_takes_bounded_memory_and_is_reported() {
        let mut messages = Messages::new("id", 10);
        messages.push(b"id {\"result\":{\"text/plain\":\"");
        (0..8).for_each(|_| assert_eq!(messages.push(&vec![b'x'; LINE_SLACK]), []));
        assert!(messages.line.len() <= LINE_SLACK + 10);
        let after = messages.push(b"\"}}\nid {\"stderr\":\"next\"}\n");
        assert!(after == [Message::Stderr("next".into())] && messages.truncated);
    }

    #[test]
    fn text_is_cut_between_characters_and_nothing_follows_the_cut() {
        let mut messages = Messages::new("id", 2);
        let mut print = |text: &str| messages.event(Message::Stdout(text.into()));
        assert_eq!([print("aé"), print("b")], [Some(CellEvent::Stdout("a".into())), None]);
        assert!(messages.truncated);
    }
}
