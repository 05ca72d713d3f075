//! How messages name options. The library writes property names, and a front end may have names of its own for them.

use std::sync::OnceLock;

/// A front end's spelling of an option, with or without a value. `None` keeps the library's.
pub type Spelling = fn(key: &str, value: Option<&str>) -> Option<String>;

static SPELLING: OnceLock<Spelling> = OnceLock::new();

/// Sets the spelling for the rest of the process. Only the first call has an effect.
pub fn set_spelling(spelling: Spelling) {
    SPELLING.get_or_init(|| spelling);
}

/// Respells each `` `key` `` and `` `key = value` `` in a remedy. Only values may come from the user, so that a column
/// is never mistaken for an option.
pub fn spell(remedy: &str) -> String {
    let respell = |(nth, part): (usize, &str)| match part.split_once(" = ") {
        _ if nth % 2 == 0 => part.into(),
        Some((key, value)) => spelled(key, Some(value)),
        None => spelled(part, None),
    };
    remedy.split('`').enumerate().map(respell).collect::<Vec<_>>().join("`")
}

/// Spells one option in backticks. Its value may hold any text, backticks included.
pub fn spell_option(key: &str, value: &str) -> String {
    format!("`{}`", spelled(key, Some(value)))
}

fn spelled(key: &str, value: Option<&str>) -> String {
    let as_property = || value.map_or(key.into(), |value| format!("{key} = {value}"));
    SPELLING.get().and_then(|spelling| spelling(key, value)).unwrap_or_else(as_property)
}

/// The remedy for a column whose inferred type is too narrow.
pub fn widening_remedy(column: &str) -> String {
    // The option takes a list, which is split at commas and trimmed unless it is JSON.
    let is_plain = !column.contains(',') && !column.starts_with('[') && column.trim() == column;
    let list = if is_plain { column.into() } else { serde_json::json!([column]).to_string() };
    format!("give {}", spell_option("file.widen", &list))
}
