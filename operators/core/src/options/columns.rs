//! The `schema` property: columns as Spark SQL declares them, or Delta's schema JSON.

use arrow::datatypes::Schema;
use serde_json::{Value, json};

use crate::error::{Result, error};
use crate::row::schema::described_by;

/// The deepest nesting of types.
const MAX_DEPTH: usize = 32;

pub fn parse(text: &str) -> Result<Schema> {
    let refuse = |cause: String| {
        error!(
            Options(cause),
            "`schema` cannot be read ({cause}); write columns such as `price decimal(9,2), sku string`, or Delta's \
             schema JSON"
        )
    };
    let json = if text.trim_start().starts_with('{') {
        serde_json::from_str(text).map_err(|cause| cause.to_string())
    } else {
        SchemaParser(text).columns()
    };
    json.and_then(described_by).map_err(refuse)
}

/// One column as the `schema` property declares it, with quotes around a name that needs them.
pub fn declaration(name: &str, type_name: &str) -> String {
    let is_word = name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
    let quote = match name.contains('"') {
        _ if is_word => "",
        true => "`",
        false => "\"",
    };
    format!("{quote}{name}{quote} {type_name}")
}

/// A parser for Spark SQL's column list. It holds the unparsed text.
struct SchemaParser<'a>(&'a str);

impl<'a> SchemaParser<'a> {
    fn unexpected(&self, wanted: &str) -> String {
        match self.0.split_whitespace().next() {
            Some(found) => format!("{wanted} is expected at {found:?}"),
            None => format!("{wanted} is missing at its end"),
        }
    }

    fn take(&mut self, mark: &str) -> bool {
        let rest = self.0.trim_start();
        let is_there = rest.get(..mark.len()).is_some_and(|first| first.eq_ignore_ascii_case(mark));
        self.0 = if is_there { &rest[mark.len()..] } else { rest };
        is_there
    }

    fn expect(&mut self, mark: &str) -> Result<(), String> {
        if self.take(mark) { Ok(()) } else { Err(self.unexpected(&format!("`{mark}`"))) }
    }

    fn word(&mut self, what: &str) -> Result<&'a str, String> {
        let quote = ["`", "\""].into_iter().find(|quote| self.take(quote));
        let length = match quote {
            Some(quote) => self.0.find(quote),
            None => self.0.find(|c: char| c.is_whitespace() || ",:<>()".contains(c)).or(Some(self.0.len())),
        };
        let (word, rest) = self.0.split_at(length.filter(|length| *length > 0).ok_or_else(|| self.unexpected(what))?);
        self.0 = &rest[quote.map_or(0, str::len)..];
        Ok(word)
    }

    fn columns(mut self) -> Result<Value, String> {
        let columns = self.fields(0)?;
        if self.0.trim().is_empty() { Ok(columns) } else { Err(self.unexpected("a comma")) }
    }

    fn fields(&mut self, depth: usize) -> Result<Value, String> {
        let mut fields = Vec::new();
        while fields.is_empty() || self.take(",") {
            let name = self.word("a name")?;
            self.take(":");
            let data_type = self.data_type(depth)?;
            let is_required = self.take("not");
            if is_required {
                self.expect("null")?;
            }
            fields.push(json!({"name": name, "type": data_type, "nullable": !is_required, "metadata": {}}));
        }
        Ok(json!({"type": "struct", "fields": fields}))
    }

    fn data_type(&mut self, depth: usize) -> Result<Value, String> {
        let name = self.word("a type")?.to_lowercase();
        Ok(match &*name {
            "array" | "map" | "struct" if depth == MAX_DEPTH => {
                return Err(format!("it is over {MAX_DEPTH} levels deep"));
            }
            "array" | "map" | "struct" => {
                self.expect("<")?;
                let nested = match &*name {
                    "array" => json!({"type": name, "elementType": self.data_type(depth + 1)?, "containsNull": true}),
                    "map" => {
                        let key = self.data_type(depth + 1)?;
                        self.expect(",")?;
                        let value = self.data_type(depth + 1)?;
                        json!({"type": name, "keyType": key, "valueType": value, "valueContainsNull": true})
                    }
                    _ => self.fields(depth + 1)?,
                };
                self.expect(">")?;
                nested
            }
            "decimal" | "numeric" => {
                self.expect("(")?;
                let precision = self.word("a precision")?;
                let scale = if self.take(",") { self.word("a scale")? } else { "0" };
                self.expect(")")?;
                format!("decimal({precision},{scale})").into()
            }
            "tinyint" => "byte".into(),
            "smallint" => "short".into(),
            "int" => "integer".into(),
            "bigint" => "long".into(),
            "real" => "float".into(),
            "bool" => "boolean".into(),
            "text" | "varchar" => "string".into(),
            "byte" | "short" | "integer" | "long" | "float" | "double" | "boolean" | "string" | "binary" | "date"
            | "timestamp" | "timestamp_ntz" | "variant" => name.into(),
            _ => return Err(format!("{name:?} is no type")),
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::row::schema::type_name;

    const SAMPLE: &str = "price DECIMAL(9, 2), `Order ID` bigint not null, s struct<a: array<int>, m map<string,date>>";

    #[test]
    fn columns_are_read_as_spark_declares_them() {
        let schema = parse(SAMPLE).unwrap();
        let columns = schema.fields().iter().map(|own| (&**own.name(), type_name(own.data_type()), own.is_nullable()));
        let nested = "struct<a: array<integer>, m: map<key: string, value: date>>";
        let expected = [("price", "decimal(9,2)", true), ("Order ID", "long", false), ("s", nested, true)];
        assert_eq!(columns.collect::<Vec<_>>(), expected.map(|(name, of, nullable)| (name, of.to_owned(), nullable)));
        for bad in ["", "a", "a money", "a decimal", "a decimal(99,1)", "a int b int", "a int,", "a int, A int"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
        assert!(parse(&format!("a {}", "array<".repeat(100_000))).is_err());
    }

    #[test]
    fn fuzzed_columns_cause_no_panic() {
        let (sample, mut parsed): (Vec<_>, _) = (format!("{SAMPLE}, é\u{a0}date").chars().collect(), 0);
        for seed in 0..3000 {
            let (mut rng, mut text) = (StdRng::seed_from_u64(seed), sample.clone());
            let at = rng.random_range(0..text.len() - 3);
            text.splice(at..at + rng.random_range(0..3), sample.choose(&mut rng).copied());
            parsed += u32::from(parse(&String::from_iter(text)).is_ok());
        }
        assert!((100..2900).contains(&parsed), "{parsed}");
    }
}
