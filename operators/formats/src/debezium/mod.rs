//! Converts Debezium's change events to rows with diffs.

pub(crate) mod connect_schema;
pub(crate) mod flattened;
pub(crate) mod positions;

use std::borrow::Cow;
use std::sync::LazyLock;

use arrow::datatypes::Fields;
use base64::prelude::{BASE64_STANDARD, Engine};
use connect_schema::ConnectSchema;
use differential_deltalake_core::diff_batch::{DOUBTFUL_DELETE_DIFF, KEY_DELETE_DIFF, SNAPSHOT_DIFF};
use differential_deltalake_core::row::schema::same_name;
use flattened::{DELETED, OPERATION};
use positions::EventPositions;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::json::{self, JsonObject, JsonRow, member};
use crate::messages::KEY_DELETE;
use crate::parse_error::ParseError;

/// Debezium's placeholder for a large value that an update did not change.
pub const UNAVAILABLE: &str = "__debezium_unavailable_value";

/// The placeholder in a UUID array: the version 3 UUID of its bytes.
const UNAVAILABLE_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";

/// The placeholder's JSON forms: as a map (also inside a string), text, bytes, and arrays of text, bytes, UUIDs and
/// integers.
static PLACEHOLDERS: LazyLock<[String; 8]> = LazyLock::new(|| {
    let (map, bytes) = (serde_json::json!({UNAVAILABLE: UNAVAILABLE}).to_string(), BASE64_STANDARD.encode(UNAVAILABLE));
    [
        serde_json::json!(map).to_string(),
        map,
        format!("\"{UNAVAILABLE}\""),
        format!("\"{bytes}\""),
        format!("[\"{UNAVAILABLE}\"]"),
        format!("[\"{bytes}\"]"),
        format!("[\"{UNAVAILABLE_UUID}\"]"),
        serde_json::json!(UNAVAILABLE.as_bytes()).to_string(),
    ]
});

pub fn is_placeholder(raw: &str) -> bool {
    let is_same_json = |own: &String| own.bytes().eq(raw.bytes().filter(|byte| !byte.is_ascii_whitespace()));
    (UNAVAILABLE.len()..1000).contains(&raw.len()) && PLACEHOLDERS.iter().any(is_same_json)
}

/// Whether a text is the placeholder, its Base64, hexadecimal or UUID, or one of its JSON forms.
fn is_placeholder_text(text: &str) -> bool {
    static TEXTS: LazyLock<[String; 5]> = LazyLock::new(|| {
        let hex: String = UNAVAILABLE.bytes().map(|byte| format!("{byte:02x}")).collect();
        [UNAVAILABLE.into(), BASE64_STANDARD.encode(UNAVAILABLE), UNAVAILABLE_UUID.into(), format!("\\x{hex}"), hex]
    });
    text.len() >= UNAVAILABLE.len()
        && (TEXTS.iter().any(|own| own == text) || (text.starts_with(['[', '{']) && is_placeholder(text)))
}

/// The sink's options that decide how change events are read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EventOptions {
    /// Whether the sink keeps a row for each key, so that a flattened event's `__deleted` can be applied.
    pub is_upsert: bool,
    /// If there are keys, events are upserts and deletes by key. Otherwise an update retracts its before-image.
    pub keys: Vec<String>,
    /// The parts of the sequence. Each is a column, or a path in the envelope, which becomes a column of that name.
    pub sequence: Vec<String>,
    /// Whether a record with none of Debezium's fields is a flattened event too.
    pub has_unmarked_events: bool,
    /// Whether a key such as 0 is real in a delete, and no filler.
    pub allow_unmatched_deletes: bool,
    /// Whether an event that is sent again is refused, because it would count twice.
    pub refuses_repeats: bool,
    /// Whether each event is a row, with its envelope's members as columns.
    pub is_raw: bool,
    /// Whether the text is that of a topic's [`Messages`](crate::Messages).
    pub is_of_messages: bool,
}

enum RecordKind {
    Event,
    /// A row with Debezium's fields beside its own.
    Flattened,
    /// A transaction's begin or end, or a change of schema.
    Marker,
    Heartbeat,
    Other,
}

