//! What a table's schema declares about its fields beyond their Arrow types, such as defaults and invariants.

use serde_json::Value;

const DEFAULT: &str = "CURRENT_DEFAULT";
const GENERATION: &str = "delta.generationExpression";
const INVARIANT: &str = "delta.invariants";

/// Spark keeps the type here, as in `array<varchar(3)>`, if it has a `char` or `varchar` in it.
pub const LENGTHS: &str = "__CHAR_VARCHAR_TYPE_STRING";

/// Calls `visit` with the path and JSON of each field of a `schemaString`, at any depth.
pub fn for_each_field(schema: &str, visit: &mut dyn FnMut(&[&str], &Value)) {
    fn walk<'a>(described: &'a Value, path: &mut Vec<&'a str>, visit: &mut dyn FnMut(&[&str], &Value)) {
        for inner in ["elementType", "keyType", "valueType"].into_iter().filter_map(|key| described.get(key)) {
            walk(inner, path, visit);
        }
        for field in described["fields"].as_array().into_iter().flatten() {
            path.push(field["name"].as_str().unwrap_or_default());
            visit(path, field);
            walk(&field["type"], path, visit);
            path.pop();
        }
    }
    // Invalid JSON has no fields to visit. `schema::from_json` reports it for a table, and in an input file's footer
    // the schema is only a hint.
    walk(&serde_json::from_str(schema).unwrap_or_default(), &mut Vec::new(), visit);
}

/// The fields whose metadata has a text under `key`, each as its path and that text.
pub fn with_metadata(schema: &str, key: &str) -> Vec<(Vec<String>, String)> {
    let mut found = Vec::new();
    if schema.contains(key) {
        for_each_field(schema, &mut |path, field| {
            let path = || path.iter().map(ToString::to_string).collect();
            found.extend(field["metadata"][key].as_str().map(|text| (path(), text.to_owned())));
        });
    }
    found
}

/// The columns that have a default other than null, each as its name in lower case and the default's SQL.
pub fn defaults(schema: &str) -> Vec<(String, String)> {
    let all = with_metadata(schema, DEFAULT).into_iter().filter(|(_, sql)| !sql.trim().eq_ignore_ascii_case("null"));
    all.map(|(path, sql)| (path.join(".").to_lowercase(), sql)).collect()
}

/// The generated columns, each as its name in lower case and its SQL.
pub fn generated(schema: &str) -> Vec<(String, String)> {
    with_metadata(schema, GENERATION).into_iter().map(|(path, sql)| (path.join(".").to_lowercase(), sql)).collect()
}

/// Each invariant, as the path of its field and its SQL. The SQL is empty if it cannot be found.
pub fn invariants(schema: &str) -> Vec<(String, String)> {
    let sql = |json: &str| Some(serde_json::from_str::<Value>(json).ok()?["expression"]["expression"].as_str()?.into());
    let all = with_metadata(schema, INVARIANT).into_iter();
    all.map(|(path, json)| (path.join("."), sql(&json).unwrap_or_default())).collect()
}

/// The paths of the fields whose names Spark accepts only with column mapping.
pub fn names_spark_refuses(schema: &str) -> Vec<String> {
    let mut names = Vec::new();
    for_each_field(schema, &mut |path, _| {
        let is_refused = path[path.len() - 1].contains([' ', ',', ';', '{', '}', '(', ')', '\n', '\t', '=']);
        if is_refused {
            names.push(path.join("."));
        }
    });
    names
}
