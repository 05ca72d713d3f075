//! The command line's names for the options that the library's messages mention.

/// The flag that sets an option, quoted for a shell.
pub fn as_flag(key: &str, value: Option<&str>) -> Option<String> {
    let quoted = |word: &str| {
        let is_plain = word.chars().all(|c| c.is_alphanumeric() || "_-=…".contains(c));
        if is_plain { Some(word.to_owned()) } else { shlex::try_quote(word).ok().map(String::from) }
    };
    Some(match (key, key.strip_prefix("file.").map(|name| name.replace('_', "-")), value) {
        ("Sql::follow_until", ..) => "--follow".into(),
        ("Sql::input", ..) => "--input NAME=PATH".into(),
        ("Replicate::tables", ..) => "--tables".into(),
        ("Replicate::drop_slot", ..) => "ddlake replicate --drop-slot".into(),
        ("Vacuum::force", ..) => "--force".into(),
        (_, Some(name), None) => format!("--{name}"),
        (_, Some(name), Some(value)) if value.starts_with('-') => format!("--{name}={}", quoted(value)?),
        (_, Some(name), Some(value)) => format!("--{name} {}", quoted(value)?),
        (_, None, Some(value)) => format!("--set {}", quoted(&format!("{key}={value}"))?),
        (_, None, None) => return None,
    })
}
