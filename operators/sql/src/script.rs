//! Splits a script into statements, and turns each INSERT into a job.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use datafusion_common::DataFusionError;
use datafusion_sql::parser::{DFParser, DFParserBuilder};
use differential_deltalake_connectors::{Job, JobInput, Query};
use differential_deltalake_core::error::{Result, bail, error, suggestion};
use differential_deltalake_core::options::spell;
use differential_deltalake_dataflow::source::position::Position;
use differential_deltalake_delta::source::options::SourceConfig;
use sqlparser::dialect::GenericDialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::IsOptional;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

use crate::statement::{Statement, describe_location, is_keyword, split_position, syntax_error};

const CONNECTOR: &str = "delta_sink";

/// The most words and operators in a statement. This also bounds the depth of its syntax tree.
const MAX_WORDS: usize = 50_000;

type Properties = Vec<(String, String)>;

struct Script<'a> {
    inputs: &'a [(String, PathBuf)],
    defaults: &'a [(String, String)],
    connections: HashMap<String, Properties>,
    /// For each job, the names by which a later statement can read its table.
    targets: Vec<Vec<String>>,
    jobs: Vec<Job>,
}

pub fn jobs(text: &str, inputs: &[(String, PathBuf)], defaults: &[(String, String)]) -> Result<Vec<Job>> {
    // The tokenizer ends a comment only at LF, so convert a script whose lines end in CR alone.
    let text = if text.contains('\n') { text.into() } else { text.replace('\r', "\n") };
    let tokens = Tokenizer::new(&GenericDialect, text.trim_start_matches('\u{feff}')).tokenize_with_location();
    let mut tokens = tokens.map_err(|cause| {
        error!(Options, "{}: {}; correct the SQL", describe_location(cause.location), cause.message)
    })?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    let mut script = Script { inputs, defaults, connections: HashMap::new(), targets: Vec::new(), jobs: Vec::new() };
    for statement in tokens.split(|token| token.token == Token::SemiColon).filter(|tokens| !tokens.is_empty()) {
        script.add(statement)?;
    }
    if script.jobs.is_empty() {
        bail!(Options, "the script has no `INSERT INTO … SELECT`, and so writes nothing; add one");
    }
    Ok(script.jobs)
}

/// Runs `parse` on `tokens`. Returns its result and the number of tokens that it consumed.
fn parse<T>(
    tokens: &[TokenWithSpan],
    at: Location,
    parse: impl FnOnce(&mut DFParser) -> Result<T, DataFusionError>,
) -> Result<(T, usize)> {
    try_parse(tokens, parse).map_err(|cause| syntax_error(&cause.find_root().message(), at))
}

fn try_parse<T>(
    tokens: &[TokenWithSpan],
    parse: impl FnOnce(&mut DFParser) -> Result<T, DataFusionError>,
) -> Result<(T, usize), DataFusionError> {
    let mut parser = DFParserBuilder::new(tokens.to_vec()).build()?;
    Ok((parse(&mut parser)?, parser.parser.index()))
}

/// Splits off a trailing `WITH (…)`, which the parser would take for table hints.
fn split_properties(tokens: &[TokenWithSpan]) -> Result<(&[TokenWithSpan], Properties)> {
    let open = tokens.iter().rposition(|token| token.token == Token::LParen);
    let Some(with) =
        open.and_then(|open| open.checked_sub(1)).filter(|with| *with > 0 && is_keyword(&tokens[*with], Keyword::WITH))
    else {
        return Ok((tokens, Vec::new()));
    };
    let at = tokens[with].span.start;
    let parsed = try_parse(&tokens[with + 2..], |parser| {
        let mut properties = Properties::new();
        while !parser.parser.consume_token(&Token::RParen) {
            let key = parser.parse_option_key()?;
            parser.parser.expect_token(&Token::Eq)?;
            let value = parser.parse_option_value()?;
            let value = value.clone().into_string().unwrap_or_else(|| value.to_string());
            properties.push((if key.contains('.') { key } else { key.to_lowercase() }, value));
            if parser.parser.peek_token_ref().token != Token::RParen {
                parser.parser.expect_token(&Token::Comma)?;
            }
        }
        parser.parser.expect_token(&Token::EOF).map(|_| properties).map_err(Into::into)
    });
    // The parser would quote what it found, which may be a secret.
    let (properties, _) = parsed.map_err(|error| {
        let (_, position) = split_position(&error.find_root().message(), at);
        error!(
            Options,
            "{position}: the properties cannot be read here; write WITH (key = 'value', key = 'value'), and end the \
             statement with a semicolon"
        )
    })?;
    match properties.iter().enumerate().find(|(nth, (key, _))| properties[..*nth].iter().any(|(other, _)| other == key))
    {
        Some((_, (key, _))) => bail!(Options, "{}: `{key}` is set twice; leave one out", describe_location(at)),
        None => Ok((&tokens[..with], properties)),
    }
}

