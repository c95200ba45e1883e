//! Shows a notebook cell's output to a model.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::clip::Clip;
use super::{ToolAnswer, ToolImage};
use crate::api::ProcessOutput;
use crate::model::{CellOutput, MimeBundle};

/// Those that models take.
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const MAX_IMAGES: usize = 8;

pub fn answer(CellOutput { results, stdout, stderr, status }: CellOutput) -> ToolAnswer {
    let (mut parts, mut images) = (vec![stdout, stderr], Vec::new());
    for result in &results {
        images.extend(image(result));
        let text =
            ["text/markdown", "text/plain"].iter().find_map(|form| result.get(*form)?.as_str());
        let unshown =
            || format!("[a result as {}]", Vec::from_iter(result.keys().cloned()).join(", "));
        parts.push(text.map_or_else(unshown, str::to_owned));
    }
    if let Some(error) = &status.error {
        let summary = format!("{}: {}", error.name, error.value);
        parts.push(error.traceback.clone());
        parts.extend((!error.traceback.contains(&summary)).then_some(summary));
    }
    let lines =
        parts.iter().filter(|part| !part.is_empty()).map(|part| part.trim_end_matches('\n'));
    let mut clip = Clip::default();
    clip.push(&ProcessOutput { offset: 0, bytes: Vec::from_iter(lines).join("\n").into() });

    let mut text = vec![clip.text()];
    let unshown = images.drain(images.len().min(MAX_IMAGES)..).count();
    text.extend((unshown > 0).then(|| format!("[{unshown} more image(s) are left out]")));
    text.extend(
        status.truncated.then(|| "[output truncated: the cell gave more than is kept]".into()),
    );
    text.extend(
        status
            .new_kernel
            .then(|| "[this kernel is new, and has no earlier cell's variables]".into()),
    );
    text.retain(|line| !line.is_empty());
    let text = if text.is_empty() { "[the cell gave no output]".into() } else { text.join("\n") };
    ToolAnswer { text, images, is_error: status.error.is_some() }
}

/// Some kernels break their base64 into lines, and a client fails the whole call on data that is bad.
fn image(result: &MimeBundle) -> Option<ToolImage> {
    IMAGE_TYPES.iter().find_map(|kind| {
        let data: String = result.get(*kind)?.as_str()?.split_whitespace().collect();
        STANDARD.decode(&data).is_ok().then(|| ToolImage { mime_type: (*kind).into(), data })
    })
}
