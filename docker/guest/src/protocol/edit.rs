//! What [`FileRequest::Edit`](super::FileRequest::Edit) does to a file's content.

use std::ops::Range;
use std::path::Path;

use super::{Fault, FaultKind};

/// The largest file that can be edited.
pub const MAX_EDITED: usize = 16 << 20;

const MISSING: &str = "does not have the text to replace; read it again, and copy the text exactly";
const REPEATED: &str = "has the text to replace more than once; include more of what surrounds it";

/// Gives where its second argument first is in its first. `std` has this only for UTF-8.
pub type Find = fn(&[u8], &[u8]) -> Option<usize>;

/// The content that the file at `path` has after the edit.
pub fn edited(
    path: &Path,
    mut text: Vec<u8>,
    old: &[u8],
    new: &[u8],
    find: Find,
) -> Result<Vec<u8>, Fault> {
    let refuse = |kind, why: &str| Fault::new(kind, format!("{path:?} {why}"));
    if text.len() > MAX_EDITED {
        return Err(refuse(FaultKind::Invalid, "is larger than 16 MiB; change it with a command"));
    }
    replace(&mut text, old, new, find).map_err(|why| refuse(FaultKind::EditMismatch, why))?;
    Ok(text)
}

/// LF and CRLF match each other, and new lines end as the one that they replace does. Binary files,
/// and callers who spell out a CR that is there, get exactly the bytes that they gave.
fn replace(text: &mut Vec<u8>, old: &[u8], new: &[u8], find: Find) -> Result<(), &'static str> {
    let is_binary = text.contains(&0);
    let (place, new) = match only_place(text, old, find) {
        Ok(place) if is_binary || old.contains(&b'\r') => (place, new.to_vec()),
        Ok(place) => {
            let splits_ending = place.start > 0 && is_cr_of_crlf(text, place.start - 1);
            let start = place.start - usize::from(splits_ending);
            let new = if line_has_crlf(text, start) { with_crlf(new) } else { new.to_vec() };
            (start..place.end, new)
        }
        Err(MISSING) if !is_binary => {
            let place = only_place(&with_lf(text), &with_lf(old), find)?;
            let offset = |index| lf_offsets(text).nth(index).unwrap_or(text.len());
            let (start, end) = (offset(place.start), offset(place.end));
            (start..end, if line_has_crlf(text, start) { with_crlf(new) } else { with_lf(new) })
        }
        Err(why) => return Err(why),
    };
    text.splice(place, new);
    Ok(())
}

fn only_place(text: &[u8], part: &[u8], find: Find) -> Result<Range<usize>, &'static str> {
    let start = find(text, part).ok_or(MISSING)?;
    match text.get(start + 1..).and_then(|rest| find(rest, part)) {
        Some(_) => Err(REPEATED),
        None => Ok(start..start + part.len()),
    }
}

fn is_cr_of_crlf(text: &[u8], at: usize) -> bool {
    text[at..].starts_with(b"\r\n")
}

/// Where in `text` each byte of `with_lf(text)` begins.
fn lf_offsets(text: &[u8]) -> impl Iterator<Item = usize> {
    (0..text.len()).filter(|at| *at == 0 || !is_cr_of_crlf(text, at - 1))
}

fn with_lf(text: &[u8]) -> Vec<u8> {
    (0..text.len()).filter(|at| !is_cr_of_crlf(text, *at)).map(|at| text[at]).collect()
}

fn with_crlf(text: &[u8]) -> Vec<u8> {
    with_lf(text).split(|byte| *byte == b'\n').collect::<Vec<_>>().join(b"\r\n".as_slice())
}

/// A last line with no ending counts as the one before it.
fn line_has_crlf(text: &[u8], at: usize) -> bool {
    let end = (at..text.len()).chain((0..at).rev()).find(|at| text[*at] == b'\n');
    end.is_some_and(|end| text[..end].ends_with(b"\r"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_keeps_the_line_endings_that_it_finds() {
        let find: Find = |text, part| text.windows(part.len()).position(|window| window == part);
        for (text, old, new, expected) in [
            ("a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", Ok("x\r\ny\r\nz\r\nc\r\n")),
            ("a\r\nb\r\nc\r\n", "b\nc\n", "", Ok("a\r\n")),
            ("a\r\nb", "b", "b\nc\r\nd", Ok("a\r\nb\r\nc\r\nd")),
            ("a\r\nb\r\n", "\nb", "\nc", Ok("a\r\nc\r\n")),
            ("a\r\nb\r\nc", "\nb\n", "\n", Ok("a\r\nc")),
            ("a\nb\r\nc\n", "c", "c\nd", Ok("a\nb\r\nc\nd\n")),
            ("a\nb\n", "a\r\nb", "x\r\ny", Ok("x\ny\n")),
            ("a\r\nb\r\n", "a\r\n", "a\n", Ok("a\nb\r\n")),
            ("a\0\r\n", "a", "\n", Ok("\n\0\r\n")),
            ("a\r\nb a\r\nb", "a\nb", "", Err(REPEATED)),
            ("a\r\nb", "a\nc", "", Err(MISSING)),
        ] {
            let mut bytes = text.as_bytes().to_vec();
            let result = replace(&mut bytes, old.as_bytes(), new.as_bytes(), find);
            assert_eq!(
                result.map(|()| str::from_utf8(&bytes).unwrap()),
                expected,
                "{text:?} {old:?}"
            );
        }
    }
}
