//! Checks that each directory of the crate imports only from its own layer and those below it.

use std::fs;
use std::path::{Path, PathBuf};

/// The layers, lowest first. The directories within one layer may import each other.
const LAYERS: &[&[&str]] = &[
    &["model"],
    &["exchange"],
    &["auth"],
    &["queue/storage"],
    &["context", "queue", "vhost", "replication"],
    &["client"],
    &["broker"],
    &["admin"],
];

fn list_source_files(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| if path.is_dir() { list_source_files(&path) } else { vec![path] })
        .collect()
}

/// Returns the index in [`LAYERS`] of `path`, which is relative to `src`.
fn find_layer(path: &Path) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.iter().any(|directory| path.starts_with(directory)))
}

/// Returns the `crate::` paths in the code of `source`, before its unit tests, as file paths.
fn list_crate_paths(source: &str) -> Vec<PathBuf> {
    let lines = source.lines().take_while(|line| *line != "mod tests {");
    let code = lines.filter(|line| !line.trim_start().starts_with("//"));
    let is_end = |character: char| !character.is_alphanumeric() && !"_:".contains(character);
    let to_path = |text: &str| text.split(is_end).next().unwrap().split("::").collect();
    code.flat_map(|line| line.split("crate::").skip(1)).map(to_path).collect()
}

#[test]
fn no_directory_imports_from_a_higher_layer_or_through_the_crate_root() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut checked_count, mut violations) = (0, Vec::new());
    for file in list_source_files(&root) {
        let Some(layer) = find_layer(file.strip_prefix(&root).unwrap()) else { continue };
        for imported in list_crate_paths(&fs::read_to_string(&file).unwrap()) {
            checked_count += 1;
            if find_layer(&imported).is_none_or(|imported_layer| imported_layer > layer) {
                violations.push(format!("{} imports {}", file.display(), imported.display()));
            }
        }
    }
    assert!(checked_count > 0, "no imports were found under {}", root.display());
    assert!(violations.is_empty(), "{}", violations.join("\n"));
}