impl EventOptions {
    fn kind(&self, record: &JsonObject, schema: Option<&str>) -> RecordKind {
        let has = |name: &str| record.iter().any(|(own, _)| own == name);
        let is_object = |name| member(record, name).is_some_and(|raw| raw.starts_with('{'));
        match member(record, "op").map(|op| op.trim_matches('"')) {
            Some("c" | "r" | "u" | "d") if is_object("before") || is_object("after") || is_object("source") => {
                RecordKind::Event
            }
            Some("t" | "m") if is_object("source") || has("after") => RecordKind::Event,
            _ if self.is_upsert && (has(DELETED) || has(OPERATION)) => RecordKind::Flattened,
            _ if has("status") && has("event_count") && has("data_collections") => RecordKind::Marker,
            _ if is_object("source") && has("ddl") && has("databaseName") => RecordKind::Marker,
            _ if record.len() == 1 && has("ts_ms") => RecordKind::Heartbeat,
            _ if self.has_unmarked_events => RecordKind::Flattened,
            // Kafka Connect's JSON has a row inside a wrapper with its schema.
            _ if self.is_upsert && self.is_of_messages && schema.is_some() => RecordKind::Flattened,
            _ => RecordKind::Other,
        }
    }

    /// Whether a file that begins with these records holds change events.
    pub fn are_events<'a>(&self, records: impl Iterator<Item = &'a str>) -> bool {
        let mut may_be_rows = self.is_of_messages;
        for (record, schema) in records.filter_map(|record| unwrap_payload(record).ok().flatten()) {
            match self.kind(&record, schema) {
                RecordKind::Event | RecordKind::Flattened | RecordKind::Marker => return true,
                RecordKind::Heartbeat => may_be_rows = !self.is_upsert || self.keys.iter().any(|key| key == "ts_ms"),
                RecordKind::Other => return false,
            }
        }
        !may_be_rows
    }

    /// The diff of a row that a snapshot read. `is_of_log` says whether a part of the sequence comes from the
    /// database's log, and not from a column of the row.
    pub fn snapshot_diff(&self, is_of_log: impl Fn(&str) -> bool) -> i64 {
        if self.sequence.iter().any(|name| is_of_log(name)) { SNAPSHOT_DIFF } else { 1 }
    }
}

/// Returns the envelope, taken out of any `payload` wrapper, and the `schema` beside it. `None` for a tombstone.
pub fn unwrap_payload(text: &str) -> Result<Option<(JsonObject<'_>, Option<&str>)>, ParseError> {
    if text == "null" {
        return Ok(None);
    }
    let outer = json::record(text)?;
    let is_payload = |(name, raw): &(Cow<str>, &str)| name == "payload" && (*raw == "null" || raw.starts_with('{'));
    if !outer.iter().any(is_payload) || outer.iter().any(|(name, _)| name != "payload" && name != "schema") {
        return Ok(Some((outer, None)));
    }
    member(&outer, "payload").map(|payload| Ok((json::record(payload)?, member(&outer, "schema")))).transpose()
}

/// Whether a record is a change event that deletes.
pub fn is_delete_event(text: &str) -> bool {
    unwrap_payload(text).ok().flatten().is_some_and(|(record, _)| {
        let text = |name| member(&record, name).unwrap_or_default().trim_matches('"');
        (text("op") == "d" && member(&record, "before").is_some())
            || text(OPERATION) == "d"
            || flattened::is_deleted(text(DELETED)).unwrap_or(false)
    })
}

/// Reads the events of one block.
pub struct EventReader<'a> {
    events: &'a EventOptions,
    /// The latest schema's JSON text, and the row schema parsed from it.
    schema: Option<(&'a str, ConnectSchema)>,
    /// The columns that each distinct schema declares.
    pub declared: Vec<Fields>,
    /// The first two source tables.
    pub tables: Vec<String>,
    /// Whether any event was not flattened.
    pub has_envelopes: bool,
    /// If it is set, the events' positions are added to it.
    pub positions: Option<EventPositions>,
}

impl<'a> EventReader<'a> {
    pub fn new(events: &'a EventOptions) -> Self {
        Self { events, schema: None, declared: Vec::new(), tables: Vec::new(), has_envelopes: false, positions: None }
    }

