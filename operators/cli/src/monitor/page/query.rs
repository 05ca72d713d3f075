//! The parameters in the page's query string.

use url::form_urlencoded;

#[derive(Clone, Default)]
pub struct PageQuery {
    /// The table's path, as the monitor shows it.
    pub table: Option<String>,
    /// If set, the page is of this run.
    pub run: Option<String>,
    /// How many seconds the charts go back, or 0 for the whole history.
    pub span: u32,
    /// How many of the latest runs are skipped.
    pub runs: usize,
    /// The last version that is listed.
    pub version: Option<u64>,
    /// If set, only the versions that hold this epoch are listed. It is as the user typed it.
    pub epoch: Option<String>,
}

impl PageQuery {
    pub fn parse(query_string: &str) -> Self {
        fn get<T: std::str::FromStr>(query_string: &str, wanted: &str) -> Option<T> {
            let (_, value) = form_urlencoded::parse(query_string.as_bytes()).find(|(key, _)| key == wanted)?;
            value.parse().ok().filter(|_| !value.trim().is_empty())
        }
        Self {
            table: get(query_string, "table"),
            run: get(query_string, "run"),
            span: get(query_string, "span").unwrap_or(0),
            runs: get(query_string, "runs").unwrap_or(0),
            version: get(query_string, "version"),
            epoch: get(query_string, "epoch"),
        }
    }

    /// A link to this page after `change`.
    pub fn link(&self, change: impl FnOnce(&mut Self)) -> String {
        let mut query = self.clone();
        change(&mut query);
        let pairs = [
            ("table", query.table),
            ("run", query.run),
            ("span", (query.span > 0).then(|| query.span.to_string())),
            ("runs", (query.runs > 0).then(|| query.runs.to_string())),
            ("version", query.version.map(|version| version.to_string())),
            ("epoch", query.epoch),
        ];
        let pairs = pairs.into_iter().filter_map(|(key, value)| Some((key, value?)));
        format!("?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish())
    }

    /// A link to the list of the table's versions up to `last`.
    pub fn versions_link(&self, last: Option<u64>) -> String {
        self.link(|query| (query.run, query.version, query.epoch) = (None, last, None)) + "#versions"
    }
}
