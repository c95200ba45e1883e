//! Workspace M: 11,000 files and 155 MB, shaped like a project with its dependencies.
//!
//! Sizes are log-normal, so most files are a few KiB and a few hold most of the bytes. Four in five
//! are text from a small vocabulary, and the rest do not compress. No two are alike.

use std::io::Write;

const FILES: usize = 11_000;
const BYTES: f64 = 155e6;

/// The file that each turn appends to. It starts at 200 KB.
pub const TRANSCRIPT: &str = "transcript.jsonl";

/// Writes `copies` of M, each with its own content, as one tar.
pub fn write_tar(out: impl Write, copies: u64) {
    let mut tar = tar::Builder::new(std::io::BufWriter::new(out));
    let mut add = |path: &str, content: &[u8]| add(&mut tar, path, content);
    let mut random = fastrand::Rng::with_seed(1);
    let words = words(&mut random);
    add(TRANSCRIPT, &text(&mut random, &words, 200_000));
    for copy in 0..copies {
        let normal = |random: &mut fastrand::Rng| (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
        let weights: Vec<f64> = (0..FILES).map(|_| (1.7 * normal(&mut random)).exp()).collect();
        let scale = BYTES / weights.iter().sum::<f64>();
        for (number, weight) in weights.iter().enumerate() {
            let size = (weight * scale) as usize;
            let content = if number % 5 == 0 {
                std::iter::repeat_with(|| random.u8(..)).take(size).collect()
            } else {
                text(&mut random, &words, size)
            };
            add(
                &format!(
                    "project{copy}/package{}/module{}/part{}/{}{number}.txt",
                    number / 500,
                    number / 50 % 10,
                    number / 10 % 5,
                    words[number % words.len()]
                ),
                &content,
            );
        }
    }
    tar.into_inner().unwrap().flush().unwrap();
}

/// Writes the transcript and more files of 4 KB, `count` in all, ten to a folder. S has 10, and L 100,000.
pub fn write_even_tar(out: impl Write, count: usize) {
    let (mut tar, mut random) =
        (tar::Builder::new(std::io::BufWriter::new(out)), fastrand::Rng::with_seed(2));
    let words = words(&mut random);
    for number in 0..count {
        let path = format!("package{}/module{}/{number}.txt", number / 1000, number / 10 % 100);
        add(
            &mut tar,
            if number == 0 { TRANSCRIPT } else { &path },
            &text(&mut random, &words, 4000),
        );
    }
    tar.into_inner().unwrap().flush().unwrap();
}

fn add(tar: &mut tar::Builder<impl Write>, path: &str, content: &[u8]) {
    let mut header = tar::Header::new_gnu();
    header.set_size(content.len() as u64);
    header.set_mode(0o644);
    header.set_mtime(1_700_000_000);
    header.set_uid(0);
    header.set_gid(0);
    tar.append_data(&mut header, path, content).unwrap();
}

fn words(random: &mut fastrand::Rng) -> Vec<String> {
    (0..2000).map(|_| (0..random.usize(2..12)).map(|_| random.lowercase()).collect()).collect()
}

fn text(random: &mut fastrand::Rng, words: &[String], size: usize) -> Vec<u8> {
    let mut text = Vec::with_capacity(size + 16);
    while text.len() < size {
        // Some words are far more common than others.
        text.extend(words[(random.f64().powi(4) * words.len() as f64) as usize].as_bytes());
        text.push(if random.u8(..8) == 0 { b'\n' } else { b' ' });
    }
    text.truncate(size);
    text
}