    pub fn rows(&mut self, text: &'a str) -> Result<Vec<JsonRow<'a>>, ParseError> {
        let Some((envelope, schema)) = unwrap_payload(text)? else { return Ok(Vec::new()) };
        let op = member(&envelope, "op").unwrap_or_default().trim_matches('"');
        match (op, self.events.kind(&envelope, schema)) {
            (_, RecordKind::Flattened) => return self.flattened(envelope, schema).map(|row| vec![row]),
            ("c" | "r" | "u" | "d" | "t", _) => {}
            ("m", _) | (_, RecordKind::Marker | RecordKind::Heartbeat) => return Ok(Vec::new()),
            _ => return Err(ParseError::of_record("is no change event, as the records before it are; remove it")),
        }
        self.has_envelopes = true;
        let source = member(&envelope, "source");
        self.note_table(&source.and_then(|raw| json::members(raw).ok()).unwrap_or_default(), "");
        if op == "t" {
            return self.truncate(&envelope).map(|row| vec![row]);
        }
        if let Some(positions) = &mut self.positions {
            positions.note(op, &envelope);
        }
        self.note_schema(schema, false)?;
        let image = |name| member(&envelope, name).map(|raw| self.image(raw, &envelope)).transpose();
        let (before, after) =
            (image("before")?.filter(|_| op == "u" || op == "d"), image("after")?.filter(|_| op != "d"));
        let is_command = !self.events.keys.is_empty();
        if after.is_none() && op != "d" {
            return Err(ParseError::of_record("is an event with no `after`; correct it"));
        } else if before.is_none() && (op == "d" || (op == "u" && !is_command)) {
            let remedy = if is_command {
                "give the source table a primary key"
            } else {
                "load it with `merge_keys` in `upsert`"
            };
            return Err(ParseError::of_record(format!(
                "is an event with no `before`; {remedy}, or set REPLICA IDENTITY FULL at the source"
            )));
        }
        let after = after.map(|after| self.fill_placeholders(after, before.as_ref())).transpose()?;
        let before = before.map(|before| JsonRow { diff: -1, ..before });
        let before = if is_command {
            before.map(|before| self.deletion(before, after.as_ref())).transpose()?.flatten()
        } else {
            before
        };
        // A key change may arrive as a delete and a create, which share a position in the database's log.
        let position = || find(&envelope, "source.lsn").or(source).map(|raw| xxh3_64(raw.as_bytes()));
        let before = before.map(|before| JsonRow { position: (op == "d").then(position).flatten(), ..before });
        let after = after.map(|after| JsonRow {
            is_moved: is_command && before.is_some(),
            position: (op == "c" && !after.unchanged.is_empty()).then(position).flatten(),
            ..after
        });
        Ok(before.into_iter().chain(after).collect())
    }

    fn flattened(&mut self, record: JsonObject<'a>, schema: Option<&'a str>) -> Result<JsonRow<'a>, ParseError> {
        let text = |name| member(&record, name).unwrap_or_default().trim_matches('"');
        let (op, is_deleted) = (text(OPERATION), flattened::is_deleted(text(DELETED))?);
        let position = member(&record, "__lsn").or(member(&record, "__source_lsn")).map(|raw| xxh3_64(raw.as_bytes()));
        self.note_table(&record, "__");
        self.note_schema(schema, true)?;
        let mut row = self.plain(record)?;
        if is_deleted || op == "d" {
            row = JsonRow { diff: -1, position, ..row };
            return if self.events.keys.is_empty() { Ok(row) } else { self.command_to_delete(row) };
        } else if op == "r" {
            self.snapshot(&mut row, |name| name.starts_with("__"), None);
        }
        let row = self.fill_placeholders(row, None)?;
        Ok(JsonRow { position: position.filter(|_| op != "u" && !row.unchanged.is_empty()), ..row })
    }

