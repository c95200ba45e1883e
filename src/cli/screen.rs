//! Puts the user's terminal in raw mode for a program in a sandbox, and restores it afterwards.

use std::io::{Write, stdin, stdout};

use memchr::memmem::rfind;
use rustix::termios::{self, OptionalActions, Termios};

use super::Outcome;
use crate::model::TerminalSize;

const ENTER_ALTERNATE: &[u8] = b"\x1b[?1049h";
const LEAVE_ALTERNATE: &[u8] = b"\x1b[?1049l";
/// Plain colours, a visible cursor, normal keys, and no mouse, focus or paste reports.
const PLAIN: &[u8] = b"\x1b[0m\x1b[?25h\x1b[?1l\x1b>\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l";

/// Raw mode. Dropping it puts the terminal back, whatever the program left it in.
pub struct Screen {
    before: Termios,
    is_alternate: bool,
    /// The last of the output, in case a sequence is split between two pieces.
    recent: Vec<u8>,
}

pub fn size() -> TerminalSize {
    match termios::tcgetwinsize(stdin()) {
        Ok(size) if size.ws_col > 0 && size.ws_row > 0 => {
            TerminalSize { columns: size.ws_col, rows: size.ws_row }
        }
        _ => TerminalSize::default(),
    }
}

impl Screen {
    pub fn take() -> Outcome<Self> {
        let failed = |error| failure!("cannot set the terminal up: {error}");
        let before = termios::tcgetattr(stdin()).map_err(failed)?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Drain, &raw).map_err(failed)?;
        Ok(Self { before, is_alternate: false, recent: Vec::new() })
    }

    pub fn show(&mut self, bytes: &[u8]) -> Outcome {
        self.recent.extend_from_slice(bytes);
        let (entered, left) =
            (rfind(&self.recent, ENTER_ALTERNATE), rfind(&self.recent, LEAVE_ALTERNATE));
        if entered != left {
            self.is_alternate = entered > left;
        }
        self.recent.drain(..self.recent.len().saturating_sub(ENTER_ALTERNATE.len()));
        super::output::print(bytes)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // These fail only if the terminal has gone.
        if termios::isatty(stdout()) {
            let leave = if self.is_alternate { LEAVE_ALTERNATE } else { b"" };
            drop(stdout().write_all(&[leave, PLAIN].concat()).and_then(|()| stdout().flush()));
        }
        termios::tcsetattr(stdin(), OptionalActions::Now, &self.before).unwrap_or_default();
    }
}
