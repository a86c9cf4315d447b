//! Reads text files that users edit.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;

/// Reads a UTF-8 file of at most `size_max`, and strips its byte-order mark. Errors name the file
/// and quote none of it.
pub fn read(path: &Path, size_max: ByteSize) -> Result<String> {
    let (name, mut bytes) = (path.display(), Vec::new());
    File::open(path)
        .and_then(|file| file.take(size_max.as_u64() + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= size_max.as_u64(), "{name} is larger than {size_max}");
    ensure!(!bytes.contains(&0), "{name} is UTF-16 or binary; save it as UTF-8 text");
    match str::from_utf8(&bytes) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').into()),
        Err(error) => {
            let line = get_line_number(&bytes, error.valid_up_to());
            bail!("{name}:{line}: this is not UTF-8; save the file as UTF-8 text")
        }
    }
}

/// Returns the 1-based number of the line that contains `offset`.
pub fn get_line_number(text: &[u8], offset: usize) -> usize {
    memchr::memchr_iter(b'\n', &text[..offset.min(text.len())]).count() + 1
}