    /// A truncate cannot be set aside in a rejects file, so its errors are fatal.
    fn truncate(&self, envelope: &JsonObject<'a>) -> Result<JsonRow<'a>, ParseError> {
        let EventOptions { keys, sequence, .. } = self.events;
        let refuse = |why: &str| ParseError::of_record(format!("is a truncate event, {why}")).fatal();
        if keys.is_empty() {
            return Err(refuse(
                "which only a plain `upsert` can apply; load the events into a table with `merge_keys`, and use that as the input",
            ));
        }
        let mut row = JsonRow { diff: -1, is_truncate: true, ..JsonRow::from(JsonObject::new()) };
        row.members.extend(keys.iter().map(|key| (key.clone().into(), "null".into())));
        for path in sequence {
            let lacking = || {
                refuse(&format!(
                    "which has no `{path}`; load the events into a new table with a sequence such as `source.lsn`"
                ))
            };
            row.members.push((path.clone().into(), find(envelope, path).ok_or_else(lacking)?.into()));
        }
        Ok(row)
    }

    /// Records the event's source table. The names of the members of `source` begin with `prefix`.
    fn note_table(&mut self, source: &JsonObject, prefix: &str) {
        let part =
            |name: &str| source.iter().find(|(own, raw)| own.strip_prefix(prefix) == Some(name) && *raw != "null");
        if self.tables.len() < 2 && part("table").is_some() {
            let parts = ["db", "schema", "table"].into_iter().filter_map(part).map(|(_, raw)| raw.trim_matches('"'));
            let table = parts.collect::<Vec<_>>().join(".");
            if !self.tables.contains(&table) {
                self.tables.push(table);
            }
        }
    }

    fn note_schema(&mut self, raw: Option<&'a str>, is_of_row: bool) -> Result<(), ParseError> {
        if self.schema.as_ref().map(|(last, _)| *last) != raw {
            let parse = |raw| {
                let whole: ConnectSchema = serde_json::from_str(raw).ok()?;
                if is_of_row {
                    return Some((raw, whole));
                }
                Some((raw, whole.fields.into_iter().find(|image| image.field == "after" || image.field == "before")?))
            };
            let unknown =
                || ParseError::of_record("has a `schema` that does not describe `after`; correct it, or leave it out");
            self.schema = raw.map(|raw| parse(raw).ok_or_else(unknown)).transpose()?;
            let columns = self.schema.as_ref().map(|(_, schema)| schema.columns());
            self.declared.extend(columns.filter(|columns| !self.declared.contains(columns)));
        }
        Ok(())
    }

    /// Converts a before- or after-image to a row in plain JSON, and adds the sequence parts from the envelope.
    fn image(&self, raw: &'a str, envelope: &JsonObject<'a>) -> Result<JsonRow<'a>, ParseError> {
        let members =
            json::record(raw).map_err(|_| ParseError::of_record("is an event whose row is no object; correct it"))?;
        let mut row = self.plain(members)?;
        let paths = self.events.sequence.iter().filter(|path| !row.pairs().any(|(name, _)| same_name(name, path)));
        let paths: Vec<_> = paths.collect();
        row.members
            .extend(paths.iter().map(|path| (path.to_string().into(), find(envelope, path).unwrap_or("null").into())));
        if member(envelope, "op") == Some(r#""r""#) {
            self.snapshot(&mut row, |name| paths.iter().any(|path| *path == name), find(envelope, "source.sequence"));
        }
        Ok(row)
    }

    /// Marks a row that a snapshot read. In an incremental snapshot the row has no LSN, and is newer than the events
    /// before it. `positions` holds the connector's last LSNs, as JSON in a string.
    fn snapshot(&self, row: &mut JsonRow<'a>, is_of_log: impl Fn(&str) -> bool, positions: Option<&str>) {
        row.diff = self.events.snapshot_diff(is_of_log);
        if let ([name], SNAPSHOT_DIFF) = (&self.events.sequence[..], row.diff)
            && let Some((_, value)) = row.members.iter_mut().find(|(own, raw)| same_name(own, name) && raw == "null")
            && name.ends_with("lsn")
        {
            let numbers = positions.unwrap_or_default().split(|c: char| !c.is_ascii_digit());
            *value = numbers.filter_map(|number| number.parse().ok()).max().unwrap_or(i64::MAX).to_string().into();
        }
    }

