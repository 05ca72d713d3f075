//! Partition values in folder names such as `day=2024-03-01`, as Hive and Spark lay files out.

use percent_encoding::percent_decode_str;

use super::input_file::{FileOrigin, InputFile, path_text};

/// Column names and their values. `None` is null.
pub type FolderValues = Vec<(String, Option<String>)>;

fn parse(folder: &str) -> Option<(String, Option<String>)> {
    let (name, value) = folder.split_once('=').filter(|(name, _)| !name.is_empty())?;
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Some((decode(name), (!["", "__HIVE_DEFAULT_PARTITION__"].contains(&value)).then(|| decode(value))))
}

/// The values of a file's folders within the input, and of any partition folders directly above the input. So `sales`,
/// `sales/*` and `sales/day=1/a.csv` give a file the same columns.
pub fn of(file: &InputFile) -> FolderValues {
    match &file.origin {
        FileOrigin::Local(path) => values(&path_text(&std::path::absolute(path).unwrap_or(path.clone())), file.depth),
        FileOrigin::Remote { .. } => values(&file.shown, file.depth),
        FileOrigin::Pipe(_) => FolderValues::new(),
    }
}

fn values(path: &str, depth: usize) -> FolderValues {
    let mut folders = path.rsplit('/').skip(1).filter(|folder| !["", "."].contains(folder));
    let mut values: FolderValues = folders.by_ref().take(depth).filter_map(parse).collect();
    values.extend(folders.map_while(parse));
    let mut names = std::collections::HashSet::new();
    values.retain(|(name, _)| names.insert(name.to_lowercase()));
    values.reverse();
    values
}

/// Whether two paths give one column different values, so that equal bytes in them are different rows.
pub fn differ(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(|path| values(path, usize::MAX));
    a.iter().any(|(name, value)| b.iter().any(|(other, others)| name == other && value != others))
}

/// Removes the leading zero from a two-digit month, day or hour such as `07`, so that it is read as a number.
pub fn unpadded(value: &str) -> &str {
    if matches!(value.as_bytes(), [b'0', b'0'..=b'9']) { &value[1..] } else { value }
}
