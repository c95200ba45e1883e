//! The hunks of a unified diff. They are bytes, since a file need not be UTF-8.

use std::io::{self, Write};
use std::ops::Range;

use imara_diff::{Algorithm, Diff, Hunk, InternedInput, Token};

const CONTEXT: u32 = 3;

pub fn write(before: &[u8], after: &[u8], out: &mut impl Write) -> io::Result<()> {
    let input = InternedInput::new(before, after);
    let mut diff = Diff::compute(Algorithm::Myers, &input);
    diff.postprocess_lines(&input);
    let lines = |out: &mut dyn Write, sign: u8, side: &[Token], range: Range<u32>| {
        side[range.start as usize..range.end as usize].iter().try_for_each(|token| {
            let line = input.interner[*token];
            let ending =
                if line.ends_with(b"\n") { "" } else { "\n\\ No newline at end of file\n" };
            [&[sign], line, ending.as_bytes()].into_iter().try_for_each(|part| out.write_all(part))
        })
    };
    let changes: Vec<Hunk> = diff.hunks().collect();
    for group in changes.chunk_by(|one, next| next.before.start - one.before.end <= 2 * CONTEXT) {
        let (first, last) = (&group[0], &group[group.len() - 1]);
        let above = first.before.start.min(CONTEXT);
        let below = (input.before.len() as u32 - last.before.end).min(CONTEXT);
        // A side with no lines is placed by the line before it.
        let place = |start: u32, end: u32| match end + below - (start - above) {
            0 => format!("{},0", start - above),
            count => format!("{},{count}", start - above + 1),
        };
        let (old, new) =
            (place(first.before.start, last.before.end), place(first.after.start, last.after.end));
        writeln!(out, "@@ -{old} +{new} @@")?;
        let mut position = first.before.start - above;
        for Hunk { before, after } in group {
            lines(out, b' ', &input.before, position..before.start)?;
            lines(out, b'-', &input.before, before.clone())?;
            lines(out, b'+', &input.after, after.clone())?;
            position = before.end;
        }
        lines(out, b' ', &input.before, position..position + below)?;
    }
    Ok(())
}