/// Whether a property belongs to the statement itself, and is not passed on to the job.
fn is_statement_property(key: &str) -> bool {
    key == "connection" || key == "connector"
}

fn check_connector(connector: &str) -> Result<()> {
    if !connector.eq_ignore_ascii_case(CONNECTOR) {
        bail!(Options, "the connector {connector:?} is not supported; use {CONNECTOR}");
    }
    Ok(())
}

impl Script<'_> {
    fn add(&mut self, tokens: &[TokenWithSpan]) -> Result<()> {
        let at = tokens[0].span.start;
        let is_item = |token: &&TokenWithSpan| {
            matches!(token.token, Token::Comma | Token::Number(..) | Token::SingleQuotedString(_))
        };
        if tokens.len() - tokens.iter().filter(is_item).count() > MAX_WORDS {
            bail!(Options, "{}: the statement has more than {MAX_WORDS} words; split it", describe_location(at));
        }
        let begins = |keywords: [Keyword; 2]| {
            tokens.len() > 1 && tokens.iter().zip(keywords).all(|(token, keyword)| is_keyword(token, keyword))
        };
        if begins([Keyword::CREATE, Keyword::CONNECTION]) {
            self.connection(tokens, at)
        } else if begins([Keyword::INSERT, Keyword::INTO]) {
            self.insert(tokens, at)
        } else {
            let is_two = [Keyword::CREATE, Keyword::DROP, Keyword::ALTER, Keyword::INSERT]
                .iter()
                .any(|first| is_keyword(&tokens[0], *first));
            let words: Vec<_> =
                tokens.iter().take(1 + usize::from(is_two)).map(|token| token.to_string().to_uppercase()).collect();
            bail!(
                Options,
                "{}: {} is not supported as a statement; use CREATE CONNECTION or INSERT INTO … SELECT",
                describe_location(at),
                words.join(" ")
            )
        }
    }

    fn connection(&mut self, tokens: &[TokenWithSpan], at: Location) -> Result<()> {
        let (head, properties) = split_properties(tokens)?;
        let ((name, connector), _) = parse(&head[2..], at, |DFParser { parser, .. }| {
            let name = parser.parse_identifier()?;
            parser.expect_keyword(Keyword::FROM)?;
            let connector = parser.parse_identifier()?;
            parser.expect_token(&Token::EOF)?;
            Ok((name.value.to_lowercase(), connector))
        })?;
        check_connector(&connector.value).map_err(|error| error.at(describe_location(connector.span.start)))?;
        let job = Job { place: None, inputs: Vec::new(), properties: properties.clone(), shared: 0, query: None };
        job.settings(false).map_err(|error| error.at(describe_location(at)))?;
        if self.connections.insert(name.clone(), properties).is_some() {
            bail!(
                Options,
                "{}: there is already a connection `{name}`; give this one another name",
                describe_location(at)
            );
        }
        Ok(())
    }

    fn insert(&mut self, tokens: &[TokenWithSpan], at: Location) -> Result<()> {
        let (head, own) = split_properties(tokens)?;
        let ((target, columns), length) = parse(&head[2..], at, |DFParser { parser, .. }| {
            let target = parser.parse_object_name(false)?;
            let has_list =
                matches!(parser.peek_tokens(), [Token::LParen, Token::Word(_), Token::Comma | Token::RParen]);
            let columns =
                has_list.then(|| parser.parse_parenthesized_column_list(IsOptional::Mandatory, false)).transpose()?;
            Ok((target, columns.into_iter().flatten().map(|column| column.value).collect()))
        })?;
        let statement = Statement::new(head.get(2 + length..).unwrap_or_default().to_vec(), columns, at)?;
        let inputs = statement
            .inputs
            .iter()
            .map(|(name, at)| self.input(name).map_err(|error| error.at(describe_location(*at))))
            .collect::<Result<_>>()?;
        let query = (!statement.is_plain_copy()).then(|| Arc::new(statement) as Arc<dyn Query>);
        let count = own.iter().filter(|(key, _)| !is_statement_property(key)).count();
        let mut properties = self.properties(own).map_err(|error| error.at(describe_location(at)))?;
        let has = |keys: &[&str]| properties.iter().any(|(key, _)| keys.contains(&key.as_str()));
        if has(&["catalog"]) && !has(&["table_name", "table_path"]) {
            let parts: Vec<_> = target.0.iter().filter_map(|part| Some(part.as_ident()?.value.as_str())).collect();
            properties.insert(0, ("table_name".into(), parts.join(".")));
        }
        let job =
            Job { place: Some(describe_location(at)), inputs, shared: properties.len() - count, properties, query };
        let name = self.check(&job).map_err(|error| error.at(describe_location(at)))?;
        let last = target.0.last().and_then(|part| part.as_ident()).map(|last| last.value.clone());
        self.targets.push(last.into_iter().chain(name).map(|name| name.to_lowercase()).collect());
        self.jobs.push(job);
        Ok(())
    }

    /// The default properties, then the connection's, then the statement's own. A later one overrides an earlier one.
    fn properties(&self, own: Properties) -> Result<Properties> {
        let named = own.iter().find(|(key, _)| key == "connection").map(|(_, name)| {
            let near = suggestion(name, self.connections.keys().map(String::as_str));
            self.connections
                .get(&name.to_lowercase())
                .ok_or_else(|| error!(Options, "there is no connection {name:?}{near}; create it first"))
        });
        for (_, connector) in own.iter().filter(|(key, _)| key == "connector") {
            check_connector(connector)?;
        }
        let all = self.defaults.iter().chain(named.transpose()?.into_iter().flatten()).chain(&own);
        Ok(all.filter(|(key, _)| !is_statement_property(key)).cloned().collect())
    }

    /// Checks that the job has a table, and that no earlier job writes the same stream. Returns its `table_name`.
    fn check(&self, job: &Job) -> Result<Option<String>> {
        let stream = |job: &Job| {
            job.settings(false)
                .map(|settings| (Position::path(&SourceConfig::new(settings.sink.location)), settings.sink.app_id))
        };
        let sink = job.settings(false)?.sink;
        if sink.location.is_missing() {
            bail!(
                Options,
                "`table_path` is missing; give the table's folder or URL in WITH (…), or name a `connection` that has it"
            );
        } else if self.jobs.iter().any(|earlier| stream(earlier) == stream(job)) {
            bail!(
                Options,
                "an earlier statement writes {} too; join their queries with UNION ALL, or give each an `app_id`",
                sink.location
            );
        }
        Ok(sink.table_name)
    }

    fn input(&self, name: &str) -> Result<JobInput> {
        let paths: Vec<_> =
            self.inputs.iter().filter(|(own, _)| own.to_lowercase() == name).map(|(_, path)| path.clone()).collect();
        match self.targets.iter().rposition(|names| names.iter().any(|own| own == name)) {
            _ if !paths.is_empty() => Ok(JobInput::Paths(paths)),
            Some(earlier) => Ok(JobInput::Job(earlier)),
            None => {
                let near = suggestion(name, self.inputs.iter().map(|(name, _)| name.as_str()));
                bail!(Options, "there is no input `{name}`{near}; {}", spell("name it with `Sql::input`"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::{DataType, Field, Schema};
    use rand::prelude::*;

    use crate::Sql;

    const SCRIPT: &str = "CREATE CONNECTION c FROM delta_sink WITH ( table_path = 'x' , auto_compact = true ) ; \
        INSERT INTO t ( k , n ) WITH w AS ( SELECT DISTINCT k , x * 1.5 AS x FROM a UNION ALL VALUES ( 1 , NULL ) ) \
        SELECT w . k , median ( DISTINCT \"X\" ) FROM ( SELECT k FROM a WHERE k IN ( 1 , 2 ) EXCEPT SELECT lag ( k ) OVER \
        ( ORDER BY x ) FROM a ) b LEFT JOIN w ON b . k = w . k , UNNEST ( [ 1 ] ) u WHERE u NOT IN ( SELECT k FROM a \
        WHERE x > b . k LIMIT 1 ) GROUP BY ROLLUP ( w . k ) HAVING max ( x ) > 0 WITH ( connection = c )";

    #[test]
    fn no_script_causes_a_panic() {
        let cases = std::env::var("FUZZ_CASES").map_or(500, |cases| cases.parse::<u64>().unwrap() / 10);
        let input = Schema::new(
            [("k", DataType::Int64), ("x", DataType::Float64)].map(|(name, of)| Field::new(name, of, true)).to_vec(),
        );
        let (all, mut planned): (Vec<_>, _) = (SCRIPT.split(' ').map(String::from).collect(), 0);
        for seed in 0..cases {
            let (mut rng, mut words) = (StdRng::seed_from_u64(seed), all.clone());
            for _ in 0..rng.random_range(0..3) {
                let at = rng.random_range(0..words.len() - 2);
                words.splice(at..at + rng.random_range(0..3), all.choose(&mut rng).filter(|_| rng.random()).cloned());
            }
            let script = words.join(" ");
            let plan = |job: &differential_deltalake_connectors::Job| {
                job.query.iter().try_for_each(|query| {
                    query.clone().plan(vec![input.clone().into(); job.inputs.len()], None, &[], &[]).map(drop)
                })
            };
            match Sql::new(&script).input("a", "a.csv").jobs().and_then(|jobs| jobs.iter().try_for_each(plan)) {
                Ok(()) => planned += 1,
                Err(error) => {
                    assert!(!error.to_string().contains("unexpected failure"), "seed {seed}: {script}: {error}")
                }
            }
        }
        assert!(planned > cases / 5, "only {planned} scripts were planned");
    }
}