    /// Converts the logical types in a row to plain JSON.
    fn plain(&self, members: JsonObject<'a>) -> Result<JsonRow<'a>, ParseError> {
        let mut row = JsonRow::from(members);
        for (hint, (name, value)) in row.members.iter_mut().enumerate() {
            let schema = self.schema.as_ref().and_then(|(_, schema)| schema.of_field(name, hint));
            if let (Some(schema), &mut Cow::Borrowed(raw)) = (schema, &mut *value)
                && !is_placeholder(raw)
            {
                *value = schema.plain(raw).ok_or_else(|| {
                    ParseError::of_value(name, Some(raw), "is no value of its type in the event's schema; correct it")
                })?;
            }
        }
        Ok(row)
    }

    /// Replaces placeholders with the values in `before`. Where it has none, marks the column as unchanged.
    fn fill_placeholders(&self, mut after: JsonRow<'a>, before: Option<&JsonRow>) -> Result<JsonRow<'a>, ParseError> {
        for (name, value) in after.members.iter_mut().filter(|(_, value)| is_placeholder(value)) {
            // A before-image that holds only the key has nulls or empty values elsewhere.
            let old = before.and_then(|before| before.get(name)).filter(|old| !is_placeholder(old) && old.len() > 2);
            if old.is_none() {
                after.unchanged.push(name.to_string());
            }
            *value = old.unwrap_or("null").to_owned().into();
        }
        self.check_command(&after)?;
        Ok(after)
    }

    /// Converts a before-image to a delete by key. An update needs a delete only if its key changed.
    fn deletion(&self, before: JsonRow<'a>, after: Option<&JsonRow>) -> Result<Option<JsonRow<'a>>, ParseError> {
        let keys = &self.events.keys;
        if after.is_some_and(|after| {
            keys.iter().any(|key| before.get(key).is_none()) || keys.iter().all(|key| before.get(key) == after.get(key))
        }) {
            return Ok(None);
        }
        self.command_to_delete(before).map(Some)
    }

    fn command_to_delete(&self, mut before: JsonRow<'a>) -> Result<JsonRow<'a>, ParseError> {
        let EventOptions { keys, sequence, .. } = self.events;
        self.check_command(&before)?;
        let is_filler =
            |name: &&String| before.get(name).is_some_and(|raw| raw == "0" || raw.starts_with("\"1970-01-01"));
        if let Some(name) = sequence.first().filter(|name| !name.contains('.')).filter(is_filler) {
            let cause =
                "is the filler of a delete that has only its key, and would lose; use a sequence such as `source.lsn`";
            return Err(ParseError::of_value(name, before.get(name), cause));
        }
        // The connector writes an empty string or a zero for a column that the database did not log.
        let is_other =
            |name: &str| !keys.iter().chain(sequence).any(|own| same_name(own, name)) && !name.starts_with("__");
        let is_filler =
            |raw: &str| ["null", "\"\"", "0", "0.0", "false"].contains(&raw) || raw.starts_with("\"1970-01-01");
        let has_other = before.pairs().any(|(name, raw)| is_other(name) && !is_filler(raw));
        if !self.events.allow_unmatched_deletes
            && has_other
            && keys.iter().any(|key| before.get(key).is_some_and(is_filler))
        {
            before.diff = DOUBTFUL_DELETE_DIFF;
        }
        before.members.retain(|(name, _)| keys.iter().chain(sequence).any(|kept| same_name(kept, name)));
        Ok(before)
    }

    fn check_command(&self, row: &JsonRow) -> Result<(), ParseError> {
        match self.events.keys.iter().chain(&self.events.sequence).find(|name| row.get(name).is_none()) {
            Some(name) => Err(ParseError::of_value(
                name,
                None,
                "has no value in this event; use `merge_keys` and a `sequence_column`, such as `source.lsn`, that every event has",
            )),
            None => Ok(()),
        }
    }
}

/// Looks up the value at a path such as `source.lsn`.
fn find<'a>(object: &JsonObject<'a>, path: &str) -> Option<&'a str> {
    match path.split_once('.') {
        Some((first, rest)) => find(&json::members(member(object, first)?).ok()?, rest),
        None => member(object, path),
    }
}

/// Parses a record, and adds it to `rows`: as a change event if there is a `reader`, and otherwise as one plain row.
pub fn rows<'a>(
    reader: &mut Option<EventReader<'a>>,
    options: &EventOptions,
    text: &'a str,
    rows: &mut Vec<JsonRow<'a>>,
) -> Result<(), ParseError> {
    match (reader, text.strip_prefix(KEY_DELETE).filter(|_| options.is_of_messages)) {
        (_, Some(key)) => rows.push(JsonRow { diff: KEY_DELETE_DIFF, ..json::record(key)?.into() }),
        (Some(reader), _) => rows.extend(reader.rows(text)?),
        _ if options.is_raw => rows.extend(unwrap_payload(text)?.map(|(envelope, _)| envelope.into())),
        _ if text == "null" => {}
        _ => rows.push(json::record(text)?.into()),
    }
    Ok(())
}
